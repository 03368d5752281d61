"""Which DICOM files form a series, and which series a mask refers to. No tag that names a person leaves this module."""

import functools
import logging
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import pydicom

from segtrial.data.formats import could_be_dicom
from segtrial.data.formats.volume import AGAIN
from segtrial.errors import FileError, SegtrialError
from segtrial.storage.records import digest

MASK_KINDS = ("SEG", "RTSTRUCT")
SCAN, LOCALISER, OTHER = "scan", "localiser", "other"
VALUE_NOTE = "mask value "
"""A SEG numbers its segments from 1. This, before a number in a segment's description, keeps another value."""
_PLACEHOLDER = re.compile(r"[\W0]*|anon(ym(ous|i[sz]ed))?|unknown|none|n/?a|patient|removed", re.IGNORECASE)

# Both libraries quote the values that they find odd, and those may be a person's name.
logging.getLogger("pydicom").setLevel(logging.CRITICAL)
warnings.filterwarnings("ignore", module="pydicom|highdicom")


class Summary(NamedTuple):
    """What one file's header says about where it belongs."""

    kind: str
    series: str
    """The key of its series, which is not always the UID."""
    uid: str
    frames_of_reference: tuple[str, ...]
    subject: str | None
    """A hash of the patient's id or name."""
    referred: tuple[str, ...]
    """The UIDs of the series that a mask was drawn on."""
    segments: tuple[tuple[str, int], ...]

    def refers_to(self, uid: str, frame_of_reference: str) -> bool:
        return uid in self.referred if self.referred else frame_of_reference in self.frames_of_reference


@dataclass
class DicomFolder:
    """The DICOM files that lie directly in one folder."""

    changed: int
    series: dict[str, list[Path]] = field(default_factory=lambda: defaultdict(list))
    others: list[Path] = field(default_factory=list)
    """Masks, localisers, reports and the like."""
    broken: list[FileError] = field(default_factory=list)


_INDICES: dict[Path, DicomFolder] = {}


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turn any error of the DICOM libraries into a `FileError`. Their text is left out, as it may quote a tag."""
    try:
        yield
    except (SegtrialError, MemoryError):
        raise
    except OSError as error:
        raise FileError(path, f"cannot be read as DICOM ({error.strerror or 'it ends early'}). {AGAIN}") from None
    except Exception as error:
        raise FileError(path, f"is damaged or incomplete DICOM ({type(error).__name__}). {AGAIN}") from None


def read_header(path: Path) -> pydicom.Dataset:
    return pydicom.dcmread(path, stop_before_pixels=True, force=True)


def summary(path: Path) -> Summary:
    with explained(path):
        state = path.stat()
        return _summary(path, state.st_size, state.st_mtime_ns)


def index_folder(folder: Path) -> DicomFolder:
    index = DicomFolder(folder.stat().st_mtime_ns)
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or not path.is_file() or not could_be_dicom(path):
            continue
        try:
            found = summary(path)
        except FileError as error:
            index.broken.append(error)
        else:
            (index.series[found.series] if found.kind == SCAN else index.others).append(path)
    _INDICES[folder] = index
    return index


def files_of(path: Path) -> list[Path]:
    """The slices of a folder's one series, or of the series to which a file belongs. A mask is one file."""
    if not path.is_dir():
        found = summary(path)
        return _latest_index(path.parent).series.get(found.series, [path]) if found.kind == SCAN else [path]
    index = _latest_index(path)
    if len(index.series) > 1:
        raise FileError(path, f"holds {len(index.series)} DICOM series. Give one file of the series that you mean.")
    if not index.series:
        raise index.broken[0] if index.broken else FileError(path, "holds no DICOM series. Give a scan's own folder.")
    return next(iter(index.series.values()))


def _latest_index(folder: Path) -> DicomFolder:
    """Index a folder only if it has changed, or each series in a large folder would list them all again."""
    index = _INDICES.get(folder)
    return index if index and index.changed == folder.stat().st_mtime_ns else index_folder(folder)


@functools.lru_cache(maxsize=500_000)
def _summary(path: Path, *_state: int) -> Summary:
    header = read_header(path)
    uid = str(header.get("SeriesInstanceUID") or "")
    frames = header.get("ReferencedFrameOfReferenceSequence", [])
    referred = [*header.get("ReferencedSeriesSequence", [])]
    for study in (study for frame in frames for study in frame.get("RTReferencedStudySequence", [])):
        referred += study.get("RTReferencedSeriesSequence", [])
    people = [str(header.get(tag) or "").strip() for tag in ("PatientID", "PatientName")]
    person = next((text for text in people if not _PLACEHOLDER.fullmatch(text)), None)
    frame = str(header.get("FrameOfReferenceUID") or "")
    # Anonymisers sometimes blank the UID. A file with many frames is a whole scan.
    series = uid or digest(frame, str(header.get("SeriesNumber")))
    return Summary(
        kind=_kind(header),
        series=f"{series} {header.get('SOPInstanceUID')}" if int(header.get("NumberOfFrames") or 1) > 1 else series,
        uid=uid,
        frames_of_reference=(frame, *(str(each.get("FrameOfReferenceUID")) for each in frames)),
        subject=person and f"dicom-{digest(person)}",
        referred=tuple(filter(None, (str(each.get("SeriesInstanceUID") or "") for each in referred))),
        segments=tuple(_segments(header)),
    )


def _kind(header: pydicom.Dataset) -> str:
    if header.Modality in MASK_KINDS:
        return header.Modality
    if {"LOCALIZER", "SCOUT"} & set(header.get("ImageType") or ()):
        return LOCALISER
    placed = header.get("ImagePositionPatient") or "PerFrameFunctionalGroupsSequence" in header
    return SCAN if placed and header.Modality != "RTDOSE" and header.get("SamplesPerPixel", 1) == 1 else OTHER


def segment_names(header: pydicom.Dataset) -> dict[int, str]:
    """Map the file's own segment numbers to names. Number 0 is the background of a label map, and is left out."""
    named = [(each.SegmentNumber, each.get("SegmentLabel")) for each in header.get("SegmentSequence", [])]
    named += [(each.ROINumber, each.get("ROIName")) for each in header.get("StructureSetROISequence", [])]
    seg = header.Modality == "SEG"
    return {int(number): str(name or "").strip() or f"segment {number}" for number, name in named if number or not seg}


def _segments(header: pydicom.Dataset) -> Iterator[tuple[str, int]]:
    values = {}
    for each in header.get("SegmentSequence", []):
        if noted := re.fullmatch(rf"{VALUE_NOTE}(\d+)", str(each.get("SegmentDescription"))):
            values[each.SegmentNumber] = int(noted[1])
    # A planning system lists structures that nobody has drawn.
    drawn = {
        int(each.ReferencedROINumber) for each in header.get("ROIContourSequence", []) if each.get("ContourSequence")
    }
    for number, name in segment_names(header).items():
        if number in drawn or not drawn:
            yield name, values.get(number, number)
