"""The labels that a model learns: their mask values, class indices and colours, and how scores become classes."""

import colorsys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import numpy as np

from segtrial.data.geometry import bounding_box
from segtrial.data.layers import distinct_rows, holds, mapped, tidied, top
from segtrial.errors import InputError
from segtrial.settings import MAX_CLASSES
from segtrial.settings.types import Frozen

UNKNOWN_CLASS = 255
"""In a class map, a voxel whose class is unknown. It is above `MAX_CLASSES`."""
Rule = Callable[[Any, ModuleType], Any]
"""Computes something from (..., classes) probabilities. Its second argument is their library, NumPy or TensorFlow."""


class Label(Frozen):
    name: str
    values: tuple[int, ...]
    """The mask values that belong to this label."""

    @property
    def value(self) -> int:
        """The value that predicted masks hold."""
        return self.values[0]


class Region(Frozen):
    """A union of mask values that is scored as one, such as a whole tumour with its core."""

    name: str
    values: tuple[int, ...]
    number: int
    """What stands for it in scores, in place of a label's value."""

    def of(self, mask: np.ndarray) -> np.ndarray:
        """Where a mask, which may have layers, has one of its values."""
        return holds(mask, self.values)


@dataclass(frozen=True)
class LabelEncoding:
    """How mask values become the classes that a network predicts, and back.

    It is a sequence of the foreground labels. Label `i` is class `i + 1`, and class 0 is background. The
    classes of `overlaps` come last.
    """

    foreground: tuple[Label, ...]
    regions: tuple[Region, ...] = ()
    """If there are any, they are scored in place of the labels."""
    overlaps: tuple[tuple[int, ...], ...] = ()
    """The values of the labels that a voxel of each further class has at once, the smallest label first."""

    def __iter__(self) -> Iterator[Label]:
        return iter(self.foreground)

    def __len__(self) -> int:
        return len(self.foreground)

    def __getitem__(self, index: int) -> Label:
        return self.foreground[index]

    @property
    def classes(self) -> int:
        """The number of classes, including the background."""
        return 1 + len(self) + len(self.overlaps)

    @property
    def members(self) -> list[tuple[int, ...]]:
        """For each class, the values of its labels."""
        return [(), *((label.value,) for label in self), *self.overlaps]

    def classes_of(self, values: Sequence[int]) -> list[int]:
        """The classes that are part of any label with one of these values."""
        return [index for index, own in enumerate(self.members) if not set(own).isdisjoint(values)]

    def class_of(self, values: Sequence[int]) -> int:
        """The class of a voxel that has these labels. If there is none, that of the first label with most others."""
        fitting = [(index, own) for index, own in enumerate(self.members) if set(own) <= set(values)]
        return max(fitting, key=lambda each: (set(values[:1]) <= set(each[1]), len(each[1])))[0]

    @property
    def names(self) -> dict[int, str]:
        """By the values that predicted masks hold."""
        return {label.value: label.name for label in self}

    @property
    def segment_names(self) -> dict[int, str]:
        """The names by which segments get their values. A label that merges several has no segment of its name."""
        return {label.value: label.name for label in self if len(label.values) == 1}

    @property
    def setting(self) -> dict[str, tuple[int, ...]]:
        """As the `labels` setting would give them."""
        return {label.name: label.values for label in self}

    @property
    def scored(self) -> tuple[Region, ...]:
        """What is scored, by the values that `to_values` gives."""
        return self.regions or tuple(Region(name=each.name, values=(each.value,), number=each.value) for each in self)

    @property
    def membership(self) -> np.ndarray:
        """A float32 (classes, scored) matrix, which is 1 where a class is part of a scored label or region."""
        columns = [np.isin(range(self.classes), self.classes_of(region.values)) for region in self.scored]
        return np.array(columns, np.float32).T

    def likeliest_class(self, probabilities: Any, library: ModuleType = np) -> Any:
        """The class index of each voxel, from (..., classes) probabilities. This and the next two are `Rule`s."""
        return library.argmax(probabilities, -1)

    def likeliest_label(self, probabilities: Any, library: ModuleType = np) -> Any:
        """The class index that each voxel would have if it could not be background."""
        return 1 + library.argmax(probabilities[..., 1:], -1)

    def foreground_probability(self, probabilities: Any, library: ModuleType = np) -> Any:
        """The probability that each voxel belongs to any label."""
        return 1 - probabilities[..., 0]

    def with_regions(self, regions: Sequence[Region]) -> "LabelEncoding":
        """Regions apply only if each of their values is learned as a label of its own."""
        single = {label.value for label in self if len(label.values) == 1}
        fit = regions and single == {value for region in regions for value in region.values}
        return replace(self, regions=tuple(regions)) if fit else self

    def to_classes(self, mask: np.ndarray) -> np.ndarray:
        """Convert a mask, which may have layers, to (x, y, z) uint8 classes. Values of no label become background."""
        classes, first = np.zeros(mask.shape[:3], np.uint8, order="F"), top(mask)
        if box := bounding_box(first):
            for index, label in enumerate(self, start=1):
                for value in label.values:
                    np.copyto(classes[box], index, where=first[box] == value)
        if mask.ndim == 4:
            own = {value: label.value for label in self for value in label.values}
            rows, places = distinct_rows(mask[stacked := mask[..., 1] != 0])
            found = [self.class_of([own[value] for value in row if value in own]) for row in rows]
            classes[stacked] = np.array(found, np.uint8)[places]
        return classes

    def to_values(self, classes: np.ndarray) -> np.ndarray:
        """Convert (x, y, z) classes to a mask, which has layers if some voxel has several labels."""
        depth = max(map(len, self.members))
        table = np.array([own + (0,) * (depth - len(own)) for own in self.members])
        if table.tolist() == [[index] for index in range(self.classes)]:
            return classes
        mask = np.zeros((*classes.shape, depth), np.min_scalar_type(table.max()), order="F")
        if box := bounding_box(classes):
            mask[box] = table.astype(mask.dtype)[classes[box]]
        return tidied(mask) if self.overlaps else mask[..., 0]

    def relabelled(self, mask: np.ndarray) -> np.ndarray:
        """A mask with each label's own value in place of those that it merges. Every overlap stays as it is drawn."""
        return mapped(lambda layer: self.to_values(self.to_classes(layer)), mask)


