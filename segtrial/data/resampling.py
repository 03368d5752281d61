"""Resample between a scan's grid and a model's, with one small matrix product for each axis."""

from collections.abc import Iterable, Sequence

import numpy as np
from scipy import ndimage

from segtrial.data.geometry import Box, bounding_box, span
from segtrial.data.labels import UNKNOWN_CLASS
from segtrial.settings.types import Frozen, Spacing

THICK = 3.0
"""An axis is thick when its spacing is over this many times the finest."""
_TOLERANCE = 1.05
_THICK_TOLERANCE = 2.05
_SLAB_VOXELS, _BAND_ROWS = 2**20, 32


class Resampling(Frozen):
    """The grid on which a model sees scans."""

    spacing: Spacing
    slices_last: bool = False
    """Make each scan's coarsest axis z, for oblique stacks whose nearest world axis varies."""
    thick_as_thin: bool = False
    """Interpolate across thick slices in the same way as along any other axis, as other tools do."""
    keep_negative: bool = False
    """The model does not take CT, so even a scan that looks like CT is neither clipped at air nor rounded."""

    def axes(self, spacing: Sequence[float]) -> tuple[int, ...]:
        """The scan's RAS axes in the model's order."""
        return slice_order(spacing) if self.slices_last else (0, 1, 2)

    def thick_axes(self) -> tuple[bool, ...]:
        finest = min((size for size in self.spacing if size), default=np.inf)
        return tuple(size is None or (size > THICK * finest and not self.thick_as_thin) for size in self.spacing)

    def shape(self, shape: Sequence[int], spacing: Sequence[float]) -> tuple[int, ...]:
        """A scan's shape on the model's grid."""
        sizes = []
        for axis, target, thick in zip(self.axes(spacing), self.spacing, self.thick_axes(), strict=True):
            zoom = spacing[axis] / target if target and shape[axis] > 1 else 1.0
            # Interpolation blurs, and between thick slices it invents anatomy. So an axis whose spacing is already
            # close to the target is not resampled.
            near = max(zoom, 1 / zoom) <= (_THICK_TOLERANCE if thick else _TOLERANCE)
            sizes.append(shape[axis] if near else max(1, round(shape[axis] * zoom)))
        return tuple(sizes)

    def image(self, voxels: np.ndarray, spacing: Sequence[float], least: float = -np.inf) -> np.ndarray:
        """Resample (x, y, z, channels) voxels from the scan's grid to the model's, as float32.

        Values below `least` are raised to it first.
        """
        turned = voxels.transpose(*self.axes(spacing), 3)
        weights = self._weights(voxels.shape, spacing)
        resampled = np.empty((*(len(matrix) for matrix in weights), voxels.shape[3]), np.float32)
        for channel in range(voxels.shape[3]):
            _in_slabs(turned[..., channel], weights, least, resampled[..., channel])
        return resampled

    def classes(self, classes: np.ndarray, spacing: Sequence[float], known: np.ndarray | None = None) -> np.ndarray:
        """Resample an (x, y, z) class map to the model's grid. Each voxel takes the class that covers most of it.

        If only the voxels in `known` are, only they count, and the result has `UNKNOWN_CLASS` away from them.
        """
        if known is None:
            return self._classes(classes, spacing, 1.0)
        seen = self.image(known.view(np.uint8)[..., None], spacing)[..., 0]
        result = self._classes(classes, spacing, seen)
        # The limit is relative, so that a thin drawn slice keeps the coarse voxels that hold most of it.
        result[seen <= ndimage.maximum_filter(seen, 3) / 2] = UNKNOWN_CLASS
        return result

    def _classes(self, classes: np.ndarray, spacing: Sequence[float], seen: np.ndarray | float) -> np.ndarray:
        weights = self._weights(classes.shape, spacing)
        classes = classes.transpose(self.axes(spacing))
        result = np.zeros([len(matrix) for matrix in weights], np.uint8)
        if (source := bounding_box(classes)) is None:
            return result
        covered, best = np.zeros((2, *result.shape), np.float32)
        inside = classes[source]
        weights = [matrix[:, part] for matrix, part in zip(weights, source, strict=True)]
        for index in np.flatnonzero(np.bincount(inside.ravel("K"))[1:]) + 1:
            mask = inside == index
            box = bounding_box(mask) or ()
            target = reached(weights, box)
            fraction = apply_weights(mask[box], [m[t, b] for m, t, b in zip(weights, target, box, strict=True)])
            result[target][fraction > best[target]] = index
            best[target] = np.maximum(best[target], fraction)
            covered[target] += fraction
        result[best < seen - covered] = 0
        return result

    def _weights(self, shape: Sequence[int], spacing: Sequence[float]) -> list[np.ndarray]:
        sizes = zip(self.axes(spacing), self.shape(shape, spacing), self.thick_axes(), strict=True)
        return [axis_weights(shape[axis], size, nearest=thick) for axis, size, thick in sizes]


