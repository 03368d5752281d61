"""Which DICOM files form a series, and which series a mask refers to. No tag that names a person leaves this module."""

import functools
import itertools
import logging
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pydicom
from pydicom.uid import CTImageStorage, MRImageStorage, PositronEmissionTomographyImageStorage

from segtrial.data.formats import could_be_dicom
from segtrial.data.formats.dicom_frames import Frame, frame_of, is_same_plane
from segtrial.data.formats.volume import AGAIN
from segtrial.errors import FileError, SegtrialError
from segtrial.storage.records import digest

MASK_KINDS = ("SEG", "RTSTRUCT")
SCAN, LOCALISER, UNFINISHED, OTHER = "scan", "localiser", "unfinished", "other"
VALUE_NOTE = "mask value "
"""A SEG numbers its segments from 1. This, before a number in a segment's description, keeps another value."""
_LEAST_ID_LENGTH = 4
_BACKGROUND_CODE = "125040"
_PLACEHOLDER = re.compile(r"[\W0]*|anon(ym(ous|i[sz]ed))?|unknown|none|n/?a|patient|removed", re.IGNORECASE)
_SLICE_CLASSES = (CTImageStorage, MRImageStorage, PositronEmissionTomographyImageStorage)

# Both libraries quote the values that they find odd, and those may be a person's name.
logging.getLogger("pydicom").setLevel(logging.CRITICAL)
warnings.filterwarnings("ignore", module="pydicom|highdicom")


class ListedSegment(NamedTuple):
    name: str
    number: int
    value: int
    """What it has in a mask."""
    frame: str
    """Its own frame of reference, if it states one."""
    has_volume: bool
    """It is more than points and open lines."""


class Summary(NamedTuple):
    """What one file's header says about where it belongs."""

    kind: str
    series: str
    """The key of its series, which is not always the UID."""
    uid: str
    frames_of_reference: tuple[str, ...]
    subject: str | None
    """A plain hash of the patient's id or name. It must become a pseudonym before it is stored."""
    referred: tuple[str, ...]
    """The UIDs of the series that a mask was drawn on."""
    segments: tuple[ListedSegment, ...]
    modality: str
    ends: tuple[Frame, ...]
    """Its first and last slice, if it is part of a scan."""
    is_named_after_patient: bool
    """Its path holds the patient's id."""

    def refers_to(self, uid: str, frame_of_reference: str) -> bool:
        return uid in self.referred if self.referred else frame_of_reference in self.frames_of_reference

    def on_scan(self, frame_of_reference: str) -> list[ListedSegment]:
        """The segments whose coordinates are those of a scan in this frame, or else of the series that it names."""
        if frame_of_reference not in filter(None, self.frames_of_reference):
            frame_of_reference = next(filter(None, self.frames_of_reference[1:]), "")
        return [each for each in self.segments if not frame_of_reference or each.frame in ("", frame_of_reference)]


@dataclass
class DicomFolder:
    """The DICOM files that lie directly in one folder."""

    changed: int
    series: dict[str, list[Path]] = field(default_factory=lambda: defaultdict(list))
    joined: dict[str, str] = field(default_factory=dict)
    """For a key whose files turned out to continue another series, the key of that."""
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
    files, rest = [path for path in sorted(folder.iterdir()) if not path.name.startswith(".") and path.is_file()], []
    for path in files:
        if not could_be_dicom(path):
            rest.append(path)
            continue
        try:
            found = summary(path)
        except FileError as error:
            index.broken.append(error)
        else:
            (index.series[found.series] if found.kind == SCAN else index.others).append(path)
    _join_parts(index)
    _find_unfinished(index, rest)
    _INDICES[folder] = index
    return index


def _join_parts(index: DicomFolder) -> None:
    """Files with many frames are one scan if they have one series, and each goes on where another ends."""
    by_uid = defaultdict(list)
    for key, files in index.series.items():
        by_uid[summary(files[0]).uid].append(key)
    for uid, (first, *others) in by_uid.items():
        if uid and others and _follow_each_other([summary(index.series[key][0]).ends for key in (first, *others)]):
            index.series[first] += [file for key in others for file in index.series.pop(key)]
            index.joined |= dict.fromkeys(others, first)


def _follow_each_other(ends: Sequence[Sequence[Frame]]) -> bool:
    first = ends[0][0]
    if not first.directions or not all(each.position and is_same_plane(each, first) for own in ends for each in own):
        return False
    normal = np.cross(first.directions[:3], first.directions[3:])
    spans = sorted(sorted(normal @ each.position for each in own) for own in ends)
    return all(after[0] - before[-1] > first.thickness / 10 for before, after in itertools.pairwise(spans))


def _find_unfinished(index: DicomFolder, not_dicom: list[Path]) -> None:
    """Find the slices that a copy has only begun: those that end within their header, or hold nothing yet."""
    slices = [path for files in index.series.values() for path in files]
    names = {pattern for path in slices for pattern in _name_patterns(path)}
    blank = [path for path in not_dicom if _name_patterns(path) & names and _is_blank(path)]
    cut = [path for path in index.others if summary(path).kind == UNFINISHED and slices]
    index.others = [path for path in index.others if path not in cut]
    index.broken += [FileError(path, f"is an empty or unfinished slice. {AGAIN}") for path in (*blank, *cut)]


