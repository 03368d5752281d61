"""Read and write 3D Slicer's `.seg.nrrd`: a NRRD file whose header names each segment, its layer and its value."""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from segtrial.data.canvas import Canvas, Piece
from segtrial.data.formats import itk
from segtrial.data.formats.itk import read
from segtrial.data.formats.volume import AGAIN, NamedSegments, Output, Signature, names_checksum
from segtrial.data.geometry import Grid, bounding_box
from segtrial.data.labels import colour
from segtrial.data.regridding import mask_onto
from segtrial.errors import FileError

__all__ = ["own_grid", "pieces", "read", "segments", "signature", "write"]

_NAMES_KEY = "segtrial_names"


class _Segment(NamedTuple):
    name: str
    layer: int
    value: int


def segments(path: Path, scan: Path | None = None) -> NamedSegments:
    found = _segments(path)
    # Each layer counts from 1 again.
    distinct = len({each.value for each in found}) == len(found)
    return NamedSegments.of(
        [(each.name, each.value if distinct else number) for number, each in enumerate(found, start=1)]
    )


def own_grid(path: Path) -> Grid:
    return itk.grids_in(itk.open_header(path), path)[0]


def pieces(path: Path, canvas: Canvas, names: Collection[str]) -> Iterator[Piece]:
    file = read(path)
    # Slicer's grid may be smaller or larger than the scan's, so only the part that is drawn on must fit.
    if (drawn := bounding_box(file.voxels.max(axis=3))) is None:
        return
    grid, note = canvas.snapped([each.cropped(drawn) for each in file.grids]), ""
    if grid is None or not canvas.trusts(file):
        whole, note = canvas.locate_mask(file)
        grid = whole.cropped(drawn)
    for each in (each for each in _segments(path) if each.name in names):
        if not 0 <= each.layer < file.voxels.shape[3]:
            raise FileError(path, f"lacks layer {each.layer}, which holds '{each.name}'. {AGAIN}")
        inside = file.voxels[drawn][..., each.layer] == each.value
        yield Piece(each.name, *mask_onto(canvas, inside, grid, path, f"'{each.name}'"), note)


def write(path: Path, output: Output) -> None:
    names = {value: " ".join(name.split()) for value, name in output.names.items()}
    voxels, layers = _in_layers(output)
    fields = {
        _NAMES_KEY: names_checksum(names.values()),
        "Segmentation_MasterRepresentation": "Binary labelmap",
        "Segmentation_ContainedRepresentationNames": "Binary labelmap|",
        "Segmentation_ReferenceImageExtentOffset": "0 0 0",
    }
    for index, (value, name) in enumerate(names.items()):
        own = {
            "ID": f"Segment_{value}",
            "Name": name,
            "LabelValue": str(value),
            "Layer": str(layers[value]),
            "Color": " ".join(f"{part:.4f}" for part in colour(index)),
            "Extent": " ".join(f"0 {size - 1}" for size in output.voxels.shape),
        }
        fields |= {f"Segment{index}_{key}": text for key, text in own.items()}
    itk.write(path, replace(output, voxels=voxels), fields)


def _in_layers(output: Output) -> tuple[np.ndarray, dict[int, int]]:
    """The file's voxels, and each value's layer. Slicer keeps a segment whole in one layer, the first that has room."""
    if not output.has_overlaps:
        return output.voxels, dict.fromkeys(output.names, 0)
    layers, places = list[np.ndarray](), {}
    for value in output.names:
        inside = output.of(value)
        places[value] = next((index for index, layer in enumerate(layers) if not layer[inside].any()), len(layers))
        if places[value] == len(layers):
            layers.append(np.zeros_like(output.voxels))
        layers[places[value]][inside] = value
    return np.stack(layers, axis=-1), places


def signature(path: Path) -> Signature | None:
    if (found := itk.signature(path)) is None:
        return None
    fields = itk.fields(itk.open_header(path))
    keys = itertools.takewhile(fields.__contains__, (f"Segment{index}_Name" for index in itertools.count()))
    # Files of version 0.2.0 have no checksum of their names.
    is_renamed = fields.get(_NAMES_KEY) not in (None, names_checksum(fields[key] for key in keys))
    return found._replace(is_intact=found.is_intact and not is_renamed)


def _segments(path: Path) -> list[_Segment]:
    fields, found = itk.fields(itk.open_header(path)), []
    for index in itertools.takewhile(lambda index: f"Segment{index}_Name" in fields, itertools.count()):
        # Before Slicer 4.11, each segment had a layer of its own.
        layer, value = fields.get(f"Segment{index}_Layer", index), fields.get(f"Segment{index}_LabelValue", 1)
        with itk.explained(path):
            found.append(_Segment(fields[f"Segment{index}_Name"].strip(), int(layer), int(value)))
    return found
