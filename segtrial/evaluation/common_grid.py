"""The grid on which a predicted mask is compared with its reference."""

import functools
import math

from segtrial.data.canvas import Canvas
from segtrial.data.cases import Case
from segtrial.data.formats import DICOM, format_of, read_volume, segments_module
from segtrial.data.geometry import Grid
from segtrial.data.scans import canvas_of
from segtrial.errors import FileError


def canvas_for(mask: Case, reference: Case) -> Canvas:
    """The reference's own grid, unless that is only a part of the prediction's, or says nothing of its place."""
    cases = (reference, mask)
    (theirs, is_blank), (ours, _) = map(_own_canvas, cases)
    # A mask with nothing in it needs no place, and often has none.
    canvases = [ours] if ours and is_blank else [canvas for canvas in (theirs, ours) if canvas]
    if not canvases and reference.images:
        return canvas_of(read_volume(reference.images[0]))
    if not canvases:
        raise FileError(
            str(reference.label),
            "has no grid, and nor has its prediction. Give the data folder with the series as the references.",
        )
    if mask.segments is not None and reference.segments is not None:
        # A file of named segments may be cropped to them, and each may reach beyond the other.
        grid = canvases[0].grid
        for other in (*(canvas.grid for canvas in canvases), *filter(None, map(_contours_extent, cases))):
            grid = grid.around(other)
        return Canvas(canvases[0].source, grid)
    first, last = canvases[0], canvases[-1]
    is_crop = math.prod(first.grid.shape) < math.prod(last.grid.shape) and (
        last.fit([first.grid]) or reference.segments is not None
    )
    is_same_size = sorted(first.grid.shape) == sorted(last.grid.shape)
    return last if is_crop or (is_same_size and first.is_placeholder and not last.is_placeholder) else first


def _own_canvas(case: Case) -> tuple[Canvas | None, bool]:
    """The grid of a mask's file, and whether that is known to hold nothing."""
    assert case.label is not None
    if not case.segments or case.segments[0].whole_file:
        file = read_volume(case.segments[0].file if case.segments else case.label)
        return canvas_of(file), not case.segments and not file.voxels.any()
    paths = dict.fromkeys(each.file for each in case.segments)
    if not (grids := [grid for path in paths if (grid := segments_module(path).own_grid(path))]):
        return None, False
    grid = functools.reduce(Grid.around, grids)
    return Canvas(case.label, grid.turned(grid.orientation())), False


def _contours_extent(case: Case) -> Grid | None:
    is_dicom = case.label and case.segments and not case.segments[0].whole_file and format_of(case.label) is DICOM
    return DICOM.module.contours_extent(case.label) if is_dicom else None
