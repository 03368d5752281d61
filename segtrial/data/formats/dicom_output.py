"""What a SEG and an RTSTRUCT that segtrial writes have in common."""

from importlib import metadata
from typing import Any, NamedTuple

import highdicom
import numpy as np
import pydicom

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


def source_images(output: Output) -> list[pydicom.Dataset]:
    assert output.series is not None
    sources = [read_header(file) for file in output.series.files]
    for source in sources:
        # Anonymisers remove tags that DICOM only allows to be empty.
        for tag in MAY_BE_EMPTY:
            source.setdefault(tag, "")
    return sources


def source_slices(sources: list[pydicom.Dataset], output: Output) -> list[SourceSlice]:
    if frames := sources[0].get("PerFrameFunctionalGroupsSequence"):
        planes = [frame_group(sources[0], frame, "PlanePositionSequence") for frame in frames]
    else:
        planes = sources
    points = np.array([[*plane.ImagePositionPatient, 1] for plane in planes], float)
    indices = np.rint(np.linalg.solve(lps_affine(output), points.T)[2]).astype(int).tolist()
    return [
        SourceSlice(sources[0 if frames else place], place + 1 if frames else None, index, point[:3])
        for place, (index, point) in enumerate(zip(indices, points, strict=True))
    ]


def lps_affine(output: Output) -> np.ndarray:
    """From the output's indices to DICOM's millimetres."""
    assert output.series is not None
    return LPS @ grid_of(output.header, output.voxels.shape, output.series.files[0])[0].affine


def frame_group(image: pydicom.Dataset, frame: pydicom.Dataset, name: str) -> Any:
    """A frame's own values, or those that all frames share."""
    return (frame.get(name) or image.SharedFunctionalGroupsSequence[0].get(name))[0]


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
