"""Add corrected predictions, which lie outside a data set, to its cases."""

from collections.abc import Sequence

from segtrial.data.cases import Case, Dataset
from segtrial.data.findings import Finding


def with_corrected(dataset: Dataset, corrected: Sequence[Case]) -> Dataset:
    """A scan that the data holds without a mask gets the corrected one. A mask of the data's own comes first."""
    if not corrected:
        return dataset
    cases = {case.name: case for case in dataset.cases}
    by_files = {case.images: case for case in dataset.cases}
    errors, added = list(dataset.errors), []
    for case in corrected:
        own = by_files.get(case.images)
        if own is None and case.name in cases:
            message = f"is not used, since the data has its own case '{case.name}'. Give that the mask, or rename one."
            errors.append(Finding(file=str(case.label), message=message))
        elif own is None or own.label is None:
            # A prediction covers its whole scan, so its empty slices are background whatever the settings say.
            case = case.model_copy(update={"name": own.name, "subject": own.subject}) if own else case
            cases[case.name] = case
            added.append(case.name)
    folds = dataset.folds and {
        number: fold.model_copy(update={"train": (*fold.train, *(name for name in added if name not in fold.val))})
        for number, fold in dataset.folds.items()
    }
    notes = (*dataset.notes, f"{len(added)} corrected prediction(s) count as labelled cases.")
    ordered = tuple(cases[name] for name in sorted(cases))
    return dataset.model_copy(update={"cases": ordered, "folds": folds, "errors": tuple(errors), "notes": notes})
