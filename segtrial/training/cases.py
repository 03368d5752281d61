"""Which cases of a split a training method uses."""

from segtrial.data.facts import CaseFacts
from segtrial.data.splits import Split
from segtrial.training.methods import find_method


def cases_to_prepare(split: Split, method: str) -> tuple[CaseFacts, ...]:
    return split.labelled + unlabelled_pool(split, method) + split.tuning + split.validation


def unlabelled_pool(split: Split, method: str) -> tuple[CaseFacts, ...]:
    return split.unlabelled if find_method(method).unlabelled else ()


def cases_to_pseudo_label(split: Split, method: str) -> tuple[CaseFacts, ...]:
    """Return the scans that get pseudo-labels: the unlabelled ones, and those with only a partial mask."""
    partial = tuple(case.without_mask() for case in split.labelled if case.mask and case.mask.partial)
    return split.unlabelled + partial if find_method(method).unlabelled else ()


def case_counts(split: Split, method: str) -> dict[str, int]:
    """How many cases of each part of the split the run uses."""
    return {part: len(cases) for part, cases in split} | {"unlabelled": len(unlabelled_pool(split, method))}
