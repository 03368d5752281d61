"""Metrics for each case and label, and their means."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Self

import numpy as np
from pydantic import Field

from segtrial.data.labels import Region
from segtrial.evaluation.intervals import Interval, Observation, Spread, spread
from segtrial.evaluation.lesions import (
    NEGATIVE_METRICS,
    Detection,
    SizeBin,
    count_lesions,
    merged_bins,
    rates_over_labels,
    total_counts,
)
from segtrial.evaluation.metrics import measure, measure_overlap
from segtrial.settings.types import Frozen
from segtrial.storage.tables import Records, Tabular

METRICS = ("dice", "hd95_mm", "assd_mm", "nsd", "volume_error_ml")
_WITHOUT_REFERENCE = {"dice": None, "hd95_mm": None, "assd_mm": None, "nsd": None, "missed": False}
"""A false positive of one voxel would score as badly as a missed organ, so such scans are counted apart."""


class CaseScore(Frozen):
    case: str
    label: int
    """The label's value in the masks."""
    dice: float | None
    """None, like the distances, if the reference lacks the label."""
    hd95_mm: float | None
    assd_mm: float | None
    nsd: float | None
    predicted_ml: float
    reference_ml: float
    missed: bool
    """The reference has the label and the prediction lacks it."""
    partial: bool = False
    """The reference has unknown voxels. All figures are of the known ones, and there are no distances."""
    volume_error_ml: float | None = None
    """Predicted less reference. A partial reference gives none."""
    reference_lesions: int | None = None
    found_lesions: int | None = None
    predicted_lesions: int | None = None
    false_lesions: int | None = None
    """These four are as in `LesionCounts`. Runs that were stored without them have None."""
    lesions_by_size: tuple[SizeBin, ...] = ()
    subject: str | None = None
    """The name of the first case of its subject. Runs that were stored without it have None."""

    def row(self, label_name: str) -> dict[str, object]:
        """Its figures as one line of a table."""
        return self.model_dump(exclude={"lesions_by_size"}) | {"label_name": label_name}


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
    undrawn: dict[int, int] = {}
    """By label, how many cases were not scored, since nobody drew it there."""
    lesion_labels: tuple[int, ...] = ()
    """The labels that are not organs."""
    pictures: dict[str, bytes] = Field(default={}, repr=False, exclude=True)
    """PNGs of the worst, median and best case, if they were asked for."""

    def by_label(self) -> dict[int, dict[str, float]]:
        """Each label's means over the cases whose reference has it. A label that is in no reference has none."""
        return _means_by(self.cases, "label")

    def mean_dice(self) -> float | None:
        return mean_metrics(list(self.by_label().values())).get("dice")

    def detections(self) -> dict[int, Detection]:
        """Each label's lesions and false positives, pooled over the cases."""
        return {label: self._detection(label) for label in sorted(self.label_names)}

    def summary(self) -> dict[str, float | None]:
        """The mean over labels of the mean over cases, the lesion figures, and the counts of pairs set apart."""
        detections, undrawn = self.detections(), sum(self.undrawn.values())
        pooled = [detections[label] for label in self.lesion_labels or detections]
        counts = {
            "missed": sum(row.missed for row in self.cases),
            "both_empty": len(self.scored_cases) * len(self.label_names) - len(self.cases) - undrawn,
            **{name: sum(getattr(each, name) for each in detections.values()) for name in NEGATIVE_METRICS},
        }
        if partial := sum(row.partial for row in self.cases) + undrawn:
            counts["partial"] = partial
        means = mean_metrics(list(self.by_label().values()))
        return {**means, **rates_over_labels(pooled, len(self.scored_cases)), **counts}

    def ranked_cases(self) -> list[tuple[str, float]]:
        """The cases whose reference has any label, with their mean Dice over labels, worst first."""
        means = {case: each["dice"] for case, each in _means_by(self.cases, "case").items()}
        return sorted(means.items(), key=lambda item: item[1])

    def rows(self) -> list[dict[str, object]]:
        return [row.row(self.label_names[row.label]) for row in self.cases]

    def _detection(self, label: int) -> Detection:
        rows = [row for row in self.cases if row.label == label]
        marked = [row for row in rows if not row.reference_ml]
        scans = len(self.scored_cases) - self.undrawn.get(label, 0)
        bins = merged_bins(each for row in rows for each in row.lesions_by_size)
        return Detection(
            **total_counts(bins),
            scans=scans,
            negative_scans=scans - len(rows) + len(marked),
            marked_negative_scans=len(marked),
            marked_negative_ml=sum(row.predicted_ml for row in marked),
            by_size=bins,
        )


