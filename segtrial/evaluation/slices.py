"""The slices of a scan that show its structures best, and the part of each that is worth showing."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from segtrial.data.geometry import body_scale, bounding_box

_MARGIN, _LEAST_MARGIN_MM = 0.2, 10.0


@dataclass(frozen=True)
class Slice:
    """One slice. The two class maps are on one grid. `grey` covers the same area, but may have another resolution."""

    grey: np.ndarray
    reference: np.ndarray
    prediction: np.ndarray
    spacing_mm: np.ndarray
    names: Sequence[str] = ()
    """The labels' names, from class 1 on."""
    axis: int = 2
    """The axis that it is cut across."""

    def of_reference(self) -> "Slice":
        """The slice with the reference in the place of the prediction."""
        return replace(self, prediction=self.reference)


@dataclass(frozen=True)
class CaseVolumes:
    """An image with its reference and predicted class maps, as (x, y, z) volumes."""

    image: np.ndarray
    reference: np.ndarray
    prediction: np.ndarray
    spacing_mm: Sequence[float]
    names: Sequence[str] = ()

    def best_slice(self, axis: int | None = None) -> Slice:
        """The slice along `axis` that shows the reference best. By default, the best of all three axes."""
        shown = self.reference if self.reference.any() else self.prediction
        if axis is None:
            axis = max(range(3), key=lambda axis: fullest_slice(shown, axis)[1] / math.sqrt(self.spacing_mm[axis]))
        index, _ = fullest_slice(shown, axis)
        # Not `np.take`, which would first copy a whole volume that is in Fortran order.
        grey = np.moveaxis(self.image, axis, 0)[int((index + 0.5) * self.image.shape[axis] / shown.shape[axis])]
        reference, prediction = (np.moveaxis(mask, axis, 0)[index] for mask in (self.reference, self.prediction))
        grey, reference, prediction = grey.copy(), reference.copy(), prediction.copy()
        return Slice(grey, reference, prediction, np.delete(self.spacing_mm, axis), self.names, axis)


@dataclass(frozen=True)
class TypicalCase:
    name: str
    volumes: Mapping[str, CaseVolumes]
    """Those of the baseline and of the best method, by their titles."""


def crop_mm(views: Sequence[Slice], least_mm: float = 0.0) -> np.ndarray:
    """The (low, high) corners of a square that holds all outlines of these views of one slice, with a margin."""
    spacing, drawn = views[0].spacing_mm, np.any([(each.reference | each.prediction) for each in views], axis=0)
    whole = drawn.shape * spacing
    if not drawn.any():
        return np.array([[0, 0], whole])
    where = np.argwhere(drawn)
    low, high = where.min(axis=0) * spacing, (where.max(axis=0) + 1) * spacing
    side, scale = (high - low).max(), body_scale(spacing)
    size = np.minimum(max(least_mm * scale, side + 2 * max(_MARGIN * side, _LEAST_MARGIN_MM * scale)), whole)
    first = np.clip((low + high - size) / 2, 0, whole - size)
    return np.array([first, first + size])


def fullest_slice(classes: np.ndarray, axis: int) -> tuple[int, float]:
    """The index of the slice that shows most, and its score. Square roots of areas favour slices with more labels."""
    if (box := bounding_box(classes)) is None:
        return classes.shape[axis] // 2, 0.0
    slices = np.moveaxis(classes[box], axis, 0)
    scores = [np.sqrt(np.bincount(each.ravel())[1:]).sum() for each in slices]
    return box[axis].start + int(np.argmax(scores)), float(max(scores))
