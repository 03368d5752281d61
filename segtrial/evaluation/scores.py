"""Metrics for each case and label, and their means."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict

import numpy as np
from pydantic import Field

from segtrial.config import Frozen
from segtrial.data.labels import Region
from segtrial.evaluation.metrics import measure
from segtrial.tabular import Records, Tabular

METRICS = ("dice", "hd95_mm", "assd_mm", "nsd")


class CaseScore(Frozen):
    case: str
    label: int
    """The label's value in the masks."""
    dice: float
    hd95_mm: float
    assd_mm: float
    nsd: float
    predicted_ml: float
    reference_ml: float
    missed: bool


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
    pictures: dict[str, bytes] = Field(default={}, repr=False, exclude=True)
    """PNGs of the worst, median and best case, if they were asked for."""

    def by_label(self) -> dict[int, dict[str, float]]:
        """Each label's means over cases. A label that is in no mask has none."""
        rows = _grouped(self.cases, "label")
        return {label: _means(rows[label]) for label in sorted(rows)}

    def summary(self) -> dict[str, float]:
        """The mean over labels of the mean over cases, with the counts of misses and of pairs left out."""
        labels = self.by_label().values()
        means = {name: float(np.mean([label[name] for label in labels])) for name in METRICS if labels}
        return means | {
            "missed": sum(row.missed for row in self.cases),
            "both_empty": len(self.scored_cases) * len(self.label_names) - len(self.cases),
        }

    def ranked_cases(self) -> list[tuple[str, float]]:
        """Cases with their mean Dice over labels, worst first."""
        means = {case: _means(rows)["dice"] for case, rows in _grouped(self.cases, "case").items()}
        return sorted(means.items(), key=lambda item: item[1])

    def rows(self) -> list[dict[str, object]]:
        return [row.model_dump() | {"label_name": self.label_names[row.label]} for row in self.cases]


class LabelResult(Frozen):
    label: int
    name: str
    metrics: dict[str, float]


class ScoreResult(Tabular):
    metrics: dict[str, float | int | None]
    """Means over labels of means over cases, with the counts `missed` and `both_empty`."""
    labels: tuple[LabelResult, ...]
    cases: tuple[CaseScore, ...]
    warnings: tuple[str, ...]

    def headline(self) -> str:
        if (dice := self.metrics["dice"]) is None:
            return "No case was scored"
        return f"Dice {dice:.3f} on {len({row.case for row in self.cases})} case(s)"

    def tables(self) -> dict[str, Records]:
        names = {label.label: label.name for label in self.labels}
        return {
            "labels": [{"label": label.label, "name": label.name, **label.metrics} for label in self.labels],
            "cases": [row.model_dump() | {"label_name": names[row.label]} for row in self.cases],
        }


def score_fields(scores: Scores) -> dict:
    """The fields of a `ScoreResult`. Without a scored case, the metrics are None."""
    labels = [
        LabelResult(label=value, name=scores.label_names[value], metrics=means)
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
) -> list[CaseScore]:
    """A row for each value or region that is in either (x, y, z) mask."""
    found = {}
    for each in values:
        region = each if isinstance(each, Region) else Region(name="", values=(each,), number=each)
        found[region.number] = measure(region.of(predicted), region.of(reference), spacing_mm, tolerance_mm)
    return [CaseScore(case=case, label=value, **asdict(metrics)) for value, metrics in found.items() if metrics]


def _grouped(rows: Iterable[CaseScore], field: str) -> dict:
    groups = defaultdict(list)
    for row in rows:
        groups[getattr(row, field)].append(row)
    return groups


def _means(rows: Sequence[CaseScore]) -> dict[str, float]:
    return {name: float(np.mean([getattr(row, name) for row in rows])) for name in METRICS}
