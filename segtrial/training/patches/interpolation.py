"""Read a patch from a volume, straight or at warped positions. Outside the volume lies `fill`."""

import numpy as np

from segtrial.data.geometry import Box

UNKNOWN, BACKGROUND = -1, -2
"""In place of a voxel's index: it lies outside the unwarped patch, or it is known to hold no foreground."""


def crop(volume: np.ndarray, start: np.ndarray, size: np.ndarray, fill: float) -> np.ndarray:
    """A box of an (x, y, z) volume."""
    low, high = np.maximum(start, 0), np.minimum(start + size, volume.shape)
    patch = np.full(size, fill, volume.dtype)
    if (high > low).all():
        patch[tuple(map(slice, low - start, high - start))] = volume[tuple(map(slice, low, high))]
    return patch


def outside(box: Box, size: np.ndarray) -> np.ndarray:
    """A boolean array of `size` that is false in the box."""
    far = np.ones(size, bool)
    far[box] = False
    return far


def nearest_voxels(offsets: np.ndarray | None, size: np.ndarray) -> np.ndarray:
    """For (3, x, y, z) offsets from a patch's centre, flat indices into the unwarped patch, or `UNKNOWN`."""
    if offsets is None:
        return np.arange(size.prod(), dtype=np.int32).reshape(size)
    flat, outside = np.zeros(size, np.int32), np.zeros(size, bool)
    for along, side in zip(offsets, size.tolist(), strict=True):
        index = np.floor(along + side / 2).astype(np.int32)
        flat = flat * side + index
        outside |= (index < 0) | (index >= side)
    return np.where(outside, UNKNOWN, flat)


class Warp:
    """Positions as (3, x, y, z) voxel coordinates, indexed once for all channels and the classes.

    It agrees with SciPy's `map_coordinates`, which is several times slower and would starve training.
    """

    def __init__(self, positions: np.ndarray) -> None:
        self.shape = positions.shape[1:]
        positions = positions.reshape(3, -1)
        below = np.floor(positions)
        self.fractions = positions - below
        self.start = below.min(axis=1).astype(int)
        self.size = below.max(axis=1).astype(int) - self.start + 2
        self.strides = np.array([self.size[1] * self.size[2], self.size[2], 1], np.int32)
        self.indices = (self._flat(below.astype(np.int32)) - self.start @ self.strides).astype(np.intp)

    def linear(self, volume: np.ndarray, fill: float) -> np.ndarray:
        box = crop(volume, self.start, self.size, fill).ravel()

        def along(axis: int, offset: int) -> np.ndarray:
            if axis == 3:
                return box[offset:].take(self.indices).astype(np.float32, copy=False)
            low, high = along(axis + 1, offset), along(axis + 1, offset + self.strides[axis])
            high -= low
            high *= self.fractions[axis]
            high += low
            return high

        return along(0, 0).reshape(self.shape)

    def nearest(self, volume: np.ndarray, fill: float) -> np.ndarray:
        box = crop(volume, self.start, self.size, fill).ravel()
        return box.take(self.indices + self._flat(self.fractions >= 0.5)).reshape(self.shape)

    def _flat(self, steps: np.ndarray) -> np.ndarray:
        return steps[0] * self.strides[0] + steps[1] * self.strides[1] + steps[2]
