"""Fill the contours of a DICOM RTSTRUCT. A voxel is inside if its centre lies within a contour or on it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import matplotlib.path
import numpy as np
from nibabel.affines import apply_affine

from segtrial.data.canvas import Canvas, Piece
from segtrial.data.formats.dicom_index import explained, read_header, segment_names
from segtrial.data.formats.volume import LPS
from segtrial.errors import FileError

_ON_THE_LINE_VOXELS = 0.02


def pieces(path: Path, canvas: Canvas) -> Iterator[Piece]:
    with explained(path):
        header, to_voxels = read_header(path), np.linalg.solve(canvas.grid.affine, LPS)
        names = segment_names(header)
        for structure in header.ROIContourSequence:
            name, planes = names[int(structure.ReferencedROINumber)], defaultdict(list)
            for contour in structure.get("ContourSequence", []):
                # Points and open lines enclose nothing.
                if not contour.ContourGeometricType.startswith("CLOSED") or len(contour.ContourData) < 9:
                    continue
                points = apply_affine(to_voxels, np.array(contour.ContourData, float).reshape(-1, 3))
                if not (flat := np.ptp(points, axis=0) <= 0.5).any():
                    raise FileError(
                        path, f"has contours that cut through the slices of {canvas.source}. Give its own series."
                    )
                axis = canvas.slice_axis if flat[canvas.slice_axis] else int(flat.argmax())
                for index in canvas.slices_at(axis, points[:, axis].mean(), path):
                    planes[axis, index].append(np.delete(points, axis, axis=1))
            for (axis, index), outlines in planes.items():
                box = tuple(slice(index, index + 1) if each == axis else slice(None) for each in range(3))
                yield Piece(name, box, np.expand_dims(_filled(outlines, np.delete(canvas.grid.shape, axis)), axis))


def _filled(outlines: Sequence[np.ndarray], shape: np.ndarray) -> np.ndarray:
    """A plane with the (points, 2) outlines filled. An outline within another is a hole."""
    plane = np.zeros(shape, bool)
    distinct = {outline.round(3).tobytes(): outline for outline in outlines}
    for outline in sorted(distinct.values(), key=lambda outline: -np.ptp(outline, axis=0).prod()):
        first = np.clip(np.floor(outline.min(axis=0)), 0, shape).astype(int)
        last = np.clip(np.ceil(outline.max(axis=0)) + 1, 0, shape).astype(int)
        part = plane[first[0] : last[0], first[1] : last[1]]
        centres = np.indices(part.shape).reshape(2, -1).T + first
        polygon = matplotlib.path.Path(np.vstack([outline, outline[:1]]), closed=True)
        # Which sign widens the outline depends on the direction in which it was drawn.
        one, other = (
            polygon.contains_points(centres, radius=sign * _ON_THE_LINE_VOXELS).reshape(part.shape) for sign in (1, -1)
        )
        if part[one | other].all():
            part[one & other] = False
        else:
            part[one | other] = True
    return plane
