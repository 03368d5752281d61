"""Which scan windows are worth computing. Each function returns a boolean array of the lattice's shape."""

import bisect
import itertools
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from segtrial.inference.windows import Index, Lattice
from segtrial.models.predictors import Predictor

_AIR_MARGIN = 0.1
"""A voxel counts as air if its normalised intensity is at most this far above the scan's background."""
_MIN_FOREGROUND_PROBABILITY = 0.2
"""The coarse pass treats a voxel as possible foreground if its foreground probability is over this."""
_MOST_LOST_WEIGHT = 0.1
"""At a voxel of possible foreground, the windows that are left out may have this much blending weight together."""


def not_air(lattice: Lattice) -> np.ndarray:
    """The windows that contain anything other than air."""
    tissue = _tissue(lattice)
    indices = itertools.product(*map(range, lattice.shape))
    return np.reshape([tissue[lattice.box((x, y, z))].any() for x, y, z in indices], lattice.shape)


def near_foreground(
    lattice: Lattice, predictor: Predictor, batch: int, chosen: np.ndarray, skip_air: bool = False
) -> np.ndarray:
    """The `chosen` windows that contribute to a voxel where a coarse pass finds possible foreground.

    The coarse pass runs a few windows that cover the volume, or with `skip_air` the body. The lattice keeps the scores
    of those that find something and the others count as background, so no window runs twice.
    """
    wanted = _tissue(lattice) if skip_air else np.ones(lattice.volume.shape[:3], bool)
    covering = [index for index in _covering(lattice, wanted) if chosen[index]]
    if not 0 < len(covering) < np.count_nonzero(chosen):
        return chosen
    found, needed, left = np.zeros_like(wanted), np.zeros_like(chosen), chosen.copy()
    order = covering + _fillers(covering, chosen, batch)
    for position, scores in enumerate(lattice.compute(predictor, order, batch)):
        index = order[position]
        if position >= len(covering) or lattice.is_full:
            # These scores are only kept for later, so that the size of a batch decides nothing.
            lattice.keep(index, scores)
        else:
            left[index] = False
            if (foreground := scores[..., 0] < 1 - _MIN_FOREGROUND_PROBABILITY).any():
                found[lattice.box(index)] |= foreground
                needed[index] = True
                lattice.keep(index, scores)
        if lattice.is_full and (position + 1) % batch == 0:
            break
    # What cannot be kept would run twice, so what the pass did not reach gets all its windows.
    for index in covering:
        if left[index]:
            found[lattice.box(index)] = True
    return needed | _weighty(lattice, left, found)


def _weighty(lattice: Lattice, candidates: np.ndarray, found: np.ndarray) -> np.ndarray:
    """The candidates that remain once the lightest are left out, as far as the `found` voxels can spare them."""
    along_x, along_y, along_z = lattice.weights

    def weights(index: Index) -> np.ndarray:
        x, y, z = index
        return np.outer(along_x[x], along_y[y])[..., None] * along_z[z] * found[lattice.box(index)]

    touching = [(x, y, z) for x, y, z in np.argwhere(candidates).tolist() if found[lattice.box((x, y, z))].any()]
    kept, lost = np.zeros_like(candidates), np.zeros(found.shape, np.float32)
    for index in sorted(touching, key=lambda index: weights(index).max()):
        with_this = lost[lattice.box(index)] + weights(index)
        kept[index] = with_this.max() > _MOST_LOST_WEIGHT
        if not kept[index]:
            lost[lattice.box(index)] = with_this
    return kept


def _tissue(lattice: Lattice) -> np.ndarray:
    return np.asarray((lattice.volume > lattice.padding + _AIR_MARGIN).any(axis=3))


def _covering(lattice: Lattice, wanted: np.ndarray) -> Iterator[Index]:
    """Few windows that cover the wanted voxels and what lies between them: layers, then rows, then windows."""
    for z, layer in _along(wanted.any(axis=(0, 1)), lattice.starts[2], lattice.roi[2]):
        plane = np.asarray(wanted[:, :, layer].any(axis=2))
        for y, row in _along(plane.any(axis=0), lattice.starts[1], lattice.roi[1]):
            for x, _ in _along(plane[:, row].any(axis=1), lattice.starts[0], lattice.roi[0]):
                yield x, y, z


def _along(wanted: ArrayLike, starts: list[int], side: int) -> Iterator[tuple[int, slice]]:
    """The fewest windows of one axis that reach from its first wanted voxel to its last, and what each one adds."""
    places = np.flatnonzero(wanted)
    position, end = (int(places[0]), int(places[-1]) + 1) if len(places) else (0, 0)
    while position < end:
        index = bisect.bisect_right(starts, position) - 1
        yield index, slice(position, starts[index] + side)
        position = starts[index] + side


def _fillers(indices: list[Index], chosen: np.ndarray, batch: int) -> list[Index]:
    """A short batch costs as much as a whole one, so it is filled with the chosen windows nearest the middle."""
    others = sorted({(x, y, z) for x, y, z in np.argwhere(chosen).tolist()} - set(indices))
    middle = (np.array(chosen.shape) - 1) / 2
    others.sort(key=lambda index: float(np.abs(index - middle).sum()))
    return others[: -len(indices) % batch]
