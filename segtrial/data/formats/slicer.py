"""Read and write 3D Slicer's `.seg.nrrd`: a NRRD file whose header names each segment, its layer and its value."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from segtrial.data.canvas import Canvas, Piece
from segtrial.data.formats import itk
from segtrial.data.formats.itk import origin, read
from segtrial.data.formats.volume import AGAIN, Output
from segtrial.data.geometry import Grid, bounding_box, turn
from segtrial.data.labels import colour
from segtrial.errors import FileError

__all__ = ["origin", "own_grid", "pieces", "read", "segments", "write"]


class _Segment(NamedTuple):
    name: str
    layer: int
    value: int


def segments(path: Path) -> dict[str, int]:
    found = _segments(path)
    # Each layer counts from 1 again.
    distinct = len({each.value for each in found}) == len(found)
    return {each.name: each.value if distinct else number for number, each in enumerate(found, start=1)}


def own_grid(path: Path) -> Grid:
    return itk.grid_in(itk.open_header(path), path)


def pieces(path: Path, canvas: Canvas) -> Iterator[Piece]:
    file = read(path)
    # Slicer's grid may be smaller or larger than the scan's, so only the part that is drawn on must fit.
    if (drawn := bounding_box(file.voxels.max(axis=3))) is None:
        return
    orientation, box = canvas.place([file.grid.cropped(drawn)], path, cropped=True)
    layers = turn(file.voxels[drawn], orientation)
    for each in _segments(path):
        if not 0 <= each.layer < layers.shape[3]:
            raise FileError(path, f"lacks layer {each.layer}, which holds '{each.name}'. {AGAIN}")
        yield Piece(each.name, box, layers[..., each.layer] == each.value)


def write(path: Path, output: Output) -> None:
    fields = {
        "Segmentation_MasterRepresentation": "Binary labelmap",
        "Segmentation_ContainedRepresentationNames": "Binary labelmap|",
        "Segmentation_ReferenceImageExtentOffset": "0 0 0",
    }
    for index, (value, name) in enumerate(output.names.items()):
        own = {
            "ID": f"Segment_{value}",
            "Name": " ".join(name.split()),
            "LabelValue": str(value),
            "Layer": "0",
            "Color": " ".join(f"{part:.4f}" for part in colour(index)),
            "Extent": " ".join(f"0 {size - 1}" for size in output.voxels.shape),
        }
        fields |= {f"Segment{index}_{key}": text for key, text in own.items()}
    itk.write(path, output, fields)


def _segments(path: Path) -> list[_Segment]:
    fields, found = itk.fields(itk.open_header(path)), []
    for index in itertools.takewhile(lambda index: f"Segment{index}_Name" in fields, itertools.count()):
        # Before Slicer 4.11, each segment had a layer of its own.
        layer, value = fields.get(f"Segment{index}_Layer", index), fields.get(f"Segment{index}_LabelValue", 1)
        with itk.explained(path):
            found.append(_Segment(fields[f"Segment{index}_Name"].strip(), int(layer), int(value)))
    return found