def as_segments(
    names: Mapping[int, str], regions: Sequence[Region]
) -> tuple[dict[int, str], dict[int, tuple[int, ...]]]:
    """The name of each value's segment in a file, and all the values of the segments that are whole regions.

    A value is named after the smallest region that has it, and its segment is that region. If several are named after
    one region, the others are segments of their own.
    """
    named, wholes = dict(names), {}
    for region in (region for region in regions if region.values[1:]):
        parts = {value: f"{region.name} (value {value})" for value in region.values}
        if own := [value for value in region.values if names.get(value) in (region.name, parts[value])]:
            named |= {value: parts[value] for value in own} | {own[-1]: region.name}
            wholes[own[-1]] = region.values
    return named, wholes


def choose_labels(names: Mapping[int, str], selection: Mapping[str, Sequence[int]] | None) -> LabelEncoding:
    """The labels that the `labels` setting selects, or one for each of the data's values."""
    if selection:
        if unknown := sorted({value for values in selection.values() for value in values} - set(names)):
            raise InputError(f"The labels setting names {unknown}, but the masks hold only {sorted(names)}.")
        labels = [Label(name=name, values=tuple(values)) for name, values in selection.items()]
    else:
        labels = [Label(name=name, values=(value,)) for value, name in names.items()]
    if len(labels) >= MAX_CLASSES:
        raise InputError(
            f"The masks hold {len(labels)} labels; the limit is {MAX_CLASSES - 1}. Select some with `labels`."
        )
    return LabelEncoding(tuple(sorted(labels, key=lambda label: label.value)))


def colour(index: int) -> tuple[float, float, float]:
    """Red, green and blue from 0 to 1 for the label at this position. The golden ratio keeps neighbours apart."""
    return colorsys.hsv_to_rgb(index * 0.618 % 1, 0.7, 0.95)


def hex_colour(index: int) -> str:
    """The same colour as `#rrggbb`."""
    return "#" + bytes(round(255 * part) for part in colour(index)).hex()
