"""DICOM: a series is a scan, and a SEG or an RTSTRUCT is a mask with named segments.

Listing a folder needs only pydicom. The readers and writers need SimpleITK, highdicom or Matplotlib, which are slow
to import, so each function imports its own.
"""

from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from segtrial.data.canvas import Canvas, Piece
from segtrial.data.formats.dicom_index import MASK_KINDS, files_of, summary
from segtrial.data.formats.volume import Output, Signature, Volume
from segtrial.data.geometry import Grid
from segtrial.errors import FileError

__all__ = ["files_of", "own_grid", "pieces", "read", "segments", "signature", "write"]


def read(path: Path) -> Volume:
    if is_mask(path):
        raise FileError(path, f"is a DICOM {summary(path).kind}, which is a mask. Give the series that it refers to.")
    from segtrial.data.formats import dicom_series

    return dicom_series.read(path)


def segments(path: Path) -> dict[str, int]:
    return dict(summary(path).segments) if is_mask(path) else {}


def pieces(path: Path, canvas: Canvas) -> Iterator[Piece]:
    own, series = summary(path), canvas.series
    if series and not own.refers_to(series.uid, series.frame_of_reference):
        raise FileError(path, f"refers to another series than {canvas.source}. Pair it with the one it was drawn on.")
    if own.kind == "RTSTRUCT":
        from segtrial.data.formats import dicom_rtstruct

        return dicom_rtstruct.pieces(path, canvas)
    from segtrial.data.formats import dicom_seg

    return dicom_seg.pieces(path, canvas)


def own_grid(path: Path) -> Grid | None:
    from segtrial.data.formats import dicom_seg

    return dicom_seg.own_grid(path) if summary(path).kind == "SEG" else None


def write(path: Path, output: Output) -> None:
    _writer("RTSTRUCT" if path.name.endswith(".rtstruct.dcm") else "SEG").write(path, output)


def signature(path: Path) -> Signature | None:
    try:
        kind = summary(path).kind
    except FileError:
        return None
    return _writer(kind).signature(path) if kind in MASK_KINDS else None


def _writer(kind: str) -> ModuleType:
    from segtrial.data.formats import dicom_rtstruct_writer, dicom_seg

    return dicom_seg if kind == "SEG" else dicom_rtstruct_writer


def is_mask(path: Path) -> bool:
    return path.is_file() and summary(path).kind in MASK_KINDS
