"""Boxes of voxels inside an (x, y, z) volume."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from segtrial.data.geometry import Box


def box_between(low: ArrayLike, high: ArrayLike) -> Box:
    return tuple(slice(int(first), int(end)) for first, end in zip(np.ravel(low), np.ravel(high), strict=True))


def corners(box: Box) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of the box's first voxel, and the index just past its last."""
    return np.array([part.start for part in box]), np.array([part.stop for part in box])


def box_around(centre: ArrayLike, size: ArrayLike, shape: Sequence[int]) -> Box:
    """A box of `size` voxels, moved or cut as little as is needed to lie inside a volume of `shape`.

    >>> box_around([10, 1, 5], [4, 4, 30], (20, 20, 20))
    (slice(8, 12, None), slice(0, 4, None), slice(0, 20, None))
    """
    sides = np.minimum(np.ceil(size), shape)
    low = np.clip(np.rint(np.subtract(centre, sides / 2)), 0, np.subtract(shape, sides))
    return box_between(low, low + sides)


def grown(box: Box, below: ArrayLike, above: ArrayLike, shape: Sequence[int]) -> Box:
    """The box with these numbers of voxels added on each axis, as far as the volume reaches."""
    low, high = corners(box)
    return box_between(np.maximum(low - np.ceil(below), 0), np.minimum(high + np.ceil(above), shape))


def rescaled(box: Box, source: Sequence[int], target: Sequence[int]) -> Box:
    """The same part of the volume, on a grid of another shape."""
    low, high = (corner * np.divide(target, source) for corner in corners(box))
    return box_between(np.rint(low), np.rint(high))


def centre_of_most(found: np.ndarray, size: ArrayLike) -> np.ndarray:
    """Place a box of `size` where it holds the most true voxels, and return their centre. Stray voxels are ignored."""
    fullness = ndimage.uniform_filter(found.astype(np.float32), np.ceil(size).astype(int), mode="constant")
    fullest = box_around(np.add(np.unravel_index(fullness.argmax(), found.shape), 0.5), size, found.shape)
    voxels = np.argwhere(found[fullest]) + corners(fullest)[0] + 0.5
    # Midway between its ends, since an organ with one thick end has its centre of mass there.
    return np.percentile(voxels, [2, 98], axis=0).mean(axis=0)
