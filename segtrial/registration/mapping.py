"""A registration as a map between two scans' own grids, in NumPy."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from segtrial.data.geometry import Grid
from segtrial.training.patches.interpolation import Warp

_SLAB_VOXELS = 2**19


@dataclass(frozen=True)
class Mapping:
    """For each point of the fixed scan, the point of the moving scan that matches it."""

    fixed_to_world: np.ndarray
    moving_to_world: np.ndarray
    """4x4, from the voxels of the field's grid to each scan's millimetres."""
    field: np.ndarray | None = None
    """(x, y, z, 3), in those voxels. Without it, the scans are only placed on one grid."""

    def positions(self, fixed: Grid, to_output: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """Slabs along z of the fixed grid, each with the (3, x, y, z) places that match its voxels.

        `to_output` is the 4x4 matrix from the moving scan's millimetres to the coordinates in which they are given.
        """
        into, out_of = np.linalg.solve(self.fixed_to_world, fixed.affine), to_output @ self.moving_to_world
        depth = max(1, _SLAB_VOXELS // (fixed.shape[0] * fixed.shape[1]))
        for first, end in itertools.pairwise([*range(0, fixed.shape[2], depth), fixed.shape[2]]):
            points = transformed(into, voxel_indices(fixed.shape, slice(first, end)))
            if self.field is not None:
                at = Warp(_clipped(points, self.field.shape[:3]))
                points += np.stack([at.linear(self.field[..., axis], 0) for axis in range(3)])
            yield slice(first, end), transformed(out_of, points)

    def nearest(self, volume: np.ndarray, moving: Grid, fixed: Grid) -> np.ndarray:
        """An (x, y, z) mask of the moving scan on the fixed scan's grid. It is 0 beyond the moving scan."""
        warped = np.zeros(fixed.shape, volume.dtype, order="F")
        for slab, points in self.positions(fixed, np.linalg.inv(moving.affine)):
            voxels = np.floor(_clipped(points, moving.shape) + 0.5).astype(np.intp)
            warped[:, :, slab] = volume[tuple(voxels)] * _inside(points, moving.shape)
        return warped

    def linear(self, volume: np.ndarray, moving: Grid, fixed: Grid, outside: np.ndarray) -> np.ndarray:
        """The same for an (x, y, z, channels) image, as float32. `outside` has a value for each channel."""
        warped = np.empty((*fixed.shape, volume.shape[3]), np.float32, order="F")
        for slab, points in self.positions(fixed, np.linalg.inv(moving.affine)):
            at, inside = Warp(_clipped(points, moving.shape)), _inside(points, moving.shape)
            for channel, value in enumerate(outside):
                warped[:, :, slab, channel] = np.where(inside, at.linear(volume[..., channel], 0), value)
        return warped

    def displacements(self, fixed: Grid) -> np.ndarray:
        """(x, y, z, 3) RAS millimetres from each voxel of the fixed scan to its match."""
        field = np.empty((*fixed.shape, 3), np.float32)
        for slab, points in self.positions(fixed, np.eye(4)):
            field[:, :, slab] = np.moveaxis(points - transformed(fixed.affine, voxel_indices(fixed.shape, slab)), 0, -1)
        return field


def voxel_indices(shape: tuple[int, ...], slab: slice) -> np.ndarray:
    indices = np.indices((*shape[:2], slab.stop - slab.start), np.float32)
    indices[2] += slab.start
    return indices


def transformed(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    """(3, ...) points through a 4x4 matrix."""
    matrix = matrix.astype(np.float32)
    return (matrix[:3, :3] @ points.reshape(3, -1) + matrix[:3, 3:]).reshape(points.shape)


def _clipped(points: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return np.stack([along.clip(0, size - 1) for along, size in zip(points, shape, strict=True)])


def _inside(points: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """As in ITK, a scan ends half a voxel beyond its outermost centres."""
    return np.all([(along >= -0.5) & (along < size - 0.5) for along, size in zip(points, shape, strict=True)], axis=0)
