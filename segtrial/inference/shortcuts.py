"""Which scan windows are worth computing. Each function returns a boolean array of the lattice's shape."""

import itertools

import numpy as np

from segtrial.inference.windows import Lattice, Predictor

_AIR_MARGIN = 0.1
"""A voxel counts as air if its normalised intensity is at most this far above the scan's background."""
_MIN_FOREGROUND_PROBABILITY = 0.2
"""The coarse pass treats a voxel as possible foreground if its foreground probability is over this."""
_MIN_BLEND_WEIGHT = 0.02
"""A window is not needed for a voxel if its blending weight there is below this along any axis."""
_MAX_COARSE_FRACTION = 0.4
"""The coarse pass is skipped if it needs more than this fraction of the windows, because it would save little."""


def not_air(lattice: Lattice) -> np.ndarray:
    """The windows that contain anything other than air."""
    tissue = np.asarray((lattice.volume > lattice.padding + _AIR_MARGIN).any(axis=3))
    indices = itertools.product(*map(range, lattice.shape))
    return np.reshape([tissue[lattice.box((x, y, z))].any() for x, y, z in indices], lattice.shape)


def near_foreground(lattice: Lattice, predictor: Predictor, batch: int, chosen: np.ndarray) -> np.ndarray:
    """The `chosen` windows that contribute to a voxel where a coarse pass finds possible foreground.

    The coarse pass runs the fewest windows that cover the volume.
    """
    covering = np.zeros_like(chosen)
    covering[np.ix_(*map(_covering, lattice.starts, lattice.roi))] = True
    if np.count_nonzero(covering & chosen) > _MAX_COARSE_FRACTION * np.count_nonzero(chosen):
        return chosen
    found: np.ndarray = np.zeros(lattice.volume.shape[:3], np.float32)
    for index, scores in lattice.predict(predictor, covering & chosen, batch):
        if (foreground := scores[..., 0] < 1 - _MIN_FOREGROUND_PROBABILITY).any():
            found[lattice.box(index)] += foreground
            lattice.keep(index, scores)
    for starts, weights, size in zip(lattice.starts, lattice.weights, map(int, found.shape), strict=True):
        contributes = np.zeros((len(starts), size), np.float32)
        for row, start, weight in zip(contributes, starts, weights, strict=True):
            row[start : start + len(weight)] = weight >= _MIN_BLEND_WEIGHT
        # Each product removes the first axis of voxels and appends an axis of windows, so three leave only windows.
        found = np.tensordot(found, contributes, axes=(0, 1))
    return chosen & (found > 0)


def _covering(starts: list[int], side: int) -> list[int]:
    """The fewest windows of an axis that leave no gap."""
    taken = [0]
    while taken[-1] < len(starts) - 1:
        taken.append(max(index for index, start in enumerate(starts) if start <= starts[taken[-1]] + side))
    return taken
