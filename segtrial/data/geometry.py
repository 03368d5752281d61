"""Where voxels lie in the world, and how a file's axes are reoriented to right-anterior-superior (RAS)."""

import itertools
from dataclasses import dataclass

import numpy as np
from nibabel.affines import from_matvec
from nibabel.orientations import apply_orientation, inv_ornt_aff, ornt_transform
from numpy.typing import ArrayLike

Box = tuple[slice, ...]
_AS_STORED = np.array([[0, 1], [1, 1], [2, 1]])
_FINEST_HUMAN_MM = 0.2


@dataclass(frozen=True)
class Grid:
    """A shape of three axes, and the 4x4 affine from voxel indices to world millimetres."""

    shape: tuple[int, ...]
    affine: np.ndarray

    @property
    def spacing(self) -> tuple[float, ...]:
        return tuple(float(size) for size in np.linalg.norm(self.affine[:3, :3], axis=0))

    def orientation(self, like: "Grid | None" = None) -> np.ndarray:
        """The nibabel orientation that best aligns the axes with RAS, or with those of another grid."""
        axes = self.affine[:3, :3] if like is None else np.linalg.solve(like.affine, self.affine)[:3, :3]
        axes = axes / np.linalg.norm(axes, axis=0)
        # All six assignments are scored, as a greedy choice would depend on the order of storage.
        best = max(itertools.permutations(range(3)), key=lambda order: np.abs(axes[order, range(3)]).sum())
        return np.array([[world, -1 if axes[world, axis] < 0 else 1] for axis, world in enumerate(best)])

    def turned(self, orientation: np.ndarray) -> "Grid":
        shape = tuple(self.shape[axis] for axis in np.argsort(orientation[:, 0]))
        return Grid(shape, self.affine @ inv_ornt_aff(orientation, self.shape))

    def turned_back(self, orientation: np.ndarray) -> "Grid":
        return self.turned(ornt_transform(_AS_STORED, orientation).astype(int))

    def offset(self, other: "Grid") -> tuple[float, float]:
        """The largest distance between matching corners of two grids: in mm, and in this grid's voxels."""
        shift = self._corners() - other._corners()
        in_voxels = np.linalg.solve(self.affine[:3, :3], shift)
        return float(np.linalg.norm(shift, axis=0).max()), float(np.abs(in_voxels).max())

    def cropped(self, box: Box) -> "Grid":
        """The grid of a box, which may reach beyond this one."""
        shape = tuple(part.stop - part.start for part in box)
        return Grid(shape, self.affine @ from_matvec(np.eye(3), [part.start for part in box]))

    def box_of(self, other: "Grid", tolerance_voxels: float) -> Box | None:
        """The box of this grid whose voxels are those of another, aligned grid. None if there is no such box."""
        first = np.rint(np.linalg.solve(self.affine, other.affine[:, 3])[:3])
        if (first < 0).any() or (first + other.shape > self.shape).any():
            return None
        box = tuple(slice(int(start), int(start) + size) for start, size in zip(first, other.shape, strict=True))
        return box if self.cropped(box).offset(other)[1] <= tolerance_voxels else None

    def around(self, other: "Grid") -> "Grid":
        """Extend this grid until it covers the other."""
        corners = np.rint(np.linalg.solve(self.affine[:3, :3], other._corners() - self.affine[:3, 3:])).astype(int)
        first, last = np.minimum(corners.min(axis=1), 0), np.maximum(corners.max(axis=1) + 1, self.shape)
        return self.cropped(tuple(map(slice, first.tolist(), last.tolist())))

    def _corners(self) -> np.ndarray:
        corners = np.array(list(itertools.product(*[(0, size - 1) for size in self.shape], [1])))
        return (self.affine @ corners.T)[:3]


def body_scale(spacing_mm: ArrayLike) -> float:
    """The factor for lengths that were chosen for a human: 1 for clinical voxels, and a tenth for each ten times finer.

    It moves in steps, so that the scans of one cohort share it.
    """
    typical_log = np.mean(np.log10(np.divide(spacing_mm, _FINEST_HUMAN_MM)))
    return float(10.0 ** min(0, np.floor(typical_log.round(4))))


def turn(voxels: np.ndarray, orientation: np.ndarray) -> np.ndarray:
    """A view of (i, j, k, ...) voxels with the axes swapped and flipped."""
    return apply_orientation(voxels, orientation)


def turn_back(voxels: np.ndarray, orientation: np.ndarray) -> np.ndarray:
    return apply_orientation(voxels, ornt_transform(_AS_STORED, orientation))


def bounding_box(mask: np.ndarray) -> Box | None:
    """The smallest box round the non-zero voxels of an (x, y, z) array, or None if there are none."""
    plane = np.asarray(mask.any(axis=2))
    if not plane.any():
        return None
    x, y = span(plane.any(axis=1)), span(plane.any(axis=0))
    return x, y, span(mask[x, y].any(axis=(0, 1)))


def slice_areas(mask: np.ndarray, axis: int) -> np.ndarray:
    """The number of non-zero voxels in each slice of an (x, y, z) array along this axis."""
    return np.count_nonzero(mask, axis=tuple({0, 1, 2} - {axis}))


def span(flags: ArrayLike) -> slice:
    """Return the slice from the first to the last true entry of a vector."""
    found = np.flatnonzero(flags)
    return slice(int(found[0]), int(found[-1]) + 1) if len(found) else slice(0, 0)
