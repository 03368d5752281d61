"""Prediction in two stages: the locator places a box, and the second network draws the mask inside it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np

from segtrial.data.boxes import box_around, box_between, centre_of_most, corners, grown
from segtrial.data.components import keep_largest_clusters, pieces_of
from segtrial.data.geometry import Box, bounding_box
from segtrial.data.resampling import Resampling
from segtrial.settings import Window

Result = TypeVar("Result")

LOCATOR_WINDOW = Window(overlap=0.1, coarse_pass=False)
"""Placing a box needs no exact borders, so the windows barely overlap."""
_THOROUGH_WINDOW = Window(skip_air=False, coarse_pass=False)
_SURE, _FAINT = 0.5, 0.1
"""The foreground probabilities that count as a find, in the first search and in the wider one."""
_RIVAL, _MOST_BOXES, _COVERED = 0.2, 3, 0.75
"""Pieces over this probability get further boxes, up to this many, unless this much of them is in an earlier one."""
_LEAST_RIVAL, _SERIOUS_RIVAL = 0.03, 0.25
"""As fractions of the main find's voxels: the least that gets a box, and the least that puts the main find in doubt."""
_TIE, _CLOSE = 0.05, 0.15
"""Boxes whose confidences differ by less than the first are equal, and by less than the second worth a warning.

Two copies of the same anatomy differ by up to the first, as the windows fall differently on them.
"""
_WIDENINGS, _WIDENING = 2, 0.25
_SLAB_DEPTH = 16

NOTHING_FOUND = "shows none of the model's structures, even in a wider search, so its mask is empty."
NOTHING_IN_BOX = "shows none of the model's structures where the locator pointed, so its mask is empty."
FAINT_FIND = "gave the locator only a faint find, in a wider search. Check the mask with care."
RIVAL_FIND = "has a second place that looks much like the structures, which was left out. Check the mask with care."
DISTANT_LESION = "may have a lesion far from the organs, which was added to its mask. Check the mask with care."
WIDENED = "has a structure at the edge of the box that the locator placed, so the box was widened."
CUT_OFF = "has a structure at the edge of its box even after that was widened. Check whether the mask is cut off."


@dataclass(frozen=True)
class Search:
    """Where a two-stage model looked in one scan."""

    box: Box | None
    """On the second stage's grid. None if the locator found nothing."""
    note: str | None = None
    """What the user should know, as a sentence whose subject is the scan."""
    lesion_boxes: tuple[Box, ...] = ()
    """Further boxes, from which only the lesions are taken."""


@dataclass(frozen=True)
class Finds:
    """The places that the locator found in one scan."""

    boxes: tuple[Box, ...]
    """On the second stage's grid, the main find first."""
    note: str | None = None
    in_doubt: bool = False
    """The locator alone cannot be trusted here, because its find is faint or has a serious rival."""


