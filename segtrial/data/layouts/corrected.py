"""Add corrected predictions, which lie outside a data set, to its cases."""

import filecmp
import re
from collections.abc import Sequence
from pathlib import Path

from segtrial.data.cases import Case, Dataset
from segtrial.data.findings import Finding
from segtrial.data.layouts.channel_files import in_order
from segtrial.data.layouts.subjects import with_subjects
from segtrial.errors import FileError


def with_corrected(dataset: Dataset, corrected: Sequence[Case], subject_pattern: str | None) -> Dataset:
    """Add the corrected cases. A scan that already has a mask in the data set keeps that mask."""
    if not corrected:
        return dataset
    cases = {case.name: case for case in dataset.cases}
    by_files = {_real(case): case for case in dataset.cases}
    ignored = dataset.cases[0].ignored if dataset.cases else ()
    errors, added = list(dataset.errors), []
    for predicted in corrected:
        try:
            case = in_order(predicted, dataset.channel_names, (), listed=True) if dataset.channel_names else predicted
        except FileError as error:
            errors.append(Finding.of(error))
            continue
        own = by_files.get(_real(case))
        if reason := _why_unusable(case, own or cases.get(case.name), subject_pattern):
            errors.append(Finding(file=str(case.label), message=reason))
        elif not (own and own.label) and (own or case.name not in cases):
            # A prediction covers its whole scan, so its empty slices are background whatever the settings say.
            place = {"name": own.name, "subject": own.subject} if own else {}
            added.append(own.name if own else case.name)
            cases[added[-1]] = case.model_copy(update=place | {"ignored": ignored, "drawn_as_listed": "all"})
    folds = dataset.folds and {
        number: fold.model_copy(update={"train": (*fold.train, *(name for name in added if name not in fold.val))})
        for number, fold in dataset.folds.items()
    }
    notes = (*dataset.notes, f"{len(added)} corrected prediction(s) count as labelled cases.")
    ordered = tuple(cases[name] for name in sorted(cases))
    dataset = dataset.model_copy(update={"cases": ordered, "folds": folds, "errors": tuple(errors), "notes": notes})
    return dataset if subject_pattern else _with_listed_subjects(dataset, set(added))


def _why_unusable(case: Case, own: Case | None, subject_pattern: str | None) -> str | None:
    """Say why a corrected mask cannot be used. `own` is the data set's case with the same files or name."""
    if own and own.label:
        is_copy = case.label and filecmp.cmp(own.label, case.label, shallow=False)
        return None if is_copy else f"is not used, since the data has its own mask for '{own.name}'. Keep one of them."
    if own and _real(own) != _real(case):
        return f"is not used, since the data has its own case '{case.name}'. Give that the mask, or rename one."
    if not own and subject_pattern and not re.search(subject_pattern, case.name):
        return (
            "is not used, since subject_pattern finds no subject in its name. Rename the scan, and correct that mask."
        )
    return None


def _with_listed_subjects(dataset: Dataset, added: set[str]) -> Dataset:
    """Give each added case the subject of the listed cases that it would be grouped with by name or DICOM tag."""
    if not any(case.subject for case in dataset.cases):
        return dataset
    unnamed = tuple(case.model_copy(update={"subject": None}) for case in dataset.cases)
    detected = [case.subject for case in with_subjects(dataset.model_copy(update={"cases": unnamed}), None).cases]
    listed = {
        found: case.subject for case, found in zip(dataset.cases, detected, strict=True) if found and case.subject
    }
    cases = tuple(
        case.model_copy(update={"subject": listed.get(found, found)})
        if found and case.name in added and not case.subject
        else case
        for case, found in zip(dataset.cases, detected, strict=True)
    )
    return dataset.model_copy(update={"cases": cases})


def _real(case: Case) -> tuple[Path, ...]:
    return tuple(path.resolve() for path in case.images)
