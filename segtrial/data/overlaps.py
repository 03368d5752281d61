"""Choose which combinations of overlapping labels a model learns as classes of their own."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from segtrial.data.facts import CaseFacts
from segtrial.data.labels import LabelEncoding
from segtrial.errors import InputError
from segtrial.settings import MAX_CLASSES

_LEAST_FRACTION = 0.01
"""A combination is too rare to learn if it is under this fraction of the smallest label in it, over all the masks.

Such slivers are mostly where two contours were meant to touch.
"""


def with_overlaps(labels: LabelEncoding, cases: Sequence[CaseFacts]) -> LabelEncoding:
    """Add a class for each combination that matters. A voxel of any other counts for a class that is part of it."""
    own = {value: label.value for label in labels for value in label.values}
    sizes, combined = Counter[int](), Counter[frozenset[int]]()
    for mask in (case.mask for case in cases if case.mask):
        for value, count in mask.counts.items():
            sizes[own.get(value, 0)] += count
        for values, count in mask.overlaps:
            combined[frozenset(own[value] for value in values if value in own)] += count
    chosen = sorted(
        tuple(sorted(members, key=lambda value: (sizes[value], value)))
        for members, count in combined.items()
        if len(members) > 1 and count >= _LEAST_FRACTION * min(sizes[value] for value in members)
    )
    if len(labels) + len(chosen) >= MAX_CLASSES:
        raise InputError(
            f"The {len(labels)} labels overlap in {len(chosen)} ways, and each needs a class; the limit is "
            f"{MAX_CLASSES - 1} in all. Choose the structures that you need with `segments`."
        )
    return replace(labels, overlaps=tuple(chosen))
