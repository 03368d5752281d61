"""Metrics for each case and label, and their means."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict

import numpy as np
from pydantic import Field

from segtrial.data.labels import Region
from segtrial.evaluation.metrics import measure, measure_known
from segtrial.settings.types import Frozen
from segtrial.storage.tables import Records, Tabular

METRICS = ("dice", "hd95_mm", "assd_mm", "nsd", "volume_error_ml")


class CaseScore(Frozen):
    case: str
    label: int
    """The label's value in the masks."""
    dice: float
    hd95_mm: float | None
    assd_mm: float | None
    nsd: float | None
    predicted_ml: float
    reference_ml: float
    missed: bool
    partial: bool = False
    """The reference has unknown voxels. Dice and the volumes are of the known ones, and there are no distances."""
    volume_error_ml: float | None = None
    """Predicted less reference. A partial reference gives none."""


class BoxScore(Frozen):
    """How well a two-stage model's box was placed in one case."""

    case: str
    reference_in_box: float | None
    """The fraction of the reference's foreground that lay in the final box. None if it has no foreground."""
    note: str | None


class Scores(Frozen):
    cases: tuple[CaseScore, ...]
    label_names: dict[int, str]
    scored_cases: tuple[str, ...]
    warnings: tuple[str, ...] = ()
    boxes: tuple[BoxScore, ...] = ()
    undrawn: int = 0
    """The pairs of a case and a label that were not scored, since nobody drew that label there."""
    pictures: dict[str, bytes] = Field(default={}, repr=False, exclude=True)
    """PNGs of the worst, median and best case, if they were asked for."""

    def by_label(self) -> dict[int, dict[str, float]]:
        """Each label's means over cases. A label that is in no mask has none."""
        rows = _grouped(self.cases, "label")
        return {label: _means(rows[label]) for label in sorted(rows)}

    def summary(self) -> dict[str, float]:
        """The mean over labels of the mean over cases, with the counts of misses and of pairs left out."""
        labels = self.by_label().values()
        counts = {
            "missed": sum(row.missed for row in self.cases),
            "both_empty": len(self.scored_cases) * len(self.label_names) - len(self.cases) - self.undrawn,
        }
        if partial := sum(row.partial for row in self.cases) + self.undrawn:
            counts["partial"] = partial
        return mean_metrics(list(labels)) | counts

    def ranked_cases(self) -> list[tuple[str, float]]:
        """Cases with their mean Dice over labels, worst first."""
        means = {case: _means(rows)["dice"] for case, rows in _grouped(self.cases, "case").items()}
        return sorted(means.items(), key=lambda item: item[1])

    def rows(self) -> list[dict[str, object]]:
        return [row.model_dump() | {"label_name": self.label_names[row.label]} for row in self.cases]


class LabelResult(Frozen):
    label: int
    name: str
    metrics: dict[str, float | None]


class ScoreResult(Tabular):
    metrics: dict[str, float | int | None]
    """Means over labels of means over cases, with the counts `missed` and `both_empty`, and `partial` if any are."""
    labels: tuple[LabelResult, ...]
    cases: tuple[CaseScore, ...]
    warnings: tuple[str, ...]

    def headline(self) -> str:
        if (dice := self.metrics["dice"]) is None:
            return "No case was scored"
        partial = ", against partial references" if self.metrics.get("partial") else ""
        return f"Dice {dice:.3f} on {len({row.case for row in self.cases})} case(s){partial}"

    def tables(self) -> dict[str, Records]:
        names = {label.label: label.name for label in self.labels}
        return {
            "labels": [{"label": label.label, "name": label.name, **label.metrics} for label in self.labels],
            "cases": [row.model_dump() | {"label_name": names[row.label]} for row in self.cases],
        }


def score_fields(scores: Scores) -> dict:
    """The fields of a `ScoreResult`. Without a scored case, the metrics are None."""
    labels = [
        LabelResult(label=value, name=scores.label_names[value], metrics=dict.fromkeys(METRICS) | means)
        for value, means in scores.by_label().items()
    ]
    metrics = dict.fromkeys(METRICS) | scores.summary()
    return {"metrics": metrics, "labels": labels, "cases": scores.cases, "warnings": scores.warnings}


def score_case(
    case: str,
    predicted: np.ndarray,
    reference: np.ndarray,
    values: Iterable[int | Region],
    spacing_mm: Sequence[float],
    tolerance_mm: float,
    known: np.ndarray | None = None,
) -> list[CaseScore]:
    """A row for each value or region that is in either (x, y, z) mask. With `known`, only those voxels count."""
    rows = []
    for each in values:
        region = each if isinstance(each, Region) else Region(name="", values=(each,), number=each)
        masks = region.of(predicted), region.of(reference)
        found = measure(*masks, spacing_mm, tolerance_mm) if known is None else measure_known(*masks, known, spacing_mm)
        if found:
            error = None if found.partial else found.predicted_ml - found.reference_ml
            rows.append(CaseScore(case=case, label=region.number, **asdict(found), volume_error_ml=error))
    return rows


def mean_metrics(rows: Sequence[Mapping[str, float | None]]) -> dict[str, float]:
    """Each metric's mean over the rows that have it."""
    found = {name: [value for row in rows if (value := row.get(name)) is not None] for name in METRICS}
    return {name: float(np.mean(values)) for name, values in found.items() if values}


def _grouped(rows: Iterable[CaseScore], field: str) -> dict:
    groups = defaultdict(list)
    for row in rows:
        groups[getattr(row, field)].append(row)
    return groups


def _means(rows: Sequence[CaseScore]) -> dict[str, float]:
    """The volume error counts without its sign, so that masks too large and too small do not cancel."""
    sizes = [None if row.volume_error_ml is None else abs(row.volume_error_ml) for row in rows]
    return mean_metrics([dict(row) | {"volume_error_ml": size} for row, size in zip(rows, sizes, strict=True)])
