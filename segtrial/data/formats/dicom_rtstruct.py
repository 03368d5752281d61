"""Read the contours of a DICOM RTSTRUCT."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import pydicom
from nibabel.affines import apply_affine, from_matvec

from segtrial.data.canvas import Canvas, Piece
from segtrial.data.formats.dicom_index import explained, is_closed, read_header
from segtrial.data.formats.outlines import filled
from segtrial.data.formats.volume import LPS, Series, checked_shape
from segtrial.data.geometry import Grid, body_scale, bounding_box
from segtrial.errors import FileError

_PARALLEL = 2e-3
_THICKEST_SLICE_MM = 10.0


def pieces(path: Path, canvas: Canvas, wanted: Mapping[int, str]) -> Iterator[Piece]:
    """`wanted` are the structures' names by their numbers."""
    with explained(path):
        planes, exclusive, to_voxels = defaultdict(list), set(), np.linalg.inv(canvas.grid.affine)
        for number, is_exclusive, outline in _outlines(path):
            if number not in wanted:
                continue
            points = apply_affine(to_voxels, outline)
            if not (flat := np.ptp(points, axis=0) <= 0.5).any():
                raise FileError(
                    path,
                    f"has '{wanted[number]}', whose contours cut through the slices of {canvas.source}. Give its own "
                    "series, or leave it out with `segments`.",
                )
            axis = canvas.slice_axis if flat[canvas.slice_axis] else int(flat.argmax())
            for index in canvas.slices_at(axis, points[:, axis].mean(), path, wanted[number]):
                planes[number, axis, index].append(np.delete(points, axis, axis=1))
            exclusive |= {number} if is_exclusive else set()
        for (number, axis, index), outlines in planes.items():
            plane = np.expand_dims(filled(outlines, np.delete(canvas.grid.shape, axis), number in exclusive), axis)
            if drawn := bounding_box(plane):
                box = tuple(slice(index, index + 1) if each == axis else drawn[each] for each in range(3))
                yield Piece(wanted[number], box, plane[drawn].copy())


def drawing_canvas(path: Path, like: Grid, wanted: Mapping[int, str]) -> Canvas:
    """A grid that holds these structures, with the planes in which they were drawn.

    Where it can, it has the pixels of the scan's grid `like`, so that they need no resampling.
    """
    with explained(path):
        found = list(_outlines(path))
        if not (own := [outline for number, _, outline in found if number in wanted]):
            return Canvas(path, like)
        largest = max(own, key=lambda outline: np.ptp(outline, axis=0).sum())
        *in_plane, normal = np.linalg.svd(largest - largest.mean(axis=0), full_matrices=False)[2]
        axes = like.affine[:3, :3].T
        steps = [axis for axis in axes if abs(axis @ normal) < _PARALLEL * np.linalg.norm(axis)]
        if len(steps) != 2:
            steps = [axis * min(like.spacing) / 2 for axis in in_plane]
        normal = np.cross(*steps) / np.linalg.norm(np.cross(*steps))
        # Other structures show the slices' distance better than a small one does.
        near = min(like.spacing) / 5
        drawn = [outline.mean(axis=0) @ normal for *_, outline in found if np.ptp(outline @ normal) < near]
        thickest = _THICKEST_SLICE_MM * body_scale(like.spacing)
        heights, distance = _slice_heights(np.sort(drawn), near, thickest, np.abs(axes @ normal).max())
        origin = like.affine[:3, 3] + normal * ((largest.mean(axis=0) - like.affine[:3, 3]) @ normal)
        affine = from_matvec(np.column_stack([*steps, normal * distance]), origin)
        places = np.rint(apply_affine(np.linalg.inv(affine), np.concatenate(own))).astype(int)
    grid = Grid((1, 1, 1), affine).cropped(
        tuple(map(slice, places.min(axis=0).tolist(), (places.max(axis=0) + 1).tolist()))
    )
    checked_shape(grid.shape, path)
    return Canvas(path, grid, series=Series("", "", (), (), np.outer(heights, normal)))


def _slice_heights(drawn: np.ndarray, near: float, thickest: float, assumed: float) -> tuple[np.ndarray, float]:
    """Where the slices of the contours' series lay, and their least distance, from the contours' sorted heights in mm.

    Two contours were in neighbouring slices if their distance is the least, or repeats next to them. Other gaps
    had empty slices. The distance is the `assumed` one if no contours are close enough to show it.
    """
    drawn = drawn[np.diff(drawn, prepend=-np.inf) > near]
    gaps = np.diff(drawn)
    is_least = gaps < gaps.min(initial=np.inf) + near
    repeats = np.abs(np.diff(gaps, prepend=np.inf, append=np.inf)) < near
    is_step = (is_least | repeats[:-1] | repeats[1:]) & (gaps < thickest + near)
    distance = gaps[is_least].mean() if is_step.any() else assumed
    empty = [
        np.linspace(start, start + gap, round(gap / distance) + 1)[1:-1]
        for start, gap in zip(drawn[:-1][~is_step], gaps[~is_step], strict=True)
    ]
    return np.concatenate([drawn, *empty]), distance


def extent(path: Path) -> Grid | None:
    """A grid whose corners are those of a box round all contours."""
    with explained(path):
        if not (outlines := [outline for *_, outline in _outlines(path)]):
            return None
    points = np.concatenate(outlines)
    return Grid((2, 2, 2), from_matvec(np.diag(np.ptp(points, axis=0)), points.min(axis=0)))


def numbers_of(contour: pydicom.Dataset) -> np.ndarray:
    """A contour's coordinates. With explicit types, more than 64 kB of them are stored as bytes of unknown type."""
    stored = contour.get("ContourData") or ()
    return np.array(stored.strip(b"\0 ").split(b"\\") if isinstance(stored, bytes) else stored, float)


def _outlines(path: Path) -> Iterator[tuple[int, bool, np.ndarray]]:
    """For each closed contour: its structure's number, whether it combines by exclusive or, and its RAS points."""
    for structure in read_header(path).get("ROIContourSequence", []):
        for contour in filter(is_closed, structure.get("ContourSequence", [])):
            if len(points := numbers_of(contour).reshape(-1, 3)) >= 3:
                is_exclusive = contour.ContourGeometricType == "CLOSEDPLANAR_XOR"
                yield int(structure.ReferencedROINumber), is_exclusive, points @ LPS[:3, :3]
