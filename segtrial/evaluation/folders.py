"""Score a folder of masks against a folder of references."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from segtrial.data.cases import case_name, list_scans
from segtrial.data.labels import Label, LabelEncoding
from segtrial.data.layouts.index import read_index
from segtrial.data.scans import Finding, read_mask, value_counts
from segtrial.errors import FileError, InputError
from segtrial.evaluation.scores import CaseScore, Scores, score_case
from segtrial.machine import Progress, map_scans
from segtrial.text import some

logger = logging.getLogger(__name__)


def score_folders(
    predictions: Path,
    references: Path,
    tolerance_mm: float = 2.0,
    labels: Mapping[str, Sequence[int]] | None = None,
    progress: Progress | None = None,
) -> Scores:
    """Score every prediction. All unreadable or unmatched files are named in one error."""
    if not 0 <= tolerance_mm < float("inf"):
        raise InputError(f"--tolerance-mm must be 0 or more; received {tolerance_mm}.")
    errors: list[Finding] = []
    warnings: list[Finding] = []
    predicted, expected = _masks(predictions, errors), _masks(references, errors)
    if predictions.is_file() and references.is_file():
        predicted = dict.fromkeys(expected, predictions)
    # nnU-Net's images end in a channel number, which their labels lack.
    predicted = {name if name in expected else name.removesuffix("_0000"): p for name, p in predicted.items()}

    chosen = LabelEncoding(tuple(Label(name=name, values=tuple(values)) for name, values in (labels or {}).items()))

    def score(name: str) -> list[CaseScore]:
        try:
            if name not in expected:
                raise FileError(predicted[name], f"has no reference of that name in {references}. Add or rename it.")
            reference = read_mask(expected[name])
            mask = read_mask(predicted[name], like=reference)
        except FileError as error:
            errors.append(Finding.of(error))
            return []
        warnings.extend(reference.warnings + mask.warnings)
        ours, theirs = (
            chosen.to_values(chosen.to_classes(s.voxels)) if chosen else s.voxels for s in (mask, reference)
        )
        values = sorted(value_counts(ours) | value_counts(theirs))
        return score_case(name, ours, theirs, values, reference.grid.spacing, tolerance_mm)

    rows = [row for found in map_scans(score, sorted(predicted), progress) for row in found]
    if errors:
        raise InputError("\n  ".join(["These masks cannot be scored:", *sorted(map(str, errors))]))
    if unscored := sorted(expected.keys() - predicted.keys()):
        message = f"{len(unscored)} reference(s) have no prediction and are not in the scores: {some(unscored)}."
        warnings.append(Finding(file=str(references), message=message))
    declared = _declared_names(references)
    names = {value: declared.get(value, f"label {value}") for value in sorted({row.label for row in rows})}
    if unpredicted := sorted(names.keys() - {row.label for row in rows if row.predicted_ml}):
        message = (
            f"holds no voxel with the value(s) {unpredicted}. "
            "If the model merges or leaves out labels, give its `labels` setting."
        )
        warnings.append(Finding(file=str(predictions), message=message))
    names |= {label.value: label.name for label in chosen}
    notes = tuple(sorted(map(str, warnings)))
    for note in notes:
        logger.warning("%s", note)
    return Scores(cases=tuple(rows), label_names=names, scored_cases=tuple(sorted(predicted)), warnings=notes)


def _masks(path: Path, errors: list[Finding]) -> dict[str, Path]:
    if path.is_file():
        return {case_name(path) or path.stem: path}
    masks, problems = list_scans(path)
    errors += problems
    if not masks and not problems:
        raise FileError(path, "holds no NIfTI file. Give the folder that holds the masks themselves.")
    return masks


def _declared_names(references: Path) -> dict[int, str]:
    """The labels' names in the `dataset.json` beside the folder of references, if there is one."""
    folder = references.absolute().parent if references.is_file() else references.absolute()
    index = folder.parent / "dataset.json"
    if not index.is_file():
        return {}
    try:
        return read_index(index).label_names or {}
    except FileError as error:
        logger.warning("%s The labels are shown by their numbers.", error)
        return {}