class LabelResult(Frozen):
    label: int
    name: str
    metrics: dict[str, float | None]
    lesion: bool = False
    """It is treated as a lesion, and not as an organ."""
    detection: Detection | None = None
    """The counts behind its lesion figures. Runs that were stored without them have None."""
    statistics: dict[str, Spread] = {}
    """By metric."""


class ScoreResult(Tabular):
    metrics: dict[str, float | int | None]
    """As `Scores.summary` gives them. What is undefined is None."""
    labels: tuple[LabelResult, ...]
    cases: tuple[CaseScore, ...]
    warnings: tuple[str, ...]
    intervals: dict[str, Interval | None] = {}
    """For each mean in `metrics`, its 95% interval over subjects. There is none with fewer than five of them."""

    def headline(self) -> str:
        if (dice := self.metrics["dice"]) is None:
            return "No reference holds a label" if self.metrics.get("negative_scans") else "No case was scored"
        partial = ", against partial references" if self.metrics.get("partial") else ""
        f1 = self.metrics.get("lesion_f1") if self.lesions() else None
        lesions = "" if f1 is None else f", lesion F1 {f1:.3f}"
        cases = {row.case for row in self.cases if row.dice is not None}
        interval = self.intervals.get("dice")
        span = f" (95% interval {interval[0]:.3f} to {interval[1]:.3f})" if interval else ""
        return f"Dice {dice:.3f}{span} on {len(cases)} case(s){lesions}{partial}"

    def lesions(self) -> dict[str, Detection]:
        """The counts of the labels that are lesions, by their names."""
        return {label.name: label.detection for label in self.labels if label.lesion and label.detection}

    def tables(self) -> dict[str, Records]:
        names = {label.label: label.name for label in self.labels}
        return {
            "labels": [{"label": label.label, "name": label.name, **label.metrics} for label in self.labels],
            "cases": [row.row(names[row.label]) for row in self.cases],
            "lesion_sizes": size_records(self.lesions()),
            "statistics": [
                {"label": label.label, "name": label.name, "metric": metric, **found.model_dump(exclude={"interval"})}
                | dict(zip(("low", "high"), found.interval or (None, None), strict=True))
                for label in self.labels
                for metric, found in label.statistics.items()
            ],
        }

    def with_negative_scans_apart(self) -> Self:
        """Take the scans that lack a label out of its means, which runs stored in the first format did not."""
        if all(row.reference_ml or row.dice is None for row in self.cases):
            return self
        cases = tuple(row if row.reference_ml else row.model_copy(update=_WITHOUT_REFERENCE) for row in self.cases)
        means, undefined = _means_by(cases, "label"), dict.fromkeys(METRICS)
        labels = [each.model_copy(update={"metrics": undefined | means.get(each.label, {})}) for each in self.labels]
        changed = undefined | mean_metrics(list(means.values())) | {"missed": sum(row.missed for row in cases)}
        return self.model_copy(update={"metrics": self.metrics | changed, "labels": tuple(labels), "cases": cases})


def size_records(lesions: Mapping[str, Detection]) -> Records:
    """A row of counts and rates for each named label and bin of sizes."""
    return [
        {"name": name, "from_mm3": each.from_mm3} | each.model_dump() | each.rates(detection.scans)
        for name, detection in lesions.items()
        for each in detection.by_size
    ]


