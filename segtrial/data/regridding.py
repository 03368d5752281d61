"""Bring a mask or a further channel onto a scan's grid, by where its voxels lie in the patient."""

from pathlib import Path

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage

from segtrial.data.canvas import GRID_TOLERANCE_VOXELS, Canvas
from segtrial.data.components import pieces_of
from segtrial.data.geometry import Box, Grid, bounding_box, turn
from segtrial.errors import FileError

_TIE_VOXELS = 1e-3
"""Where one grid halves the other, centres fall on borders. This keeps rounding from choosing a side for each."""
_LEAST_SHARED = 0.5
"""Of the smaller of two channels. With less, they hardly show the same thing."""


def mask_onto(
    canvas: Canvas, values: np.ndarray, grid: Grid, file: Path, what: str = "a drawing"
) -> tuple[Box, np.ndarray]:
    """A box of the scan, and its part of the (i, j, k) mask on `grid`. One that is drawn beyond the scan is refused."""
    if (drawn := bounding_box(values)) is None:
        return (slice(0, 1),) * 3, np.zeros((1, 1, 1), values.dtype)
    values, grid = values[drawn], grid.cropped(drawn)
    orientation = grid.orientation(like=canvas.grid)
    if box := canvas.grid.box_of(grid.turned(orientation), GRID_TOLERANCE_VOXELS):
        return box, turn(values, orientation)
    to_scan, shape = np.linalg.solve(canvas.grid.affine, grid.affine), np.array(canvas.grid.shape)
    places, reach = apply_affine(to_scan, np.argwhere(values)), np.abs(to_scan[:3, :3]).sum(axis=1) / 2
    if lost := np.count_nonzero((np.abs(places - (shape - 1) / 2) > shape / 2 + reach - _TIE_VOXELS).any(axis=1)):
        raise FileError(
            file,
            f"has {what} of which {lost:,} of {len(places):,} voxels lie outside {canvas.source}. Check that they "
            "belong together and that both headers are right, or give the whole scan.",
        )
    first = np.clip(np.floor(places.min(axis=0) - reach), 0, shape - 1).astype(int)
    last = np.clip(np.ceil(places.max(axis=0) + reach), 0, shape - 1).astype(int)
    box = tuple(map(slice, first.tolist(), (last + 1).tolist()))
    return box, _keeping_every_piece(values, grid, canvas.grid.cropped(box))


def nearest(values: np.ndarray, grid: Grid, target: Grid) -> np.ndarray:
    """For each voxel of `target`, the value at its centre. That is 0 outside `grid`."""
    matrix = np.linalg.solve(grid.affine, target.affine)
    matrix[:3, 3] += _TIE_VOXELS
    return ndimage.affine_transform(values, matrix, output_shape=target.shape, order=0, mode="grid-constant")


def channel_onto(canvas: Canvas, channel: np.ndarray, grid: Grid, file: Path) -> np.ndarray:
    """Interpolate finite (i, j, k) voxels to the scan's grid. Where they end, it has their lowest value."""
    covered = nearest(np.ones(channel.shape, bool), grid, canvas.grid)
    matrix = np.linalg.solve(grid.affine, canvas.grid.affine)
    if covered.sum() < _LEAST_SHARED * min(covered.size, channel.size / abs(np.linalg.det(matrix))):
        raise canvas.refusal(grid, file, "They hardly overlap. Check that they belong together, or register them.")
    # Finer voxels are averaged first, so that their noise does not alias.
    widths = np.maximum(0, np.linalg.norm(matrix[:3, :3], axis=1) - 1) / 2
    smooth = ndimage.gaussian_filter(channel, widths, output=np.float32)
    result = ndimage.affine_transform(smooth, matrix, output_shape=covered.shape, order=1, mode="nearest")
    result[~covered] = channel.min()
    return result


def _keeping_every_piece(values: np.ndarray, grid: Grid, target: Grid) -> np.ndarray:
    """Like `nearest`. A piece that lies between the target's centres gets the voxels that it lies in."""
    result, to_target = nearest(values, grid, target), np.linalg.solve(target.affine, grid.affine)
    for value in np.unique(values[values != 0]):
        pieces = pieces_of(values == value)
        missed = np.setdiff1d(np.arange(1, pieces.max() + 1), nearest(pieces, grid, target))
        places = np.rint(apply_affine(to_target, np.argwhere(np.isin(pieces, missed)))).astype(int)
        result[tuple(places.clip(0, np.subtract(target.shape, 1)).T)] = value
    return result