def slice_order(spacing: Sequence[float]) -> tuple[int, ...]:
    """The three axes with the coarsest last, if one is clearly the coarsest."""
    coarsest = int(np.argmax(spacing))
    if spacing[coarsest] < 1.5 * np.median(spacing):
        return (0, 1, 2)
    return (*(axis for axis in range(3) if axis != coarsest), coarsest)


def axis_weights(source: int, target: int, nearest: bool = False) -> np.ndarray:
    """The (target, source) matrix of linear interpolation between two samplings of one extent.

    The kernel widens when shrinking, so that noise averages out instead of aliasing.
    """
    step = source / target
    centres = (np.arange(target) + 0.5) * step
    if nearest:
        return (np.arange(source) == centres.astype(int)[:, None]).astype(np.float32)
    distance = np.abs(np.arange(source) + 0.5 - centres[:, None])
    weights = np.clip((max(step, 1) + 1) / 2 - distance, 0, 1)
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


def apply_weights(volume: np.ndarray, weights: Sequence[np.ndarray]) -> np.ndarray:
    """Multiply an (x, y, z) volume by one matrix along each axis. The result is float32."""
    along_x, along_y, along_z = weights
    slices = np.ascontiguousarray(volume.T, np.float32)
    # Most callers enlarge the slices, so it is cheapest to resample along z first, while they are still small.
    if not _is_identity(along_z):
        slices = np.tensordot(along_z, slices, axes=1)
    if not _is_identity(along_x):
        slices = slices @ along_x.T
    if not _is_identity(along_y):
        slices = along_y @ slices
    return slices.T


def _in_slabs(volume: np.ndarray, weights: Sequence[np.ndarray], least: float, out: np.ndarray) -> None:
    """Like `apply_weights`, but for a whole scan: it takes a few slices at a time, and skips the matrices' zeros."""
    along_x, along_y, along_z = (None if _is_identity(matrix) else _bands(matrix) for matrix in weights)
    planes = np.empty((volume.shape[2], *out.T.shape[1:]), np.float32) if along_z else out.T
    count = max(1, _SLAB_VOXELS // (volume.shape[0] * volume.shape[1]))
    for first in range(0, len(planes), count):
        slab = np.array(volume.T[first : first + count], np.float32, order="C")
        np.maximum(slab, least, out=slab)
        if along_y:
            slab = np.concatenate([band @ slab[:, columns] for band, columns in along_y], axis=1)
        if along_x:
            slab = np.concatenate([slab[..., columns] @ band.T for band, columns in along_x], axis=2)
        planes[first : first + count] = slab
    for index, (band, columns) in enumerate(along_z or ()):
        out.T[index * _BAND_ROWS :][: len(band)] = np.tensordot(band, planes[columns], axes=1)


def _bands(matrix: np.ndarray) -> list[tuple[np.ndarray, slice]]:
    """Split a matrix into blocks of a few rows. Each block keeps only the columns in which it has non-zero values."""
    blocks = [matrix[first : first + _BAND_ROWS] for first in range(0, len(matrix), _BAND_ROWS)]
    return [(block[:, columns], columns) for block in blocks for columns in [span(block.any(axis=0))]]


def reached(weights: Iterable[np.ndarray], box: Box) -> Box:
    """The box of target voxels that depend on a box of source voxels."""
    return tuple(span(matrix[:, part].any(axis=1)) for matrix, part in zip(weights, box, strict=True))


def _is_identity(matrix: np.ndarray) -> bool:
    return matrix.shape[0] == matrix.shape[1] and bool((matrix.diagonal() == 1).all())
