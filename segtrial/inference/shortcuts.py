"""Which scan windows are worth computing. Each function returns a boolean array of the lattice's shape."""

import itertools

import numpy as np

from segtrial.inference.windows import Lattice, Predictor

_AIR_MARGIN = 0.1
"""In normalised intensity, above the scan's background."""
_HUNCH = 0.2
"""The foreground probability from which the coarse pass looks closer."""
_LEAST_SHARE = 0.02
"""A window with less of a say than this, along any axis, is not needed for a voxel."""
_COARSE_COST = 0.4
"""A coarse pass of more than this share of the windows would save little."""


def not_air(lattice: Lattice) -> np.ndarray:
    tissue = np.asarray((lattice.volume > lattice.padding + _AIR_MARGIN).any(axis=3))
    indices = itertools.product(*map(range, lattice.shape))
    return np.reshape([tissue[lattice.box((x, y, z))].any() for x, y, z in indices], lattice.shape)


def near_foreground(lattice: Lattice, predictor: Predictor, batch: int, chosen: np.ndarray) -> np.ndarray:
    """Of the `chosen` windows, those that have a say where a pass with the least overlap finds anything."""
    covering = np.zeros_like(chosen)
    covering[np.ix_(*map(_covering, lattice.starts, lattice.roi))] = True
    if np.count_nonzero(covering & chosen) > _COARSE_COST * np.count_nonzero(chosen):
        return chosen
    found: np.ndarray = np.zeros(lattice.volume.shape[:3], np.float32)
    for index, scores in lattice.predict(predictor, covering & chosen, batch):
        if (hunch := scores[..., 0] < 1 - _HUNCH).any():
            found[lattice.box(index)] += hunch
            lattice.keep(index, scores)
    for starts, shares, size in zip(lattice.starts, lattice.shares, map(int, found.shape), strict=True):
        say = np.zeros((len(starts), size), np.float32)
        for row, start, share in zip(say, starts, shares, strict=True):
            row[start : start + len(share)] = share >= _LEAST_SHARE
        # Each product takes the first axis, and puts its windows last.
        found = np.tensordot(found, say, axes=(0, 1))
    return chosen & (found > 0)


def _covering(starts: list[int], side: int) -> list[int]:
    """The fewest windows of an axis that leave no gap."""
    taken = [0]
    while taken[-1] < len(starts) - 1:
        taken.append(max(index for index, start in enumerate(starts) if start <= starts[taken[-1]] + side))
    return taken
