"""Score a folder of masks against a folder of references."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from segtrial.data.ambiguous import ambiguities, is_on_few_slices, value_of_whole_slices
from segtrial.data.cases import Case, Dataset
from segtrial.data.findings import Finding, summed
from segtrial.data.geometry import Grid
from segtrial.data.labels import Label, LabelEncoding, Region
from segtrial.data.layouts.index import Index, read_index
from segtrial.data.layouts.masks_only import pair_masks
from segtrial.data.layouts.subjects import with_subjects
from segtrial.data.masks import Mask, is_untouched_prediction, read_case_mask
from segtrial.data.scans import value_counts
from segtrial.errors import FileError, InputError
from segtrial.evaluation.common_grid import canvas_for
from segtrial.evaluation.lesions import lesion_numbers
from segtrial.evaluation.metrics import tolerance_for
from segtrial.evaluation.references import References
from segtrial.evaluation.scores import CaseScore, Scores, score_case
from segtrial.evaluation.suspicions import partial_notes
from segtrial.settings import Reading
from segtrial.system.machine import Progress, map_scans

logger = logging.getLogger(__name__)


def score_folders(
    predictions: Path,
    references: Path,
    tolerance_mm: float | None = None,
    labels: Mapping[str, Sequence[int]] | None = None,
    progress: Progress | None = None,
    reading: Reading = Reading(),
    known: Mapping[int, str] | None = None,
) -> tuple[Scores, float]:
    """Score every prediction, and give NSD's tolerance too. All unreadable or unmatched files are named in one error.

    `known` are the names that the predictions' model gave its labels.
    """
    if not 0 <= (tolerance_mm or 0) < float("inf"):
        raise InputError(f"--tolerance-mm must be 0 or more; received {tolerance_mm}.")
    pairs, found = pair_masks(predictions, references, _index_beside(references), reading, labels, known)
    errors, warnings = list(found.errors), list(found.warnings)
    chosen = LabelEncoding(tuple(Label(name=name, values=tuple(values)) for name, values in (labels or {}).items()))
    regions = () if chosen else found.regions
    declared = found.model_copy(update={"chosen_labels": {label.name: label.values for label in chosen}})
    tolerance = _usual_tolerance(pairs) if tolerance_mm is None else tolerance_mm
    seen: set[int] = set()
    predicted: set[int] = set()
    evidence = References(chosen, reading.organs)

    def score(pair: tuple[Case, Case]) -> list[CaseScore]:
        try:
            (mask, reference), grid = _on_one_grid(*pair, warnings)
        except FileError as error:
            errors.append(Finding.of(error))
            return []
        if pair[1].label and pair[1].label.is_file() and is_untouched_prediction(pair[1].label):
            message = "is itself an uncorrected prediction, so its scores show agreement and not accuracy."
            warnings.append(Finding(file=str(pair[1].label), message=message))
        else:
            few_slices = reference.known is None and is_on_few_slices(reference.values, grid.spacing)
            errors.extend(ambiguities(pair[1], few_slices, value_of_whole_slices(reference.values), declared))
        ours, theirs = (chosen.relabelled(each) if chosen else each for each in (mask.layers, reference.layers))
        predicted.update(own := value_counts(ours))
        seen.update(values := sorted(own | value_counts(theirs)))
        evidence.add(pair[1], theirs, reference.known, grid.spacing)
        scored = regions or [Region(name="", values=(value,), number=value) for value in values]
        return score_case(pair[1].name, ours, theirs, scored, grid.spacing, tolerance, reference.known)

    rows = [row for each in map_scans(score, pairs, progress) for row in each]
    spelled = {**(known or {}), **(found.label_names or {})}
    names = {value: spelled.get(value, f"label {value}") for value in sorted(seen)} | chosen.names
    errors += () if spelled.keys() >= seen else evidence.numbered_lesions(names, predicted)
    if errors:
        raise InputError("\n  ".join(["These masks cannot be scored:", *map(str, summed(sorted(errors, key=str), 5))]))
    if unpredicted := sorted(seen - predicted):
        message = (
            f"holds no voxel with the value(s) {unpredicted}. "
            "If the model merges or leaves out labels, give its `labels` setting."
        )
        warnings.append(Finding(file=str(predictions), message=message))
    warnings += evidence.find_undrawn(names)
    for note in found.notes:
        logger.info("%s", note)
    listed = regions or [Region(name=name, values=(value,), number=value) for value, name in names.items()]
    named = {*names, *(() if chosen else found.label_names or ())}
    if unknown := sorted(set(reading.organs or ()) - named):
        raise InputError(f"organs names {unknown}, but the labels' values are {sorted(named)}.")
    subjects = _subjects([reference for _, reference in pairs], found, reading)
    undrawn = {
        region.number: {case.name for _, case in pairs if not evidence.is_drawn(region, case)} for region in listed
    }
    rows = [row for row in rows if row.case not in undrawn[row.label]]
    scores = Scores(
        undrawn={number: len(cases) for number, cases in undrawn.items()},
        lesion_labels=lesion_numbers(listed, evidence.organs(names)),
        cases=tuple(row.model_copy(update={"subject": subjects[row.case]}) for row in rows),
        label_names={region.number: region.name for region in regions} or names,
        scored_cases=tuple(reference.name for _, reference in pairs),
    )
    notes = (*map(str, summed(sorted(warnings, key=str))), *partial_notes(scores))
    for note in notes:
        logger.warning("%s", note)
    return scores.model_copy(update={"warnings": notes}), tolerance


def _subjects(references: Sequence[Case], data: Dataset, reading: Reading) -> dict[str, str]:
    """For each reference's name, that of the first one of its subject."""
    cases = tuple(case if case.images else case.model_copy(update={"images": (case.label,)}) for case in references)
    cases, first = (
        with_subjects(data.model_copy(update={"cases": cases}), reading.subject_pattern).cases,
        dict[str, str](),
    )
    return {case.name: first.setdefault(case.subject, case.name) if case.subject else case.name for case in cases}


def _usual_tolerance(pairs: Sequence[tuple[Case, Case]]) -> float:
    """One for all cases, from a few of them. A file that cannot be read is named when it is scored."""
    spacings = []
    for pair in pairs[:: len(pairs) // 3 + 1]:
        with suppress(FileError):
            spacings.append(canvas_for(*pair).grid.spacing)
    return tolerance_for(None, np.median(spacings or [(1, 1, 1)], axis=0).tolist())


def _on_one_grid(mask: Case, reference: Case, warnings: list[Finding]) -> tuple[list[Mask], Grid]:
    canvas = canvas_for(mask, reference)
    read = [read_case_mask(case, canvas) for case in (mask, reference)]
    warnings += [warning for _, own in read for warning in own]
    return [voxels for voxels, _ in read], canvas.grid


def _index_beside(references: Path) -> Index:
    """The `dataset.json` beside the folder of references, which names the labels, if there is one."""
    folder = references.absolute().parent if references.is_file() else references.absolute()
    path = folder.parent / "dataset.json"
    try:
        return read_index(path) if path.is_file() else Index()
    except FileError as error:
        logger.warning("%s The labels are shown by their numbers.", error)
        return Index()
