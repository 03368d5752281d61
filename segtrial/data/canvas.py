"""Place masks on the grid of their scan, however they are stored."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from nibabel.affines import apply_affine

from segtrial.data.formats.volume import Series
from segtrial.data.geometry import Box, Grid, bounding_box, turn
from segtrial.errors import FileError
from segtrial.text import format_size

GRID_TOLERANCE_VOXELS = 0.2
"""An affine rounded to 1e-4 moves the far corner of a 512x512 scan by up to 0.15 voxels."""


class Piece(NamedTuple):
    """A part of a named segment."""

    name: str
    box: Box
    inside: np.ndarray
    """Booleans of the box's shape."""


@dataclass(frozen=True)
class Canvas:
    """The grid of a scan, with all that is needed to place a mask on it."""

    source: Path
    grid: Grid
    """In RAS order."""
    other_grids: tuple[Grid, ...] = ()
    """Where other programs take the same voxels to lie. A mask drawn in one of them has such a grid."""
    series: Series | None = None
    slice_axis: int = 2
    """The axis that is last in the scan's file."""

    def place(self, grids: Sequence[Grid], file: Path, cropped: bool = False) -> tuple[np.ndarray, Box]:
        """The orientation that aligns a file's voxels with this grid, and the box that they then fill.

        `grids` are the readings of the file's header, the best first. With `cropped`, it may cover only a part.
        """
        found = []
        for ours, theirs in itertools.product((self.grid, *self.other_grids), grids):
            orientation = theirs.orientation(like=ours)
            turned = theirs.turned(orientation)
            if box := ours.box_of(turned, GRID_TOLERANCE_VOXELS):
                if turned.shape == ours.shape:
                    return orientation, box
                found.append((orientation, box))
        if found and cropped:
            return found[0]
        turned = grids[0].turned(grids[0].orientation(like=self.grid))
        raise FileError(
            file,
            f"is on a different grid from {self.source}: {format_size(turned.shape)} voxels "
            f"against {format_size(self.grid.shape)}, "
            f"with corners up to {self.grid.offset(turned)[0]:.3g} mm apart. Resample it to that grid, or copy that "
            "file's header if only the header is wrong.",
        )

    def slices_at(self, axis: int, place: float, file: Path) -> list[int]:
        """The grid's slices that show what was drawn at this place along an axis, in voxels.

        That is one slice, unless the series has gaps or uneven spacing.
        """
        indices = scanned = np.arange(self.grid.shape[axis])
        if self.series and axis == self.slice_axis:
            scanned = apply_affine(np.linalg.inv(self.grid.affine), self.series.positions)[:, axis]
        own = np.abs(scanned - place).argmin()
        if abs(scanned[own] - place) > GRID_TOLERANCE_VOXELS:
            raise FileError(
                file, f"is drawn on a slice that {self.source} lacks. Give the whole series that it was drawn on."
            )
        return np.flatnonzero(np.abs(indices[:, None] - scanned).argmin(axis=1) == own).tolist()

    def plane_pieces(self, name: str, inside: np.ndarray, affine: np.ndarray, file: Path) -> Iterator[Piece]:
        """Place one slice of a segment. `affine` leads from its two indices to RAS; its third column is not used."""
        plane = Grid((*inside.shape, 1), affine)
        axis = int(plane.orientation(like=self.grid)[2, 0])
        step, place = self.grid.affine[:3, axis], np.linalg.solve(self.grid.affine, affine[:, 3])[axis]
        indices, drawn = self.slices_at(axis, place, file), bounding_box(inside[..., None])
        if drawn is None:
            return
        for index in indices:
            moved = affine.copy()
            moved[:3, 2], moved[:3, 3] = step, affine[:3, 3] + (index - place) * step
            orientation, box = self.place([Grid(plane.shape, moved).cropped(drawn)], file, cropped=True)
            yield Piece(name, box, turn(inside[..., None][drawn], orientation))
