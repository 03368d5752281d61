"""Write a mask as a DICOM RTSTRUCT, with a contour round each piece on each of the series' slices."""

import warnings
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom.uid import ImplicitVRLittleEndian, RTStructureSetStorage, generate_uid

from segtrial.data.formats import dicom_output as common
from segtrial.data.formats.dicom_index import explained
from segtrial.data.formats.dicom_output import SourceSlice
from segtrial.data.formats.dicom_rtstruct import numbers_of
from segtrial.data.formats.outlines import outlines
from segtrial.data.formats.volume import Output, Signature, dicom_text, signature_in, signed
from segtrial.data.geometry import bounding_box
from segtrial.errors import FileError

_STUDY = "1.2.840.10008.3.1.2.3.1"
"""The SOP class by which an RTSTRUCT refers to a study."""
_IF_PRESENT = ("IssuerOfPatientID", "StudyDescription", "PatientIdentityRemoved", "DeidentificationMethod")


def write(path: Path, output: Output) -> None:
    assert output.series is not None
    with explained(output.series.files[0]), warnings.catch_warnings(action="ignore"):
        slices = common.source_slices(output)
        file = _header(slices[0].image)
        series = _item(SeriesInstanceUID=output.series.uid, ContourImageSequence=list(map(common.reference, slices)))
        study = _item(
            ReferencedSOPClassUID=_STUDY,
            ReferencedSOPInstanceUID=file.StudyInstanceUID,
            RTReferencedSeriesSequence=[series],
        )
        frame = file.FrameOfReferenceUID
        file.ReferencedFrameOfReferenceSequence = [_item(FrameOfReferenceUID=frame, RTReferencedStudySequence=[study])]
        file.StructureSetROISequence = [_structure(output, value, frame) for value in output.names]
        file.ROIContourSequence = [_contours(output, *each, slices) for each in enumerate(output.names)]
        file.RTROIObservationsSequence = [_observation(output, value) for value in output.names]
    file.StructureSetDescription = signed(_content(file), output.origin, output.edited)
    file.save_as(path, enforce_file_format=True)


def signature(path: Path) -> Signature | None:
    try:
        with explained(path):
            file = pydicom.dcmread(path, force=True)
            return signature_in(str(file.get("StructureSetDescription")), _content(file))
    except FileError:
        return None


def _content(file: pydicom.Dataset) -> np.ndarray:
    """The bytes of the structures' names and points, of which the signature holds a checksum."""
    parts = [f"{each.ROINumber} {each.ROIName}".strip().encode() for each in file.StructureSetROISequence]
    for structure in file.ROIContourSequence:
        parts.append(str(structure.ReferencedROINumber).encode())
        parts += [numbers_of(each).tobytes() for each in structure.get("ContourSequence", [])]
    return np.frombuffer(b"\n".join(parts), np.uint8)


def _header(source: pydicom.Dataset) -> pydicom.Dataset:
    now = datetime.now()
    copied = (*common.MAY_BE_EMPTY, "StudyInstanceUID", "FrameOfReferenceUID", *_IF_PRESENT)
    file = _item(
        SpecificCharacterSet="ISO_IR 192",
        **{tag: str(source.get(tag) or "") for tag in copied if tag in source},
        SOPClassUID=RTStructureSetStorage,
        SOPInstanceUID=generate_uid(),
        Modality="RTSTRUCT",
        SeriesInstanceUID=generate_uid(),
        SeriesNumber=1000,
        SeriesDescription=common.DESCRIPTION,
        InstanceNumber=1,
        OperatorsName="",
        PositionReferenceIndicator=source.get("PositionReferenceIndicator", ""),
        Manufacturer="segtrial",
        ManufacturerModelName="segtrial",
        SoftwareVersions=common.version(),
        StructureSetLabel="segtrial",
        StructureSetDate=f"{now:%Y%m%d}",
        StructureSetTime=f"{now:%H%M%S}",
        ApprovalStatus="UNAPPROVED",
    )
    # With explicit types, a contour could have only 64 kB.
    file.file_meta = pydicom.dataset.FileMetaDataset()
    file.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian
    return file


def _structure(output: Output, value: int, frame_of_reference: str) -> pydicom.Dataset:
    return _item(
        ROINumber=value,
        ReferencedFrameOfReferenceUID=frame_of_reference,
        ROIName=dicom_text(output.names[value]),
        ROIGenerationAlgorithm=common.generation(output),
        ROIGenerationDescription=f"segtrial {common.version()}",
        ROIDerivationAlgorithmIdentificationSequence=list(common.algorithm(output)),
    )


def _contours(output: Output, position: int, value: int, slices: list[SourceSlice]) -> pydicom.Dataset:
    inside, steps, contours = output.of(value), common.lps_affine(output)[:3, :2], []
    box = bounding_box(inside) or (slice(0, 0),) * 3
    for each in (each for each in slices if box[2].start <= each.plane < box[2].stop):
        for outline in outlines(inside[box[0], box[1], each.plane]):
            points = each.position + (outline + [box[0].start, box[1].start]) @ steps.T
            contour = _item(
                ContourImageSequence=[common.reference(each)],
                ContourGeometricType="CLOSED_PLANAR",
                NumberOfContourPoints=len(points),
                ContourData=[f"{number:.5f}" for number in points.ravel()],
            )
            contours.append(contour)
    drawn = {"ContourSequence": contours} if contours else {}
    return _item(ReferencedROINumber=value, ROIDisplayColor=common.rgb(position), **drawn)


def _observation(output: Output, value: int) -> pydicom.Dataset:
    item = _item(ObservationNumber=value, ReferencedROINumber=value, ROIInterpreter="")
    item.RTROIInterpretedType = "ORGAN" if value in output.coding.organs else ""
    if code := output.coding.codes.get(value):
        item.RTROIIdentificationCodeSequence = [common.concept(code, output.names[value])]
    return item


def _item(**tags: Any) -> pydicom.Dataset:
    item = pydicom.Dataset()
    for keyword, value in tags.items():
        setattr(item, keyword, value)
    return item
