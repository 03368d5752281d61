"""What `check` reports: all findings, and the sizes, spacings, intensities and label volumes of the data."""

from collections.abc import Mapping, Sequence

import numpy as np

from segtrial.data.checking import measured_labels
from segtrial.data.facts import volume_ml
from segtrial.data.findings import Finding
from segtrial.data.folds import subject_groups
from segtrial.data.organs import LabelKind
from segtrial.data.survey import Survey
from segtrial.settings.types import Frozen
from segtrial.storage.tables import Records, Tabular
from segtrial.text import first_few, format_size


class ValueRange(Frozen):
    """The least, median and greatest of one quantity over the cases. Each is one number, or one for each axis."""

    name: str
    least: tuple[float, ...]
    median: tuple[float, ...]
    greatest: tuple[float, ...]

    def row(self) -> dict[str, str]:
        columns = {"Least": self.least, "Median": self.median, "Greatest": self.greatest}
        return {"": self.name} | {
            name: format_size(float(f"{v:.4g}") for v in values) for name, values in columns.items()
        }


class Fold(Frozen):
    """The labelled cases that one fold holds out."""

    fold: str
    """Its number, or `test`."""
    subjects: int
    cases: tuple[str, ...]

    def row(self) -> dict[str, str]:
        counts = {"Subjects": str(self.subjects), "Cases": str(len(self.cases))}
        return {"Fold": self.fold, **counts, "Held out": first_few(list(self.cases), 2)}


class CheckResult(Tabular):
    labelled: int = 0
    unlabelled: int = 0
    errors: tuple[Finding, ...]
    warnings: tuple[Finding, ...] = ()
    summary: tuple[ValueRange, ...] = ()
    subjects: int = 0
    split: tuple[Fold, ...] = ()
    notes: tuple[str, ...] = ()
    """How the files were understood."""
    kinds: tuple[LabelKind, ...] = ()
    """Which labels are organs, judged by all the masks. A run judges by those that it trains on."""

    def headline(self) -> str:
        counts = f"{len(self.errors)} error(s), {len(self.warnings)} warning(s)"
        return "\n".join(
            [f"{self.labelled} labelled, {self.unlabelled} unlabelled; {counts}", *map(str, self.errors[:5])]
        )

    def tables(self) -> dict[str, Records]:
        return {
            "summary": [each.row() for each in self.summary],
            "split": [fold.row() for fold in self.split],
            "errors": [finding.model_dump() for finding in self.errors],
            "warnings": [finding.model_dump() for finding in self.warnings],
        }


def summarise(
    survey: Survey, labels: Mapping[str, Sequence[int]] | None = None, folds: Mapping[str, Sequence[str]] | None = None
) -> CheckResult:
    """Summarise a survey. `labels` is the setting of that name, and `folds` has the cases that each holds out."""
    unlabelled = {case.name for case in survey.cases if not case.mask}
    labelled = sum(case.label is not None and case.name not in unlabelled for case in survey.dataset.cases)
    warnings, groups = list(survey.warnings), subject_groups(survey.cases)
    if not survey.errors and not survey.dataset.folds and len({groups[case.name] for case in survey.labelled}) < 2:
        message = "has one labelled subject, too few to split. Train with --fold all."
        warnings.append(Finding(file=str(survey.dataset.source), message=message))
    return CheckResult(
        labelled=labelled,
        unlabelled=len(survey.dataset.cases) - labelled,
        errors=survey.errors,
        warnings=tuple(warnings),
        summary=tuple(_ranges(survey, labels)) if survey.cases else (),
        subjects=len(set(groups.values())),
        split=tuple(
            Fold(fold=fold, subjects=len({groups[name] for name in names}), cases=tuple(names))
            for fold, names in (folds or {}).items()
        ),
        notes=survey.notes(),
    )


def _ranges(survey: Survey, labels: Mapping[str, Sequence[int]] | None) -> list[ValueRange]:
    images = [case.image for case in survey.cases]
    ranges = [
        _range("Size, voxels", [image.shape for image in images]),
        _range("Spacing, mm", [image.spacing for image in images]),
    ]
    for index, channels in enumerate(zip(*(image.channels for image in images), strict=True)):
        name = f"Channel {index}" + (" (CT)" if np.mean([channel.ct for channel in channels]) > 0.5 else "")
        ranges.append(_range(f"{name}, 0.5th percentile", [[channel.low] for channel in channels]))
        ranges.append(_range(f"{name}, 99.5th percentile", [[channel.high] for channel in channels]))
    absent = []
    for name, values in measured_labels(survey, labels).items():
        if volumes := [[volume] for case in survey.cases if (volume := volume_ml(case, values))]:
            ranges.append(_range(f"{name} in {len(volumes)} cases, ml", volumes))
        else:
            absent.append(name)
    if absent:
        ranges.append(_range(f"{first_few(absent)} in 0 cases, ml", [[0]]))
    return ranges


def _range(name: str, rows: Sequence[Sequence[float]]) -> ValueRange:
    least, median, greatest = np.percentile(rows, [0, 50, 100], axis=0).tolist()
    return ValueRange(name=name, least=least, median=median, greatest=greatest)