@dataclass(frozen=True)
class Locator:
    """Its methods take raw (x, y, z, channels) voxels on the second stage's grid, and their size in mm."""

    foreground: Callable[[np.ndarray, Window], np.ndarray]
    """The locator's `Segmenter.foreground`."""
    grid: Resampling
    """The coarse grid on which the locator sees a scan."""
    box_mm: Sequence[float]
    lesions: Callable[[np.ndarray], np.ndarray] | None = None
    """The locator's `Segmenter.lesion_mask`."""

    def find(self, voxels: np.ndarray, spacing_mm: Sequence[float], least_size: Sequence[int], organs: bool) -> Finds:
        """With `organs`, a box for each likely place. Lesions may be in all of them, so they get one box round all."""
        coarse = self._coarse(voxels, spacing_mm)
        probabilities, note = self.foreground(coarse, LOCATOR_WINDOW), None
        if not (found := probabilities > _SURE).any():
            probabilities, note = self.foreground(coarse, _THOROUGH_WINDOW), FAINT_FIND
            if not (found := probabilities > _FAINT).any():
                return Finds((), NOTHING_FOUND, in_doubt=True)
        shape, size = voxels.shape[:3], np.divide(self.box_mm, spacing_mm)
        zoom, sides, possible = (
            np.divide(shape, found.shape),
            np.maximum(size, least_size),
            found | (probabilities > _RIVAL),
        )
        if not organs:
            low, high = np.argwhere(possible).min(axis=0) * zoom, (np.argwhere(possible).max(axis=0) + 1) * zoom
            return Finds(
                (box_around((low + high) / 2, np.maximum(high - low + size / 2, sides), shape),), note, bool(note)
            )
        centres, counts = _places(found, possible, size / zoom)
        boxes = tuple(box_around(centre * zoom, sides, shape) for centre in centres)
        return Finds(boxes, note, bool(note) or max(counts[1:], default=0) > _SERIOUS_RIVAL * counts[0])

    def confirmed_lesions(self, points: np.ndarray, voxels: np.ndarray, spacing_mm: Sequence[float]) -> np.ndarray:
        """Those of these (n, 3) voxels at which the locator marks a lesion."""
        if self.lesions is None or not len(points):
            return points[:0]
        marked = self.lesions(self._coarse(voxels, spacing_mm))
        return points[marked[tuple(((points + 0.5) * marked.shape // voxels.shape[:3]).astype(int).T)]]

    def _coarse(self, voxels: np.ndarray, spacing_mm: Sequence[float]) -> np.ndarray:
        # The voxels are in the model's axis order already.
        return self.grid.model_copy(update={"slices_last": False}).image(voxels, spacing_mm)


def _places(found: np.ndarray, possible: np.ndarray, size: np.ndarray) -> tuple[list[np.ndarray], list[int]]:
    """The centres of boxes of `size`, and how many possible voxels each adds. The first holds the most `found` ones."""
    pieces = pieces_of(possible)
    sizes, centres, counts = np.bincount(pieces.ravel()), list[np.ndarray](), list[int]()
    while found.any() and len(centres) < _MOST_BOXES:
        centre = centre_of_most(found, size)
        box = box_around(centre, size, found.shape)
        count = int(np.count_nonzero(possible[box]))
        # A piece that is larger than a box would get the same one again.
        if counts and (count < _LEAST_RIVAL * counts[0] or np.array_equal(centre, centres[-1])):
            break
        centres.append(centre)
        counts.append(count)
        covered = np.bincount(pieces[box].ravel(), minlength=len(sizes)) > _COVERED * sizes
        found = possible = possible & ~covered[pieces]
    return centres, counts


class BoxVerdict(NamedTuple):
    """What the second stage makes of one box."""

    confidence: float
    """In the organs that it finds there."""
    lesions: np.ndarray = np.empty((0, 3), int)
    """The voxels at which both networks mark one. Away from the organs, the second stage alone marks many falsely."""


def choose_box(finds: Finds, judge: Callable[[Box], BoxVerdict], usual_centre: np.ndarray | None) -> Search:
    """Let the second stage judge the locator's finds, since it tells a look-alike from the organ far better.

    Of boxes that it finds equally good, the one nearest to where the organ usually lies is taken. Any other
    that has a further lesion is kept for that.
    """
    if len(finds.boxes) < 2:
        return Search(finds.boxes[0] if finds.boxes else None, finds.note)
    verdicts = [(judge(box), box) for box in finds.boxes]
    best = max(verdict.confidence for verdict, _ in verdicts)
    equals = [box for verdict, box in verdicts if verdict.confidence > best - _TIE]
    if usual_centre is not None and best > _TIE:
        equals.sort(key=lambda box: float(np.linalg.norm(np.mean(corners(box), axis=0) - usual_centre)))
    centre = np.mean(corners(equals[0]), axis=0)
    # Boxes that hold the chosen one's centre show the same structures.
    others = [(verdict, box) for verdict, box in verdicts if not _holds(box, centre)]
    if with_lesions := [box for verdict, box in others if not _holds(equals[0], verdict.lesions)]:
        return Search(equals[0], DISTANT_LESION, tuple(with_lesions))
    is_close = any(verdict.confidence > best - _CLOSE for verdict, _ in others)
    return Search(equals[0], finds.note or (RIVAL_FIND if is_close else None))


def _holds(box: Box, points: np.ndarray) -> bool:
    low, high = corners(box)
    return bool(((low <= points) & (points < high)).all())


def outline(
    segment: Callable[[Box], tuple[np.ndarray, Result]],
    placed: Search,
    shape: Sequence[int],
    spacing_mm: Sequence[float],
    organs: Sequence[int],
) -> tuple[Search, Result | None]:
    """Run the second stage in the box, and widen each side that a structure touches.

    `segment` gives a box's uint8 class map, and whatever else the caller needs of that box. That result is returned for
    the last box, with the final search. `organs` are class indices.
    """
    box, note = placed.box, placed.note
    if box is None:
        return placed, None
    for widenings in range(_WIDENINGS + 1):
        classes, result = segment(box)
        # A stray speck of an organ is no reason to look further, but any piece of a lesion is.
        keep_largest_clusters(classes, organs, spacing_mm)
        if (found := bounding_box(classes)) is None:
            return replace(placed, box=box, note=placed.note if placed.lesion_boxes else NOTHING_IN_BOX), result
        low, high = corners(found)
        step = _WIDENING * np.array(classes.shape)
        wider = grown(box, np.where(low == 0, step, 0), np.where(high == classes.shape, step, 0), shape)
        if wider == box:
            return replace(placed, box=box, note=note), result
        if widenings < _WIDENINGS:
            box, note = wider, placed.note or WIDENED
    return replace(placed, box=box, note=placed.note if placed.lesion_boxes else CUT_OFF), result


def with_distant_lesions(
    search: Search,
    scores: np.ndarray | None,
    segment: Callable[[Box], tuple[np.ndarray, np.ndarray]],
    shape: Sequence[int],
    spacing_mm: Sequence[float],
    organs: Sequence[int],
) -> tuple[Box | None, np.ndarray | None]:
    """A box round all of the search's, and its (x, y, z, classes) probabilities. `scores` are those of the main box.

    The second stage has never seen what lies between the boxes, and could take that for the organ. So it is background.
    """
    if not search.lesion_boxes or search.box is None or scores is None:
        return search.box, scores
    outlined = [outline(segment, Search(box), shape, spacing_mm, organs) for box in search.lesion_boxes]
    distant = [(each.box, own) for each, own in outlined if each.box and own is not None]
    ends = np.array([corners(box) for box in (search.box, *(box for box, _ in distant))])
    low, high = ends[:, 0].min(axis=0), ends[:, 1].max(axis=0)
    main, *others = (box_between(*each) for each in ends - low)
    joined = np.zeros((*(high - low), scores.shape[-1]), np.float32)
    joined[..., 0] = 1
    for (_, own), part in zip(distant, others, strict=True):
        is_lesion = ~np.isin(own.argmax(axis=-1), [0, *organs])
        joined[part][is_lesion] = own[is_lesion]
    joined[main] = scores
    return box_between(low, high), joined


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
