"""Read and write DICOM SEG, with highdicom."""

import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path

import highdicom
import numpy as np
import pydicom

from segtrial.data.canvas import Canvas, Piece
from segtrial.data.formats import dicom_output as common
from segtrial.data.formats.dicom_frames import frame_group, frame_of
from segtrial.data.formats.dicom_index import VALUE_NOTE, explained, read_header
from segtrial.data.formats.dicom_series import plane_affine
from segtrial.data.formats.volume import (
    LPS,
    Output,
    Signature,
    checked_shape,
    dicom_text,
    names_checksum,
    signature_in,
    signed,
)
from segtrial.data.geometry import Grid
from segtrial.errors import FileError

_MAX_BITS = 2**35
"""A SEG has a frame for each segment on each slice, so it may hold many more pixels than its scan."""
_SEVERAL_SLICES = 1.5
_OF_ENHANCED_IMAGES = (
    *("NumberOfFrames", "SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"),
    *("DimensionOrganizationSequence", "DimensionIndexSequence", "SpacingBetweenSlices"),
)
_TISSUE = highdicom.sr.CodedConcept("85756007", "SCT", "Tissue")
_ANATOMY = highdicom.sr.CodedConcept("123037004", "SCT", "Anatomical Structure")


def pieces(path: Path, canvas: Canvas, wanted: Mapping[int, str]) -> Iterator[Piece]:
    """`wanted` are the segments' names by their numbers."""
    with explained(path):
        seg = _open(path)
        least = max(1, int(seg.get("MaximumFractionalValue") or 1) / 2)
        for number, frame in enumerate(seg.PerFrameFunctionalGroupsSequence, start=1):
            pixels = seg.get_stored_frame(number).T
            if not pixels.any():
                continue
            place = frame_of(path, seg, number)
            affine = plane_affine(place.directions, place.spacing, place.position)
            if seg.SegmentationType == "LABELMAP":
                drawn = {value: pixels == value for value in np.unique(pixels).tolist() if value in wanted}
            else:
                drawn = {
                    frame_group(seg, frame, "SegmentIdentificationSequence").ReferencedSegmentNumber: pixels >= least
                }
            for segment in sorted(drawn.keys() & wanted.keys()):
                yield from canvas.plane_pieces(wanted[segment], drawn[segment], affine, path)


def own_grid(path: Path) -> Grid | None:
    with explained(path):
        if (geometry := _open(path).get_volume_geometry()) is None:
            return None
        return Grid(checked_shape(geometry.spatial_shape, path)[:3], LPS @ geometry.affine)


def drawing_canvas(path: Path, like: Grid, wanted: Mapping[int, str]) -> Canvas:
    if (grid := own_grid(path)) is None:
        raise FileError(path, "has slices that are not evenly spaced. Pair it with the series that it was drawn on.")
    return Canvas(path, grid)


def has_thicker_slices(path: Path, scan: Grid) -> bool:
    """Whether each of its slices covers several of the scan's, by the thickness that it states."""
    with explained(path):
        frame = frame_of(path, read_header(path), 1)
        normal = plane_affine(frame.directions, frame.spacing, frame.position)[:3, 2]
    if frame.thickness < _SEVERAL_SLICES * np.abs(normal @ scan.affine[:3, :3]).max():
        return False
    # Thick slices may also overlap, and then lie as close as the scan's.
    return (grid := own_grid(path)) is not None and grid.spacing[0] > frame.thickness / _SEVERAL_SLICES


def write(path: Path, output: Output) -> None:
    """Write a SEG that refers to the scan's slices and has their patient and study, as DICOM demands."""
    assert output.series is not None
    with explained(output.series.files[0]), warnings.catch_warnings(action="ignore"):
        slices = common.source_slices(output)
        sources = [_as_classic_slice(each, slices[0], output) for each in slices]
        seg = highdicom.seg.Segmentation(
            sources,
            _pixels(output, [each.plane for each in slices]),
            "BINARY",
            [_description(output, *each) for each in enumerate(output.names, start=1)],
            series_instance_uid=highdicom.UID(),
            series_number=1000,
            sop_instance_uid=highdicom.UID(),
            instance_number=1,
            manufacturer="segtrial",
            manufacturer_model_name="segtrial",
            software_versions=common.version(),
            device_serial_number="none",
            series_description=common.DESCRIPTION,
            specific_character_set="ISO_IR 192",
        )
    _refer_to(seg, dict(zip((each.SOPInstanceUID for each in sources), slices, strict=True)))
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


