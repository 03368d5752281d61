"""Place masks on the grid of their scan, however they are stored."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from nibabel.affines import apply_affine

from segtrial.data.formats.volume import Series, Volume
from segtrial.data.geometry import Box, Grid, bounding_box, turn
from segtrial.errors import FileError
from segtrial.text import format_size, three_figures

GRID_TOLERANCE_VOXELS = 0.2
"""An affine rounded to 1e-4 moves the far corner of a 512x512 scan by up to 0.15 voxels."""


class Piece(NamedTuple):
    """A part of a named segment."""

    name: str
    box: Box
    inside: np.ndarray
    """Booleans of the box's shape."""
    note: str = ""
    """How it was placed, if it was not drawn on the scan's own grid."""


@dataclass(frozen=True)
class Canvas:
    """The grid of a scan, with all that is needed to place a mask on it."""

    source: Path
    grid: Grid
    """In RAS order."""
    other_grids: tuple[Grid, ...] = ()
    """Where other programs take the same voxels to lie. A mask drawn in one of them has such a grid."""
    series: Series | None = None
    orientation: np.ndarray = field(default_factory=lambda: np.array([[0, 1], [1, 1], [2, 1]]))
    """What turns the axes of the scan's file to RAS order."""
    is_placeholder: bool = False
    """See `Volume.is_placeholder`."""
    is_strict: bool = False
    """A mask must have this very grid, since one that has another may be another patient's."""

    @property
    def slice_axis(self) -> int:
        """The axis that is last in the scan's file."""
        return int(self.orientation[2, 0])

    def fit(self, grids: Sequence[Grid]) -> tuple[np.ndarray, Box] | None:
        """The orientation that aligns a file's voxels with this grid, and the box that they then fill, if there is one.

        `grids` are the readings of the file's header, the best first.
        """
        found = []
        for ours, theirs in itertools.product((self.grid, *self.other_grids), grids):
            orientation = theirs.orientation(like=ours)
            turned = theirs.turned(orientation)
            if box := ours.box_of(turned, GRID_TOLERANCE_VOXELS):
                if turned.shape == ours.shape:
                    return orientation, box
                found.append((orientation, box))
        return found[0] if found else None

    def snapped(self, grids: Sequence[Grid]) -> Grid | None:
        """If a file's voxels are some of this grid's, exactly where they lie."""
        return self.grid.cropped(found[1]).turned_back(found[0]) if (found := self.fit(grids)) else None

    def is_grid_of(self, file: Volume) -> bool:
        return math.prod(file.grid.shape) == math.prod(self.grid.shape) and self.fit(file.grids) is not None

    def trusts(self, file: Volume) -> bool:
        """Whether a file's header may place it in a part of this grid. A placeholder can fit there by chance."""
        return self.is_placeholder or not file.is_placeholder

    def locate_mask(self, file: Volume) -> tuple[Grid, str]:
        """Where a mask's voxels lie, and what to tell the user if that is not simply on this grid."""
        if grid := self.snapped(file.grids):
            is_part = math.prod(grid.shape) < math.prod(self.grid.shape)
            if not is_part:
                return grid, ""
            if self.trusts(file):
                return grid, "covers only a part of its scan. The rest was taken as background."
        if self.is_strict:
            raise self.refusal(file.grid, file.source, "Save it on the scan's own grid.")
        if sorted(file.grid.shape) == sorted(self.grid.shape) and not self._is_in_stored_order(file):
            raise self.refusal(
                file.grid,
                file.source,
                "With the same number of voxels, either header may be wrong. If the voxels belong together as they "
                "are stored, copy the right header to the other file. If both headers are right, resample the mask.",
            )
        return self.locate(file)

    def locate(self, file: Volume) -> tuple[Grid, str]:
        """The same for a mask or a channel that is not on this grid. One whose header is in doubt is refused."""
        if self._is_in_stored_order(file):
            note = "has a header that states no real position. It has its scan's size, and was read on that grid."
            return self.grid.turned_back(self.orientation), f"{note} Check that it is not mirrored."
        is_same_size = sorted(file.grid.shape) == sorted(self.grid.shape)
        lost_place = is_same_size and (self.is_placeholder or self._differs_by_lost_origin(file.grid))
        if lost_place or (file.is_placeholder and not self._spans(file.grid)):
            remedy = "One of the headers states no real position. Give both the geometry that they were made with."
            raise self.refusal(file.grid, file.source, remedy)
        frames = {series.frame_of_reference for series in (self.series, file.series) if series} - {""}
        if len(frames) > 1:
            raise self.refusal(file.grid, file.source, "Their frames of reference differ. Register them first.")
        return file.grid, self.resampling_note(file.grid)

    def resampling_note(self, grid: Grid) -> str:
        sizes = [format_size(map(three_figures, each.spacing)) for each in (grid.turned(grid.orientation()), self.grid)]
        return f"has another grid than its scan, and was resampled by its position, from {sizes[0]} to {sizes[1]} mm."

    def refusal(self, grid: Grid, file: Path, remedy: str) -> FileError:
        turned = grid.turned(grid.orientation(like=self.grid))
        return FileError(
            file,
            f"is on a different grid from {self.source}: {format_size(turned.shape)} voxels "
            f"against {format_size(self.grid.shape)}, "
            f"with corners up to {self.grid.offset(turned)[0]:.3g} mm apart. {remedy}",
        )

    def _is_in_stored_order(self, file: Volume) -> bool:
        return file.is_placeholder and file.grid.shape == self.grid.turned_back(self.orientation).shape

    def _differs_by_lost_origin(self, grid: Grid) -> bool:
        ours = self.grid.turned_back(self.orientation)
        has_same_voxels = np.allclose(ours.spacing, grid.spacing, rtol=1e-3)
        return has_same_voxels and bool(ours.affine[:3, 3].any()) != bool(grid.affine[:3, 3].any())

    def _spans(self, grid: Grid) -> bool:
        """Whether another grid covers the same space, to within a voxel."""
        offset_mm = self.grid.offset(grid.turned(grid.orientation(like=self.grid)))[0]
        return offset_mm < max(*grid.spacing, *self.grid.spacing)

    def slices_at(self, axis: int, place: float, file: Path, name: str) -> list[int]:
        """The grid's slices that show what was drawn at this place along an axis, in voxels.

        That is one slice, unless the series has gaps or uneven spacing.
        """
        indices = scanned = np.arange(self.grid.shape[axis])
        if self.series and axis == self.slice_axis:
            scanned = apply_affine(np.linalg.inv(self.grid.affine), self.series.positions)[:, axis]
        own = np.abs(scanned - place).argmin()
        if abs(scanned[own] - place) > GRID_TOLERANCE_VOXELS:
            raise FileError(
                file,
                f"has '{name}', which is drawn on a slice that {self.source} lacks. Give the whole series that it was "
                "drawn on, or leave it out with `segments`.",
            )
        return np.flatnonzero(np.abs(indices[:, None] - scanned).argmin(axis=1) == own).tolist()

    def plane_pieces(self, name: str, inside: np.ndarray, affine: np.ndarray, file: Path) -> Iterator[Piece]:
        """Place one slice of a segment. `affine` leads from its two indices to RAS; its third column is not used."""
        plane = Grid((*inside.shape, 1), affine)
        axis = int(plane.orientation(like=self.grid)[2, 0])
        step, place = self.grid.affine[:3, axis], np.linalg.solve(self.grid.affine, affine[:, 3])[axis]
        indices, drawn = self.slices_at(axis, place, file, name), bounding_box(inside[..., None])
        if drawn is None:
            return
        for index in indices:
            moved = affine.copy()
            moved[:3, 2], moved[:3, 3] = step, affine[:3, 3] + (index - place) * step
            if not (found := self.fit([own := Grid(plane.shape, moved).cropped(drawn)])):
                raise self.refusal(own, file, "Save it on the scan's own grid.")
            yield Piece(name, found[1], turn(inside[..., None][drawn], found[0]))
