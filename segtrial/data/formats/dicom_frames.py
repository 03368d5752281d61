"""The slices of a DICOM file, whether it is a classic image with one or an enhanced image with any number."""

import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pydicom
from pydicom import encaps, uid

from segtrial.data.intensity import AIR_HU, MOST_HU

_PIXEL_TAGS = ("Rows", "Columns", "BitsAllocated", "BitsStored", "HighBit", "PixelRepresentation")
_ACQUISITION_TAGS = ("AcquisitionNumber", "EchoNumbers", "TemporalPositionIdentifier", "TemporalPositionIndex")
_SAME_DIRECTION, _SAME_SPACING = 0.01, 0.005


class Frame(NamedTuple):
    """One slice. Positions and directions are DICOM's, and what the file does not state is empty."""

    file: Path
    number: int | None
    """From 1, in an enhanced image."""
    shape: tuple[int, int]
    """Columns and rows."""
    directions: tuple[float, ...]
    spacing: tuple[float, ...]
    position: tuple[float, ...]
    thickness: float
    slope: float
    intercept: float
    acquisition: tuple[str, ...]
    """What tells the phases, echoes and time points of a series apart."""


def is_parallel(frame: Frame, other: Frame) -> bool:
    """Scanners compute directions and spacings for each slice, so their last digits differ."""
    return len(frame.directions) == len(other.directions) and all(
        abs(a - b) <= _SAME_DIRECTION for a, b in zip(frame.directions, other.directions, strict=True)
    )


def is_same_plane(frame: Frame, other: Frame) -> bool:
    return (
        (frame.shape, len(frame.spacing)) == (other.shape, len(other.spacing))
        and is_parallel(frame, other)
        and all(abs(a - b) <= _SAME_SPACING * b for a, b in zip(frame.spacing, other.spacing, strict=True))
    )


def frames_of(file: Path, header: pydicom.Dataset) -> list[Frame]:
    if not (groups := header.get("PerFrameFunctionalGroupsSequence")):
        return [frame_of(file, header, None)]
    return [frame_of(file, header, number) for number in range(1, len(groups) + 1)]


def frame_of(file: Path, header: pydicom.Dataset, number: int | None) -> Frame:
    def stated(group: str, tag: str) -> Any:
        own = frame_group(header, header.PerFrameFunctionalGroupsSequence[number - 1], group) if number else None
        return (own if own is not None and tag in own else header).get(tag)

    def numbers(group: str, tag: str) -> tuple[float, ...]:
        return tuple(map(float, stated(group, tag) or ()))

    thickness = stated("PixelMeasuresSequence", "SpacingBetweenSlices") or stated(
        "PixelMeasuresSequence", "SliceThickness"
    )
    return Frame(
        file,
        number,
        (header.Columns, header.Rows),
        numbers("PlaneOrientationSequence", "ImageOrientationPatient"),
        numbers("PixelMeasuresSequence", "PixelSpacing"),
        numbers("PlanePositionSequence", "ImagePositionPatient"),
        abs(float(thickness or 1)),
        float(stated("PixelValueTransformationSequence", "RescaleSlope") or 1),
        float(stated("PixelValueTransformationSequence", "RescaleIntercept") or 0),
        tuple(str(stated("FrameContentSequence", tag)) for tag in _ACQUISITION_TAGS),
    )


def frame_group(image: pydicom.Dataset, frame: pydicom.Dataset, name: str) -> Any:
    """A frame's own values, or those that all frames share. None if there are neither."""
    found = (each.get(name) for each in (frame, *image.get("SharedFunctionalGroupsSequence", ())))
    return next((group[0] for group in found if group), None)


def pixels_of(image: pydicom.Dataset, frame: Frame) -> np.ndarray:
    """A slice as float32 (columns, rows), with its own rescaling. MONOCHROME1 only says how to show it."""
    stored = _stored_values(image, (frame.number or 1) - 1).T
    values = (stored * frame.slope + frame.intercept).astype(np.float32)
    if image.get("Modality") == "CT" and isinstance(padding := image.get("PixelPaddingValue"), int):
        # The tag's sign is often wrong. Padding far below air is recognised in any format, and stays as it is.
        values[((stored.astype(int) - padding) % 2**16 == 0) & (values > MOST_HU)] = AIR_HU
    return values


def _stored_values(image: pydicom.Dataset, index: int) -> np.ndarray:
    if "TransferSyntaxUID" not in image.file_meta:
        is_implicit, is_little_endian = image.original_encoding
        explicit = uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian
        image.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if is_implicit else explicit
    if not image.file_meta.TransferSyntaxUID.is_encapsulated:
        return pydicom.pixels.pixel_array(
            image, index=index, raw=True, samples_per_pixel=1, photometric_interpretation="MONOCHROME2"
        )
    count = int(image.get("NumberOfFrames") or 1)
    return _decompressed(image, encaps.get_frame(image.PixelData, index, number_of_frames=count))


def _decompressed(image: pydicom.Dataset, content: bytes) -> np.ndarray:
    """ITK has every codec, but reads only files, and applies their tags. So it gets a file with the pixels alone."""
    import SimpleITK as sitk

    from segtrial.data.formats import itk

    bare = pydicom.Dataset()
    for tag in _PIXEL_TAGS:
        bare.add(image[tag])
    bare.SamplesPerPixel, bare.PhotometricInterpretation = 1, "MONOCHROME2"
    bare.SOPClassUID, bare.SOPInstanceUID = uid.CTImageStorage, "1"
    bare.add_new("PixelData", "OB", encaps.encapsulate([content]))
    bare.file_meta = pydicom.dataset.FileMetaDataset()
    bare.file_meta.TransferSyntaxUID = image.file_meta.TransferSyntaxUID
    with tempfile.NamedTemporaryFile(suffix=".dcm") as file, itk.explained(Path(str(image.filename))):
        bare.save_as(file.name, enforce_file_format=True)
        return sitk.GetArrayFromImage(sitk.ReadImage(file.name, sitk.sitkFloat64, "GDCMImageIO"))[0]
