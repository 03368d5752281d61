"""DICOM: a series is a scan, and a SEG or an RTSTRUCT is a mask with named segments.

Listing a folder needs only pydicom. The readers and writers need SimpleITK or highdicom, which are slow
to import, so each function imports its own.
"""

import importlib
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from types import ModuleType

import numpy as np

from segtrial.data.canvas import Canvas, Piece
from segtrial.data.formats import could_be_dicom
from segtrial.data.formats.dicom_index import MASK_KINDS, explained, files_of, read_header, summary
from segtrial.data.formats.volume import NamedSegments, Output, Series, Signature, Volume
from segtrial.data.geometry import Grid
from segtrial.data.regridding import mask_onto
from segtrial.errors import FileError
from segtrial.text import quoted

__all__ = ["files_of", "own_grid", "pieces", "read", "segments", "signature", "write"]


def read(path: Path) -> Volume:
    if is_mask(path):
        raise FileError(path, f"is a DICOM {summary(path).kind}, which is a mask. Give the series that it refers to.")
    from segtrial.data.formats import dicom_series

    return dicom_series.read(path)


def is_tilted(path: Path) -> bool:
    from segtrial.data.formats import dicom_series

    return dicom_series.is_tilted(path)


def segments(path: Path, scan: Path | None = None) -> NamedSegments:
    if not is_mask(path):
        return NamedSegments({}, [])
    own, notes = summary(path), []
    is_series = scan is not None and (scan.is_dir() or could_be_dicom(scan))
    here = own.on_scan(summary(files_of(scan)[0]).frames_of_reference[0] if scan and is_series else "")
    if elsewhere := [each.name for each in own.segments if each not in here]:
        notes.append(f"has {quoted(elsewhere)} in another frame of reference than its scan, which was left out.")
    if lines := [each.name for each in here if not each.has_volume]:
        notes.append(f"has only points or open lines for {quoted(lines)}, which was left out.")
    if not (listed := [(each.name, each.value) for each in here if each.has_volume]):
        raise FileError(path, "has no structure with a volume on its scan. Remove it, or give the right one.")
    return NamedSegments.of(listed, notes)


def refers_to(path: Path, series: Series) -> bool:
    return summary(path).refers_to(series.uid, series.frame_of_reference)


def pieces(path: Path, canvas: Canvas, names: Collection[str]) -> Iterator[Piece]:
    """The series that a mask was drawn on need not be the scan, if they share a frame of reference."""
    own, frame = summary(path), canvas.series.frame_of_reference if canvas.series else ""
    is_other_series = canvas.series is not None and not refers_to(path, canvas.series)
    if is_other_series and (canvas.is_strict or frame not in filter(None, own.frames_of_reference)):
        raise FileError(path, f"refers to another series than {canvas.source}. Pair it with the one it was drawn on.")
    wanted = {each.number: each.name for each in own.on_scan(frame) if each.name in names}
    reader = _reader(own.kind)
    # A scan in another format cannot show that it is the mask's own series.
    may_differ = not canvas.is_strict and canvas.series is None
    if not is_other_series and not (may_differ and own.kind == "SEG" and reader.has_thicker_slices(path, canvas.grid)):
        try:
            return iter(list(reader.pieces(path, canvas, wanted)))
        except FileError:
            # Contours always lie in their series' slices, while a SEG may have voxels of its own.
            if not may_differ and (canvas.is_strict or own.kind != "SEG"):
                raise
    drawn_on = reader.drawing_canvas(path, canvas.grid, wanted)
    moved = "was drawn on another series of the same frame of reference, and was placed by its position."
    note = moved if is_other_series else canvas.resampling_note(drawn_on.grid)
    return _resampled(reader.pieces(path, drawn_on, wanted), drawn_on.grid, path, canvas, note)


def _resampled(drawn: Iterator[Piece], grid: Grid, path: Path, canvas: Canvas, note: str) -> Iterator[Piece]:
    """Put each segment together on the grid that it was drawn on, and bring it from there to the scan's."""
    by_name = defaultdict(list)
    for piece in drawn:
        by_name[piece.name].append(piece)
    for name, parts in by_name.items():
        inside = np.zeros(grid.shape, bool)
        for part in parts:
            inside[part.box] |= part.inside
        yield Piece(name, *mask_onto(canvas, inside, grid, path, f"'{name}'"), note)


def contours_extent(path: Path) -> Grid | None:
    from segtrial.data.formats import dicom_rtstruct

    return dicom_rtstruct.extent(path) if summary(path).kind == "RTSTRUCT" else None


def own_grid(path: Path) -> Grid | None:
    from segtrial.data.formats import dicom_seg

    return dicom_seg.own_grid(path) if summary(path).kind == "SEG" else None


def require_references(source: Path, series: Series) -> None:
    """Refuse a series that lacks a tag by which a SEG or an RTSTRUCT must refer to it."""
    with explained(source):
        header = read_header(series.files[0])
    tags = ("StudyInstanceUID", "FrameOfReferenceUID", "SOPClassUID", "SOPInstanceUID")
    if lacking := [tag for tag in tags if not header.get(tag)]:
        raise FileError(source, f"has no {lacking[0]}, which this format must refer to. Give another --format.")


def write(path: Path, output: Output) -> None:
    _writer("RTSTRUCT" if path.name.endswith(".rtstruct.dcm") else "SEG").write(path, output)


def signature(path: Path) -> Signature | None:
    try:
        kind = summary(path).kind
    except FileError:
        return None
    return _writer(kind).signature(path) if kind in MASK_KINDS else None


def _reader(kind: str) -> ModuleType:
    return importlib.import_module(f"segtrial.data.formats.dicom_{kind.lower()}")


def _writer(kind: str) -> ModuleType:
    from segtrial.data.formats import dicom_rtstruct_writer, dicom_seg

    return dicom_seg if kind == "SEG" else dicom_rtstruct_writer


def is_mask(path: Path) -> bool:
    return path.is_file() and summary(path).kind in MASK_KINDS
