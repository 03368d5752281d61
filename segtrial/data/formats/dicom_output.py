"""What a SEG and an RTSTRUCT that segtrial writes have in common."""

from importlib import metadata
from typing import NamedTuple

import highdicom
import numpy as np
import pydicom
from nibabel.affines import apply_affine
from pydicom.valuerep import DA, TM

from segtrial.data.formats.dicom_index import read_header
from segtrial.data.formats.nifti import grid_of
from segtrial.data.formats.volume import LPS, Output, dicom_text
from segtrial.data.labels import colour
from segtrial.settings import Code

DESCRIPTION = "segtrial prediction, for research only"
MAY_BE_EMPTY = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex"),
    *("AccessionNumber", "StudyID", "StudyDate", "StudyTime", "ReferringPhysicianName"),
)
_ARTIFICIAL_INTELLIGENCE = highdicom.sr.CodedConcept("123110", "DCM", "Artificial Intelligence")


class SourceSlice(NamedTuple):
    image: pydicom.Dataset
    frame: int | None
    """Its number, if the image has several."""
    plane: int
    """The nearest slice of the output's grid."""
    position: np.ndarray
    """Of its first pixel, in DICOM's millimetres."""


def source_slices(output: Output) -> list[SourceSlice]:
    assert output.series is not None
    series = output.series
    images = {file: _tidied(read_header(file)) for file in dict.fromkeys(series.files)}
    positions = series.positions @ LPS[:3, :3]
    planes = np.rint(apply_affine(np.linalg.inv(lps_affine(output)), positions)[:, 2]).astype(int).tolist()
    return list(map(SourceSlice, map(images.__getitem__, series.files), series.frames, planes, positions))


def reference(source: SourceSlice) -> pydicom.Dataset:
    item = pydicom.Dataset()
    item.ReferencedSOPClassUID, item.ReferencedSOPInstanceUID = source.image.SOPClassUID, source.image.SOPInstanceUID
    if source.frame:
        item.ReferencedFrameNumber = source.frame
    return item


def _tidied(image: pydicom.Dataset) -> pydicom.Dataset:
    """Anonymisers remove tags that DICOM only allows to be empty, or fill them with what it does not allow."""
    for tag in MAY_BE_EMPTY:
        image.setdefault(tag, "")
    if image.PatientSex not in ("M", "F", "O"):
        image.PatientSex = ""
    for tag, parse in {"PatientBirthDate": DA, "StudyDate": DA, "StudyTime": TM}.items():
        try:
            parse(image.get(tag))
        except ValueError:
            setattr(image, tag, "")
    return image


def lps_affine(output: Output) -> np.ndarray:
    """From the output's indices to DICOM's millimetres."""
    assert output.series is not None
    return LPS @ grid_of(output.header, output.voxels.shape, output.series.files[0])[0].affine


def version() -> str:
    return metadata.version("segtrial")


def algorithm(output: Output) -> highdicom.AlgorithmIdentificationSequence:
    """segtrial with its version, and the hash of the model's weights."""
    parameters = {"model": output.origin.split()[0]} if output.origin else None
    return highdicom.AlgorithmIdentificationSequence("segtrial", _ARTIFICIAL_INTELLIGENCE, version(), None, parameters)


def generation(output: Output) -> str:
    return "SEMIAUTOMATIC" if output.edited else "AUTOMATIC"


def concept(code: Code, name: str) -> highdicom.sr.CodedConcept:
    return highdicom.sr.CodedConcept(code.value, code.scheme, dicom_text(code.meaning or name))


def rgb(position: int) -> list[int]:
    return [round(255 * part) for part in colour(position)]