def _as_classic_slice(source: common.SourceSlice, first: common.SourceSlice, output: Output) -> pydicom.Dataset:
    """A stand-in for a slice of the scan. highdicom takes only slices whose tags agree to the last digit."""
    image, affine = pydicom.Dataset(), common.lps_affine(output)
    image.update({each.tag: each for each in first.image if each.keyword not in _OF_ENHANCED_IMAGES})
    sizes = np.linalg.norm(affine[:3, :2], axis=0)
    directions = (affine[:3, :2] / sizes).T
    own = {
        "SOPClassUID": pydicom.uid.CTImageStorage,
        "SOPInstanceUID": highdicom.UID(),
        "ImageOrientationPatient": [round(each, 8) for each in directions.ravel().tolist()],
        "PixelSpacing": [round(each, 8) for each in sizes[::-1].tolist()],
        "ImagePositionPatient": [round(each, 6) for each in source.position.tolist()],
        "SliceThickness": round(abs(float(np.cross(*directions) @ affine[:3, 2])), 6),
    }
    for tag, value in own.items():
        # The elements are shared with the other stand-ins, so they are replaced and not changed.
        image.pop(tag, None)
        setattr(image, tag, value)
    return image


def _refer_to(seg: pydicom.Dataset, slices: Mapping[str, common.SourceSlice]) -> None:
    """Replace the references to the stand-ins, which have these UIDs, with references to the real images."""
    derived = [
        each for frame in seg.PerFrameFunctionalGroupsSequence for each in frame.get("DerivationImageSequence", ())
    ]
    # The segments on one slice share their item.
    for item in {id(item): item for each in derived for item in each.get("SourceImageSequence", ())}.values():
        item.update(common.reference(slices[item.ReferencedSOPInstanceUID]))
    images = {each.image.SOPInstanceUID: each._replace(frame=None) for each in slices.values()}
    seg.SourceImageSequence = list(map(common.reference, images.values()))
    seg.ReferencedSeriesSequence[0].ReferencedInstanceSequence = list(map(common.reference, images.values()))


def _names_note(seg: pydicom.Dataset) -> str:
    return f"Checksum of the names: {names_checksum(each.SegmentLabel.strip() for each in seg.SegmentSequence)}"


def _open(path: Path) -> highdicom.seg.Segmentation:
    header = read_header(path)
    checked_shape((header.Columns, header.Rows), path)
    if header.Columns * header.Rows * int(header.NumberOfFrames) * header.BitsAllocated > _MAX_BITS:
        raise FileError(path, f"claims more pixels than the limit of {_MAX_BITS // 2**33} GB. Export fewer segments.")
    return highdicom.seg.segread(path)


def _pixels(output: Output, indices: list[int]) -> np.ndarray:
    """(slices, rows, columns) segment numbers or, if segments overlap, (slices, rows, columns, segments) flags."""
    if output.has_overlaps:
        return np.stack([output.of(value).T[indices] for value in output.names], axis=-1).view(np.uint8)
    numbers = np.zeros(output.voxels.shape, np.uint8)
    for number, value in enumerate(output.names, start=1):
        numbers[output.voxels == value] = number
    return numbers.T[indices]


def _description(output: Output, number: int, value: int) -> highdicom.seg.SegmentDescription:
    name, code = output.names[value], output.coding.codes.get(value)
    # What is not known to be an organ may be a lesion, but also a rib or a vessel.
    category = _ANATOMY if value in output.coding.organs else _TISSUE
    description = highdicom.seg.SegmentDescription(
        number,
        dicom_text(name),
        category if code else _TISSUE,
        common.concept(code, name) if code else _TISSUE,
        common.generation(output),
        common.algorithm(output),
        display_color=highdicom.color.CIELabColor.from_rgb(*common.rgb(number - 1)),
    )
    description.SegmentDescription = f"{VALUE_NOTE}{value}"
    return description