def score_fields(scores: Scores) -> dict:
    """The fields of a `ScoreResult`. Without a scored case, the metrics are None."""
    means, in_masks = scores.by_label(), {row.label for row in scores.cases}
    labels = [
        LabelResult(
            label=value,
            name=scores.label_names[value],
            metrics=dict.fromkeys(METRICS) | means.get(value, {}) | detection.metrics(),
            lesion=value in scores.lesion_labels,
            detection=detection,
            statistics=spreads([row for row in scores.cases if row.label == value]),
        )
        for value, detection in scores.detections().items()
        # That no healthy scan was marked is a result too.
        if value in in_masks or (value in scores.lesion_labels and detection.scans)
    ]
    metrics = dict.fromkeys(METRICS) | scores.summary()
    fields = {"metrics": metrics, "labels": labels, "cases": scores.cases, "warnings": scores.warnings}
    return fields | {"intervals": intervals(scores.cases)}


def observations(rows: Iterable[CaseScore], metric: str) -> list[Observation]:
    """The values that are in the metric's mean. The volume error counts without its sign."""
    return [
        Observation(row.case, row.label, abs(value))
        for row in rows
        if row.reference_ml and (value := getattr(row, metric)) is not None
    ]


def spreads(rows: Sequence[CaseScore]) -> dict[str, Spread]:
    """Describe each metric that these rows have."""
    subjects = {row.case: row.subject for row in rows}
    return {metric: spread(found, subjects) for metric in METRICS if (found := observations(rows, metric))}


def intervals(rows: Sequence[CaseScore]) -> dict[str, Interval | None]:
    return dict.fromkeys(METRICS) | {metric: found.interval for metric, found in spreads(rows).items()}


def mean_by_case_and_label(rows: Iterable[CaseScore]) -> list[CaseScore]:
    """Average the metrics and the volume of the rows that several trainings gave for one case and label."""
    groups = defaultdict(list)
    for row in rows:
        groups[row.case, row.label].append(row)
    return [
        own[0].model_copy(update=_means(own) | {"predicted_ml": float(np.mean([row.predicted_ml for row in own]))})
        for own in groups.values()
    ]


def score_case(
    case: str,
    predicted: np.ndarray,
    reference: np.ndarray,
    values: Iterable[int | Region],
    spacing_mm: Sequence[float],
    tolerance_mm: float | None,
    known: np.ndarray | None = None,
) -> list[CaseScore]:
    """A row for each value or region that is in either (x, y, z) mask.

    With `known`, only those voxels count. They do not show where the borders run, so no distance is measured. Nor is
    one without a tolerance.
    """
    rows = []
    for each in values:
        region = each if isinstance(each, Region) else Region(name="", values=(each,), number=each)
        ours, theirs = region.of(predicted), region.of(reference)
        if known is not None:
            ours, theirs = ours & known, theirs & known
        if known is None and tolerance_mm is not None:
            found = measure(ours, theirs, spacing_mm, tolerance_mm)
        else:
            found = measure_overlap(ours, theirs, spacing_mm)
        if found:
            bins = count_lesions(ours, theirs, spacing_mm)
            figures: dict = asdict(found) | ({} if found.reference_ml else _WITHOUT_REFERENCE) | total_counts(bins)
            figures["volume_error_ml"] = found.predicted_ml - found.reference_ml if known is None else None
            rows.append(
                CaseScore(case=case, label=region.number, partial=known is not None, lesions_by_size=bins, **figures)
            )
    return rows


def mean_metrics(rows: Sequence[Mapping[str, float | None]]) -> dict[str, float]:
    """Each metric's mean over the rows that have it."""
    found = {name: [value for row in rows if (value := row.get(name)) is not None] for name in METRICS}
    return {name: float(np.mean(values)) for name, values in found.items() if values}


def _means_by(rows: Iterable[CaseScore], field: str) -> dict:
    """For each value of a field, the means of the rows whose reference has the label."""
    groups = defaultdict(list)
    for row in rows:
        if row.reference_ml:
            groups[getattr(row, field)].append(row)
    return {key: _means(groups[key]) for key in sorted(groups)}


def _means(rows: Sequence[CaseScore]) -> dict[str, float]:
    """The volume error counts without its sign, so that masks too large and too small do not cancel."""
    sizes = [None if row.volume_error_ml is None else abs(row.volume_error_ml) for row in rows]
    return mean_metrics([dict(row) | {"volume_error_ml": size} for row, size in zip(rows, sizes, strict=True)])
