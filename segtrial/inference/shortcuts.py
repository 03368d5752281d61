"""Which scan windows are worth computing. A choice of windows is a boolean array of their grid's shape."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from segtrial.inference.windows import WindowGrid, WindowIndex
from segtrial.models.predictors import Predictor

_AIR_MARGIN = 0.1
"""A voxel counts as air if its normalised intensity is at most this far above the scan's background."""
_MIN_FOREGROUND_PROBABILITY = 0.2
"""The coarse pass treats a voxel as possible foreground if its foreground probability is over this."""
_MOST_LOST_WEIGHT = 0.1
"""At a voxel of possible foreground, the windows that are left out may have this much blending weight together."""


def not_air(grid: WindowGrid) -> np.ndarray:
    """The windows that contain anything other than air."""
    tissue = _tissue(grid)
    indices = itertools.product(*map(range, grid.shape))
    return np.reshape([tissue[grid.box((x, y, z))].any() for x, y, z in indices], grid.shape)


def near_foreground(
    grid: WindowGrid, predictor: Predictor, batch: int, chosen: np.ndarray, skip_air: bool = False
) -> np.ndarray:
    """The `chosen` windows that contribute to a voxel where a coarse pass finds possible foreground.

    The coarse pass runs a few windows that cover the volume, or with `skip_air` the body. The grid keeps the scores
    of those that find something and the others count as background, so no window runs twice.
    """
    if not (covering := covering_windows(grid, chosen, skip_air)):
        return chosen
    finds: list[np.ndarray] = []
    order = covering + _fillers(covering, chosen, batch)
    for position, scores in enumerate(grid.compute(predictor, order, batch)):
        if position >= len(covering) or grid.is_full:
            # These scores are only kept for later, so that the size of a batch decides nothing.
            grid.keep(order[position], scores)
        else:
            finds.append(possible_foreground(scores))
            if finds[-1].any():
                grid.keep(order[position], scores)
        if grid.is_full and (position + 1) % batch == 0:
            break
    return needed_windows(grid, chosen, covering, finds)


def covering_windows(grid: WindowGrid, chosen: np.ndarray, skip_air: bool) -> list[WindowIndex]:
    """The windows of the coarse pass. There are none if it would have to run all the chosen ones."""
    wanted = _tissue(grid) if skip_air else np.ones(grid.volume.shape[:3], bool)
    covering = [index for index in _covering(grid, wanted) if chosen[index]]
    return covering if len(covering) < np.count_nonzero(chosen) else []


def possible_foreground(probabilities: Any, library: ModuleType = np) -> Any:
    """The `Rule` by which the coarse pass marks a voxel."""
    return probabilities[..., 0] < 1 - _MIN_FOREGROUND_PROBABILITY


def needed_windows(
    grid: WindowGrid, chosen: np.ndarray, covering: Sequence[WindowIndex], finds: Sequence[np.ndarray]
) -> np.ndarray:
    """The windows to blend. `finds` has the possible foreground of as many covering windows as the pass reached."""
    found, needed, left = np.zeros(grid.volume.shape[:3], bool), np.zeros_like(chosen), chosen.copy()
    for index, foreground in zip(covering, finds, strict=False):
        left[index], needed[index] = False, foreground.any()
        found[grid.box(index)] |= foreground
    # Nothing is known of what the pass did not reach, so that part gets all its windows.
    for index in covering[len(finds) :]:
        found[grid.box(index)] = True
    return needed | _without_minor_windows(grid, left, found)


def _without_minor_windows(grid: WindowGrid, candidates: np.ndarray, found: np.ndarray) -> np.ndarray:
    """Drop the candidate windows that add little to the blend at the `found` voxels, and return the others.

    They are dropped in order of their weight there, as long as no found voxel loses more than `_MOST_LOST_WEIGHT`.
    """
    along_x, along_y, along_z = grid.weights

    def weights(index: WindowIndex) -> np.ndarray:
        x, y, z = index
        return np.outer(along_x[x], along_y[y])[..., None] * along_z[z] * found[grid.box(index)]

    touching = [(x, y, z) for x, y, z in np.argwhere(candidates).tolist() if found[grid.box((x, y, z))].any()]
    kept, lost = np.zeros_like(candidates), np.zeros(found.shape, np.float32)
    for index in sorted(touching, key=lambda index: weights(index).max()):
        with_this = lost[grid.box(index)] + weights(index)
        kept[index] = with_this.max() > _MOST_LOST_WEIGHT
        if not kept[index]:
            lost[grid.box(index)] = with_this
    return kept


def _tissue(grid: WindowGrid) -> np.ndarray:
    return np.asarray((grid.volume > grid.padding + _AIR_MARGIN).any(axis=3))


def _covering(grid: WindowGrid, wanted: np.ndarray) -> Iterator[WindowIndex]:
    """Few windows that cover the wanted voxels and what lies between them: layers, then rows, then windows."""
    for z, layer in _along(wanted.any(axis=(0, 1)), grid.starts[2], grid.roi[2]):
        plane = np.asarray(wanted[:, :, layer].any(axis=2))
        for y, row in _along(plane.any(axis=0), grid.starts[1], grid.roi[1]):
            for x, _ in _along(plane[:, row].any(axis=1), grid.starts[0], grid.roi[0]):
                yield x, y, z


def _along(wanted: ArrayLike, starts: list[int], side: int) -> Iterator[tuple[int, slice]]:
    """The fewest windows of one axis that reach from its first wanted voxel to its last, and what each one adds."""
    places = np.flatnonzero(wanted)
    position, end = (int(places[0]), int(places[-1]) + 1) if len(places) else (0, 0)
    while position < end:
        index = bisect.bisect_right(starts, position) - 1
        yield index, slice(position, starts[index] + side)
        position = starts[index] + side


def _fillers(indices: list[WindowIndex], chosen: np.ndarray, batch: int) -> list[WindowIndex]:
    """A short batch costs as much as a whole one, so it is filled with the chosen windows nearest the middle."""
    others = sorted({(x, y, z) for x, y, z in np.argwhere(chosen).tolist()} - set(indices))
    middle = (np.array(chosen.shape) - 1) / 2
    others.sort(key=lambda index: float(np.abs(index - middle).sum()))
    return others[: -len(indices) % batch]
