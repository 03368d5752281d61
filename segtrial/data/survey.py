"""Check a whole data set: read every file, and list every problem at once."""

import logging
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from segtrial.data.ambiguous import ambiguities
from segtrial.data.cases import Dataset
from segtrial.data.companions import companions
from segtrial.data.facts import CaseFacts, case_facts, without_segment_order
from segtrial.data.findings import Finding, LeftOut, summed
from segtrial.data.numbered import numbered_lesions
from segtrial.data.outliers import outliers
from segtrial.data.predicted import with_prediction_noted
from segtrial.data.pseudonyms import Pseudonyms
from segtrial.data.scans import LIKE_A_MASK
from segtrial.data.undrawn import with_undrawn_labels
from segtrial.errors import FileError, InputError
from segtrial.storage.records import Stored, digest, same_values
from segtrial.storage.workspace import Workspace
from segtrial.system.machine import Progress, map_scans
from segtrial.text import format_size

logger = logging.getLogger(__name__)

_MOST_WARNINGS, _MOST_ALIKE = 10, 5
_WRONG_UNIT = 50
"""No scanner's voxels differ by this factor within a data set, but metres read as millimetres do."""


def _without_segment_orders(old: dict[str, Any]) -> dict[str, Any]:
    return old | {"dataset": old["dataset"] | {"cases": list(map(without_segment_order, old["dataset"]["cases"]))}}


class Survey(Stored):
    """A data set with the facts of its valid cases, and all errors and warnings."""

    VERSION = 3
    MIGRATIONS = {1: same_values, 2: _without_segment_orders}

    dataset: Dataset
    cases: tuple[CaseFacts, ...]
    errors: tuple[Finding, ...]
    warnings: tuple[Finding, ...]

    @property
    def labelled(self) -> list[CaseFacts]:
        return [case for case in self.cases if case.mask]

    @property
    def channels(self) -> int:
        return len(self.cases[0].image.channels)

    def named(self, names: Iterable[str]) -> list[CaseFacts]:
        by_name = {case.name: case for case in self.cases}
        return [by_name[name] for name in names]

    def label_names(self) -> dict[int, str]:
        found = {value for case in self.cases if case.mask for value in case.mask.counts}
        names = self.dataset.label_names or {value: f"label {value}" for value in sorted(found)}
        unions = {region.name for region in self.dataset.regions if len(region.values) > 1}
        return {value: f"{name} (value {value})" if name in unions else name for value, name in names.items()}

    def digest(self) -> str:
        """Hash the cases' names, voxels, spacings and masks, but not where the files lie."""
        content = [(case.name, case.image.digest, case.mask and case.mask.digest) for case in self.cases]
        return digest(content, self.dataset.label_names, self.dataset.modalities)

    def notes(self) -> tuple[str, ...]:
        """How the files were understood."""
        masks = [case.mask for case in self.cases if case.mask]
        notes = list(self.dataset.notes)
        if known := [mask.known_fraction for mask in masks if mask.known_fraction < 1]:
            notes.append(f"{len(known)} mask(s) are partial; {statistics.mean(known):.1%} of their voxels are known.")
        if count := sum(mask.drawn is not None for mask in masks):
            notes.append(f"In {count} mask(s), only some of the labels are drawn.")
        if count := len(self.dataset.test_scans):
            notes.append(f"{count} unlabelled test scan(s) are learned from only with use_test_scans=true.")
        return tuple(notes)

    def log_warnings(self) -> None:
        for note in self.notes():
            logger.info("%s", note)
        for warning in self.warnings[:_MOST_WARNINGS]:
            logger.warning("%s", warning)
        if more := self.warnings[_MOST_WARNINGS:]:
            logger.warning("There are %d more warnings, which `segtrial check` lists.", len(more))

    def raise_errors(self) -> None:
        if self.errors:
            noun = "problems" if len(self.errors) > 1 else "problem"
            heading = f"{len(self.errors)} {noun} in {self.dataset.source}:"
            raise InputError("\n  ".join([heading, *map(str, self.errors)]))


def survey_data(
    dataset: Dataset, workspace: Workspace, progress: Progress | None = None, needs_masks: bool = True
) -> Survey:
    """Read and check every case. Files that have not changed since they were last read are not read again.

    The survey has pseudonyms in place of the subjects.
    """
    dataset = Pseudonyms.of(workspace).of_dataset(dataset)
    results = map_scans(lambda case: case_facts(case, workspace), dataset.cases, progress)
    findings = [each for found in results if isinstance(found, list) for each in found]
    errors = [*dataset.errors, *(each for each in findings if not isinstance(each, LeftOut))]
    read = [with_prediction_noted(found, workspace) for found in results if isinstance(found, CaseFacts)]
    left_out = companions(read) if dataset.source.is_dir() else {}
    for case, found in zip(dataset.cases, results, strict=True):
        if isinstance(found, list) and isinstance(found[0], LeftOut):
            left_out[case.name] = Finding(**dict(found[0]))
    dataset, read = _without(dataset, left_out), [case for case in read if case.name not in left_out]
    channels = _usual_channels(read, dataset)
    voxel_mm = statistics.median_high([min(case.image.spacing) for case in read] or [1.0])
    stray = _stray_binary_value(read, dataset)
    case_errors = {
        case.name: [*_case_errors(case, dataset, channels, voxel_mm), *_ambiguities(case, dataset, stray)]
        for case in read
    }
    errors += [error for found in case_errors.values() for error in found]
    errors += numbered_lesions(read, dataset, workspace)
    cases, undrawn = with_undrawn_labels([case for case in read if not case_errors[case.name]], dataset, workspace)
    case_warnings = [*undrawn, *_case_warnings(cases)]
    cases = [case.without_mask() if case.mask and not case.mask.known_fraction else case for case in cases]
    if not errors and (needs_masks or not cases) and not any(case.mask and case.mask.counts for case in cases):
        message = "has no labelled case. Add masks with foreground, named like their images, to labels/."
        errors.append(Finding(file=str(dataset.source), message=message))
    warnings = [*dataset.warnings, *(found for case in cases for found in case.warnings), *case_warnings]
    warnings = [*summed(warnings), *outliers(cases, dataset.modalities)]
    return Survey(dataset=dataset, cases=tuple(cases), errors=summed(errors, _MOST_ALIKE), warnings=tuple(warnings))


