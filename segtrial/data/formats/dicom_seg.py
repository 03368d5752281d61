"""Read and write DICOM SEG, with highdicom."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import highdicom
import numpy as np
import pydicom

from segtrial.data.canvas import Canvas, Piece
from segtrial.data.formats.dicom_index import VALUE_NOTE, explained, read_header, segment_names
from segtrial.data.formats.dicom_series import plane_affine
from segtrial.data.formats.nifti import grid_of
from segtrial.data.formats.volume import (
    LPS,
    Output,
    Series,
    Signature,
    checked_shape,
    names_checksum,
    signature_in,
    signed,
)
from segtrial.data.geometry import Grid
from segtrial.data.labels import colour
from segtrial.errors import FileError

_MAX_BITS = 2**35
"""A SEG has a frame for each segment on each slice, so it may hold many more pixels than its scan."""
_MAY_BE_EMPTY = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex"),
    *("AccessionNumber", "StudyID", "StudyDate", "StudyTime"),
)
_TISSUE = highdicom.sr.CodedConcept("85756007", "SCT", "Tissue")
_ARTIFICIAL_INTELLIGENCE = highdicom.sr.CodedConcept("123110", "DCM", "Artificial Intelligence")


def pieces(path: Path, canvas: Canvas) -> Iterator[Piece]:
    with explained(path):
        seg = _open(path)
        names, least = segment_names(seg), max(1, int(seg.get("MaximumFractionalValue") or 1) / 2)
        for number, frame in enumerate(seg.PerFrameFunctionalGroupsSequence, start=1):
            pixels = seg.get_stored_frame(number).T
            if not pixels.any():
                continue
            affine = plane_affine(
                _group(seg, frame, "PlaneOrientationSequence").ImageOrientationPatient,
                _group(seg, frame, "PixelMeasuresSequence").PixelSpacing,
                _group(seg, frame, "PlanePositionSequence").ImagePositionPatient,
            )
            if seg.SegmentationType == "LABELMAP":
                drawn = {value: pixels == value for value in np.unique(pixels).tolist() if value}
            else:
                drawn = {_group(seg, frame, "SegmentIdentificationSequence").ReferencedSegmentNumber: pixels >= least}
            for segment, inside in drawn.items():
                yield from canvas.plane_pieces(names[segment], inside, affine, path)


def own_grid(path: Path) -> Grid | None:
    with explained(path):
        if (geometry := _open(path).get_volume_geometry()) is None:
            return None
        return Grid(checked_shape(geometry.spatial_shape, path)[:3], LPS @ geometry.affine)


def write(path: Path, output: Output) -> None:
    """Write a SEG that refers to the scan's slices and has their patient and study, as DICOM demands."""
    assert output.series is not None
    series, grid = output.series, grid_of(output.header, output.voxels.shape, path)[0]
    numbers = np.zeros(output.voxels.shape, np.uint8)
    for number, value in enumerate(output.names, start=1):
        numbers[output.voxels == value] = number
    with explained(series.files[0]), warnings.catch_warnings(action="ignore"):
        sources = _sources(series)
        seg = highdicom.seg.Segmentation(
            sources,
            numbers.T[_slices_of(sources, grid)],
            "BINARY",
            [_description(number, *named, output.edited) for number, named in enumerate(output.names.items(), start=1)],
            series_instance_uid=highdicom.UID(),
            series_number=1000,
            sop_instance_uid=highdicom.UID(),
            instance_number=1,
            manufacturer="segtrial",
            manufacturer_model_name="segtrial",
            software_versions="segtrial",
            device_serial_number="none",
            series_description="segtrial prediction, for research only",
            specific_character_set="ISO_IR 192",
        )
    seg.ImageComments = signed(np.frombuffer(seg.PixelData, np.uint8), output.origin, output.edited)
    seg.ContentDescription = _names_note(seg)
    seg.save_as(path)


def signature(path: Path) -> Signature | None:
    try:
        with explained(path):
            seg = pydicom.dcmread(path)
            found = signature_in(str(seg.get("ImageComments")), np.frombuffer(seg.PixelData, np.uint8))
            # Files of version 0.2.0 have no checksum of their names.
            if found and seg.get("ContentDescription") not in (None, "", _names_note(seg)):
                return found._replace(is_intact=False)
            return found
    except FileError:
        return None


def _names_note(seg: pydicom.Dataset) -> str:
    return f"Checksum of the names: {names_checksum(each.SegmentLabel.strip() for each in seg.SegmentSequence)}"


def _open(path: Path) -> highdicom.seg.Segmentation:
    header = read_header(path)
    checked_shape((header.Columns, header.Rows), path)
    if header.Columns * header.Rows * int(header.NumberOfFrames) * header.BitsAllocated > _MAX_BITS:
        raise FileError(path, f"claims more pixels than the limit of {_MAX_BITS // 2**33} GB. Export fewer segments.")
    return highdicom.seg.segread(path)


def _group(image: pydicom.Dataset, frame: pydicom.Dataset, name: str) -> Any:
    """A frame's own values, or those that all frames share."""
    return (frame.get(name) or image.SharedFunctionalGroupsSequence[0].get(name))[0]


def _sources(series: Series) -> list[pydicom.Dataset]:
    sources = [read_header(file) for file in series.files]
    for source in sources:
        # Anonymisers remove tags that DICOM only allows to be empty.
        for tag in _MAY_BE_EMPTY:
            source.setdefault(tag, "")
    return sources


def _slices_of(sources: list[pydicom.Dataset], grid: Grid) -> np.ndarray:
    """For each of the series' slices, the nearest slice of the grid."""
    frames = sources[0].get("PerFrameFunctionalGroupsSequence")
    planes = [_group(sources[0], frame, "PlanePositionSequence") for frame in frames] if frames else sources
    points = np.array([[*plane.ImagePositionPatient, 1] for plane in planes], float)
    return np.rint(np.linalg.solve(grid.affine, LPS @ points.T)[2]).astype(int)


def _description(number: int, value: int, name: str, edited: bool) -> highdicom.seg.SegmentDescription:
    description = highdicom.seg.SegmentDescription(
        number,
        # DICOM allows 64 characters here, and takes a backslash for the start of another value.
        " ".join(name.replace("\\", "/").split())[:64],
        _TISSUE,
        _TISSUE,
        "SEMIAUTOMATIC" if edited else "AUTOMATIC",
        highdicom.AlgorithmIdentificationSequence("segtrial", _ARTIFICIAL_INTELLIGENCE, "1"),
        display_color=highdicom.color.CIELabColor.from_rgb(*(round(255 * part) for part in colour(number - 1))),
    )
    description.SegmentDescription = f"{VALUE_NOTE}{value}"
    return description
