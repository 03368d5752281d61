"""Prediction in two stages: the locator places a box, and the second network draws the mask inside it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from segtrial.data.boxes import box_around, centre_of_most, corners, grown
from segtrial.data.components import keep_largest_clusters
from segtrial.data.geometry import Box, bounding_box
from segtrial.data.resampling import Resampling
from segtrial.settings import Window

Result = TypeVar("Result")

LOCATOR_WINDOW = Window(overlap=0.1, coarse_pass=False)
"""Placing a box needs no exact borders, so the windows barely overlap."""
_THOROUGH_WINDOW = Window(skip_air=False, coarse_pass=False)
_SURE, _FAINT = 0.5, 0.1
"""The foreground probabilities that count as a find, in the first search and in the wider one."""
_WIDENINGS, _WIDENING = 2, 0.25
_SLAB_DEPTH = 16

NOTHING_FOUND = "shows none of the model's structures, even in a wider search, so its mask is empty."
NOTHING_IN_BOX = "shows none of the model's structures where the locator pointed, so its mask is empty."
FAINT_FIND = "gave the locator only a faint find, in a wider search. Check the mask with care."
WIDENED = "has a structure at the edge of the box that the locator placed, so the box was widened."
CUT_OFF = "has a structure at the edge of its box even after that was widened. Check whether the mask is cut off."


@dataclass(frozen=True)
class Search:
    """Where a two-stage model looked in one scan."""

    box: Box | None
    """On the second stage's grid. None if the locator found nothing."""
    note: str | None = None
    """What the user should know, as a sentence whose subject is the scan."""


@dataclass(frozen=True)
class Locator:
    """Its methods take raw (x, y, z, channels) voxels on the second stage's grid, and their size in mm."""

    foreground: Callable[[np.ndarray, Window], np.ndarray]
    """The locator's `Segmenter.foreground`."""
    grid: Resampling
    """The coarse grid on which the locator sees a scan."""
    box_mm: Sequence[float]

    def place_box(self, voxels: np.ndarray, spacing_mm: Sequence[float], least_size: Sequence[int]) -> Search:
        # The voxels are in the model's axis order already.
        coarse = self.grid.model_copy(update={"slices_last": False}).image(voxels, spacing_mm)
        found, note = self.foreground(coarse, LOCATOR_WINDOW) > _SURE, None
        if not found.any():
            found, note = self.foreground(coarse, _THOROUGH_WINDOW) > _FAINT, FAINT_FIND
        if not found.any():
            return Search(None, NOTHING_FOUND)
        size, zoom = np.divide(self.box_mm, spacing_mm), np.divide(voxels.shape[:3], found.shape)
        centre = centre_of_most(found, size / zoom) * zoom
        return Search(box_around(centre, np.maximum(size, least_size), voxels.shape[:3]), note)


def outline(
    segment: Callable[[Box], tuple[np.ndarray, Result]],
    placed: Search,
    shape: Sequence[int],
    spacing_mm: Sequence[float],
) -> tuple[Search, Result | None]:
    """Run the second stage in the box, and widen each side that a structure touches.

    `segment` gives a box's uint8 class map, and whatever else the caller needs of that box. That result is returned for
    the last box, with the final search.
    """
    box, note = placed.box, placed.note
    if box is None:
        return placed, None
    for widenings in range(_WIDENINGS + 1):
        classes, result = segment(box)
        # A stray speck at the edge is no reason to look further.
        keep_largest_clusters(classes, range(1, int(classes.max()) + 1), spacing_mm)
        if (found := bounding_box(classes)) is None:
            return Search(box, NOTHING_IN_BOX), result
        low, high = corners(found)
        step = _WIDENING * np.array(classes.shape)
        wider = grown(box, np.where(low == 0, step, 0), np.where(high == classes.shape, step, 0), shape)
        if wider == box:
            return Search(box, note), result
        if widenings < _WIDENINGS:
            box, note = wider, placed.note or WIDENED
    return Search(box, CUT_OFF), result


def on_whole_grid(
    box: Box | None, scores: np.ndarray | None, shape: Sequence[int], classes: int
) -> Iterator[np.ndarray]:
    """Slabs along z of the whole scan's probabilities. All that lies outside the box is background."""
    for first in range(0, shape[2], _SLAB_DEPTH):
        end = min(first + _SLAB_DEPTH, shape[2])
        slab = np.zeros((*shape[:2], end - first, classes), np.float32)
        slab[..., 0] = 1
        if box and scores is not None:
            x, y, z = box
            if (low := max(first, z.start)) < (high := min(end, z.stop)):
                slab[x, y, low - first : high - first] = scores[:, :, low - z.start : high - z.start]
        yield slab
