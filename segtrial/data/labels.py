"""The labels that a model learns, and the map between mask values and class indices."""

from collections.abc import Mapping, Sequence

import numpy as np

from segtrial.config import MAX_CLASSES, Frozen
from segtrial.data.geometry import bounding_box
from segtrial.errors import InputError


class Label(Frozen):
    name: str
    values: tuple[int, ...]
    """The mask values that it merges."""

    @property
    def value(self) -> int:
        """The value that predicted masks hold."""
        return self.values[0]


Labels = tuple[Label, ...]
"""Foreground labels. Label `i` is class `i + 1`; class 0 is background."""


def choose_labels(names: Mapping[int, str], selection: Mapping[str, Sequence[int]] | None) -> Labels:
    """The labels that the `labels` setting selects, or one for each of the data's values."""
    if selection:
        if unknown := sorted({value for values in selection.values() for value in values} - set(names)):
            raise InputError(f"The labels setting names {unknown}, but the masks hold only {sorted(names)}.")
        labels = [Label(name=name, values=tuple(values)) for name, values in selection.items()]
    else:
        labels = [Label(name=name, values=(value,)) for value, name in names.items()]
    if len(labels) >= MAX_CLASSES:
        raise InputError(
            f"The masks hold {len(labels)} labels; the limit is {MAX_CLASSES}. Select some with the labels setting."
        )
    return tuple(sorted(labels, key=lambda label: label.value))


def to_classes(mask: np.ndarray, labels: Labels) -> np.ndarray:
    """An (x, y, z) mask to uint8 class indices. Values in no label become background."""
    classes = np.zeros(mask.shape, np.uint8, order="F")
    if box := bounding_box(mask):
        for index, label in enumerate(labels, start=1):
            for value in label.values:
                np.copyto(classes[box], index, where=mask[box] == value)
    return classes


def to_values(classes: np.ndarray, labels: Labels) -> np.ndarray:
    values = [0, *(label.value for label in labels)]
    if values == list(range(len(values))):
        return classes
    mask = np.zeros_like(classes, np.min_scalar_type(max(values)))
    if box := bounding_box(classes):
        mask[box] = np.array(values, mask.dtype)[classes[box]]
    return mask