def _name_patterns(path: Path) -> set[str]:
    """Slices are named with numbers of any length, or with random capitals of one length."""
    return {re.sub(r"[\da-fA-F.]+", "0", path.name), re.sub(r"[A-Z\d]", "?", path.name)}


def _is_blank(path: Path) -> bool:
    with explained(path), path.open("rb") as file:
        return not any(file.read(132))


def require_complete(path: Path) -> None:
    """Refuse a series beside which a DICOM file cannot be read, since that may be one of its slices."""
    if broken := _latest_index(path if path.is_dir() else path.parent).broken:
        first = Path(broken[0].file).name
        raise FileError(
            path,
            f"lies with {len(broken)} file(s) that cannot be read, such as {first}, and may lack those slices. "
            "Wait until the copy has ended, or copy them again, or remove them.",
        )


def files_of(path: Path) -> list[Path]:
    """The slices of a folder's one series, or of the series to which a file belongs. A mask is one file."""
    if not path.is_dir():
        if (found := summary(path)).kind != SCAN:
            return [path]
        index = _latest_index(path.parent)
        return index.series.get(index.joined.get(found.series, found.series), [path])
    index = _latest_index(path)
    if len(index.series) > 1:
        raise FileError(path, f"holds {len(index.series)} DICOM series. Give one file of the series that you mean.")
    if not index.series:
        raise index.broken[0] if index.broken else FileError(path, "holds no DICOM series. Give a scan's own folder.")
    return next(iter(index.series.values()))


def _latest_index(folder: Path) -> DicomFolder:
    """Index a folder only if it has changed, or each series in a large folder would list them all again."""
    index = _INDICES.get(folder)
    # Filling a file does not change its folder.
    return index if index and index.changed == folder.stat().st_mtime_ns and not index.broken else index_folder(folder)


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
    # Anonymisers sometimes blank the UID. A file with many frames is a whole scan, unless it says that it is a part.
    series, kind = uid or digest(frame, str(header.get("SeriesNumber"))), _kind(header)
    if whole := header.get("ConcatenationUID") or (
        int(header.get("NumberOfFrames") or 1) > 1 and header.get("SOPInstanceUID")
    ):
        series = f"{series} {whole}"
    last = len(header.get("PerFrameFunctionalGroupsSequence") or ())
    ends = dict.fromkeys((1, last) if last else (None,)) if kind == SCAN else ()
    return Summary(
        kind=kind,
        series=series,
        uid=uid,
        frames_of_reference=(frame, *(str(each.get("FrameOfReferenceUID")) for each in frames)),
        subject=person and f"dicom-{digest(person)}",
        referred=tuple(filter(None, (str(each.get("SeriesInstanceUID") or "") for each in referred))),
        segments=tuple(_segments(header)),
        modality=str(header.get("Modality")),
        ends=tuple(frame_of(path, header, number) for number in ends),
        is_named_after_patient=person is not None and len(person) >= _LEAST_ID_LENGTH and person in str(path),
    )


def _kind(header: pydicom.Dataset) -> str:
    if header.file_meta.get("MediaStorageSOPClassUID") == pydicom.uid.MediaStorageDirectoryStorage:
        return OTHER
    if header.Modality in MASK_KINDS:
        return header.Modality
    if {"LOCALIZER", "SCOUT"} & set(header.get("ImageType") or ()):
        return LOCALISER
    # The size of an image comes late in its header.
    if header.get("SOPClassUID") in _SLICE_CLASSES and "BitsAllocated" not in header:
        return UNFINISHED
    placed = header.get("ImagePositionPatient") or "PerFrameFunctionalGroupsSequence" in header
    return SCAN if placed and header.Modality != "RTDOSE" and header.get("SamplesPerPixel", 1) == 1 else OTHER


def is_closed(contour: pydicom.Dataset) -> bool:
    return str(contour.get("ContourGeometricType")).startswith("CLOSED")


def _segments(header: pydicom.Dataset) -> Iterator[ListedSegment]:
    def named(name: object, number: int) -> str:
        return str(name or "").strip() or f"segment {number}"

    for each in header.get("SegmentSequence", []):
        codes = [code.get("CodeValue") for code in each.get("SegmentedPropertyTypeCodeSequence", [])]
        # Unless a label map says otherwise, its background is 0.
        is_background = each.SegmentNumber == (header.get("PixelPaddingValue") or 0) or _BACKGROUND_CODE in codes
        noted = re.fullmatch(rf"{VALUE_NOTE}(\d+)", str(each.get("SegmentDescription")))
        if not is_background:
            number = int(each.SegmentNumber)
            yield ListedSegment(
                named(each.get("SegmentLabel"), number), number, int(noted[1]) if noted else number, "", True
            )
    contours: dict[int, list[pydicom.Dataset]] = defaultdict(list)
    for each in header.get("ROIContourSequence", []):
        contours[int(each.ReferencedROINumber)] += each.get("ContourSequence", [])
    is_blank = not any(is_closed(contour) for own in contours.values() for contour in own)
    for each in header.get("StructureSetROISequence", []):
        own, frame = contours[number := int(each.ROINumber)], str(each.get("ReferencedFrameOfReferenceUID") or "")
        # A planning system lists structures that nobody has drawn.
        if own or is_blank:
            yield ListedSegment(
                named(each.get("ROIName"), number), number, number, frame, not own or any(map(is_closed, own))
            )