def keep_survey(survey: Survey, workspace: Workspace) -> Path:
    """Log what was found, and store the survey where tasks in other processes can read it."""
    survey.log_warnings()
    labelled = len(survey.labelled)
    logger.info("Found %d labelled and %d unlabelled scans.", labelled, len(survey.cases) - labelled)
    path = workspace.cache / "surveys" / f"{digest(survey)}.json"
    survey.write(path)
    return path


def refuse_workspace_inside(data: Path, workspace: Workspace) -> None:
    if workspace.root.is_relative_to(data.expanduser().resolve()):
        raise FileError(
            workspace.root,
            "is inside the data folder, which segtrial never writes to. Give another --workspace.",
        )


def _without(dataset: Dataset, left_out: Mapping[str, Finding]) -> Dataset:
    changes = {
        "cases": tuple(case for case in dataset.cases if case.name not in left_out),
        "test_scans": tuple(name for name in dataset.test_scans if name not in left_out),
        "warnings": (*dataset.warnings, *left_out.values()),
    }
    return dataset.model_copy(update=changes)


def _usual_channels(cases: Sequence[CaseFacts], dataset: Dataset) -> int:
    counts = Counter(len(case.image.channels) for case in cases)
    return len(dataset.modalities) if dataset.modalities else max(counts, key=counts.__getitem__, default=0)


def _case_errors(case: CaseFacts, dataset: Dataset, channels: int, voxel_mm: float) -> Iterator[Finding]:
    if not 1 / _WRONG_UNIT < min(case.image.spacing) / voxel_mm < _WRONG_UNIT:
        yield Finding(
            file=str(case.case.images[0]),
            message=f"has voxels of {format_size(case.image.spacing)} mm, where most scans have about {voxel_mm:.2g}. "
            "Correct the unit in its header.",
        )
    if len(case.image.channels) != channels:
        others = "dataset.json declares" if dataset.modalities else "most cases have"
        yield Finding(
            file=str(case.case.images[0]),
            message=f"has {len(case.image.channels)} channel(s), but {others} {channels}. "
            "Give every case the same channels.",
        )
    # Only a case list or a dataset.json shows that such a channel is meant, as a prior from another model may be.
    if case.mask and dataset.source.is_dir() and not dataset.modalities:
        remedy = "It could give the labels away. Move it, or name it as a channel in a case list."
        for found in case.warnings:
            if found.message == LIKE_A_MASK:
                yield Finding(file=found.file, message=f"{LIKE_A_MASK} {remedy}")
    if case.mask and dataset.label_names:
        for value, count in case.mask.counts.items():
            if value not in dataset.label_names:
                yield Finding(
                    file=str(case.case.label),
                    message=f"holds the value {value} in {count:,} voxels, which the data does not declare. "
                    "Declare it in dataset.json, or correct the mask.",
                )


def _stray_binary_value(cases: Sequence[CaseFacts], dataset: Dataset) -> int | None:
    """The rarer of 1 and 255, if each mask holds only one of them. Tools differ in which they write for foreground."""
    found = Counter(tuple(case.mask.counts) for case in cases if case.mask and case.mask.counts)
    if found.keys() != {(1,), (255,)} or dataset.chosen_labels or dataset.label_names:
        return None
    return 1 if found[1,] < found[255,] else 255


def _ambiguities(case: CaseFacts, dataset: Dataset, stray: int | None) -> Iterator[Finding]:
    """Refuse a mask that has two readings, of which the wrong one would teach something false."""
    if not case.mask or case.mask.predicted:
        return
    yield from ambiguities(case.case, case.mask.few_slices, case.mask.fills_slices, dataset)
    if stray in case.mask.counts and not case.mask.fills_slices:
        yield Finding(
            file=str(case.case.label),
            message=f"has the value {stray}, where other masks have {256 - (stray or 0)}. If they are one structure, "
            "set labels={structure: [1, 255]}. If they are two, set labels={first: [1], second: [255]}.",
        )


def _case_warnings(cases: Sequence[CaseFacts]) -> Iterator[Finding]:
    first_with: dict[str, CaseFacts] = {}
    for case in cases:
        if (twin := first_with.setdefault(case.image.voxels, case)) is not case:
            yield Finding(
                file=str(case.case.images[0]),
                message=f"is the same scan as {twin.case.images[0]}. They stay on one side of every split.",
            )
        if case.mask and case.mask.predicted and not case.case.is_reviewed:
            yield Finding(
                file=str(case.case.label),
                message="is a prediction of segtrial's that nobody has corrected. It may be learned from, but no "
                "model is scored against it.",
            )
        if case.mask and not case.mask.known_fraction:
            yield Finding(file=str(case.case.label), message="has no known voxel, so its scan counts as unlabelled.")
        elif case.mask and not case.mask.counts and not case.mask.partial:
            yield Finding(
                file=str(case.case.label),
                message="has no foreground, so the scan counts as free of every label. "
                "Remove the mask if the scan is just not labelled yet.",
            )
