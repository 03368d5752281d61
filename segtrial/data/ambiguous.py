"""Masks with two readings, of which the wrong one would teach something false, or give a false score."""

from collections.abc import Iterator, Sequence

import numpy as np

from segtrial.data.cases import Case, Dataset, name_key
from segtrial.data.findings import Finding
from segtrial.data.geometry import bounding_box
from segtrial.data.partial import sparsely_drawn


def is_on_few_slices(values: np.ndarray, spacing_mm: Sequence[float]) -> bool:
    """Whether an (x, y, z) mask seems to be drawn on single slices, with empty ones between them."""
    drawn = values[bounding_box(values) or (slice(0, 0),) * 3]
    return any(sparsely_drawn(drawn, spacing_mm, axis) for axis in range(3) if values.shape[axis] > 3)


def value_of_whole_slices(values: np.ndarray) -> int | None:
    """A value that fills a slice. 1 does not count: it is the first label, which may well fill a tight crop."""
    for axis in range(3):
        slices = np.moveaxis(values, axis, 0)
        for each in slices[slices[:, 0, 0] > 1] if min(slices.shape[1:]) > 1 else ():
            if (each == each[0, 0]).all():
                return int(each[0, 0])
    return None


def ambiguities(case: Case, few_slices: bool, filling_value: int | None, dataset: Dataset) -> Iterator[Finding]:
    """Errors for what those two functions found in the case's mask, unless the data or a setting explains it."""
    if few_slices and not dataset.empty_slices and name_key(case.drawn_as_listed) != "all":
        yield Finding(
            file=str(case.label),
            message="seems to be drawn on a few slices only. If the others are not drawn, set empty_slices=unknown. "
            "If they are background, set empty_slices=background.",
        )
    declared = {*(dataset.label_names or ()), *(each for own in dataset.chosen_labels.values() for each in own)}
    if (value := filling_value) and value not in declared:
        yield Finding(
            file=str(case.label),
            message=f"has whole slices of the value {value}. If that marks unknown voxels, set ignore_value={value}. "
            f"If it is a label, name it with the others in `labels`, as in labels={{structure: [{value}]}}.",
        )
