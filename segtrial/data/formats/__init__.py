"""File formats. Each has an entry in `FORMATS`, and a module that `Format.module` imports when such a file is met.

A module has those of these functions that its format allows:

    read(path) -> Volume
    write(path, output: Output)
    signature(path) -> the Signature that `write` gave the file, or None if it has none
    segments(path, scan) -> NamedSegments, for the scan at that path if there is one
    pieces(path, canvas, names) -> the parts of these segments, placed on a scan
    own_grid(path) -> the grid of the segments, for when there is no scan
"""

import hashlib
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

from segtrial.data.formats import nifti
from segtrial.data.formats.itk_headers import data_files
from segtrial.data.formats.volume import Signature, Volume
from segtrial.errors import FileError
from segtrial.storage.records import digest

if TYPE_CHECKING:
    from segtrial.data.formats.dicom_index import Summary


class Format(NamedTuple):
    ending: str
    """A regular expression for the end of its files' names."""
    start: bytes
    """A regular expression for their first bytes."""

    @property
    def module(self) -> ModuleType:
        """The module that reads and writes this format.

        pydicom and SimpleITK are imported late, because they are slow to import and an exported model may lack them.
        """
        if self is NIFTI:
            return nifti
        if self is DICOM:
            from segtrial.data.formats import dicom

            return dicom
        from segtrial.data.formats import itk, slicer

        return slicer if self is SLICER else itk


NIFTI = Format(r"\.(?:nii|hdr)(?:\.gz){0,2}", rb"\x1f\x8b|.{344}n[+i]1\0")
SLICER = Format(r"\.seg\.(?:nrrd|nhdr)", rb"NRRD")
NRRD = Format(r"\.(?:nrrd|nhdr)", rb"NRRD")
MHA = Format(r"\.(?:mha|mhd)", rb"ObjectType|NDims")
# Old files lack the preamble, and start with a tag of group 2 or 8.
DICOM = Format(r"(?:\.seg|\.rtstruct)?\.(?:dcm|dicom|ima)", rb".{128}DICM|[\x02\x08]\0[\0\x01\x05\x08\x12\x16]\0")
FORMATS = (NIFTI, SLICER, NRRD, MHA, DICOM)
_NOT_DICOM = (".json", ".txt", ".csv", ".xml", ".raw", ".zraw", ".img", ".gz", ".png", ".jpg", ".pdf", "dicomdir")
_NAMES = {each: re.compile(f"(.+?)({each.ending})", re.IGNORECASE | re.DOTALL) for each in FORMATS}


def split_name(name: str) -> tuple[str, str, Format] | None:
    """A file's name without its ending, the ending, and the format that it stands for."""
    for each, pattern in _NAMES.items():
        if match := pattern.fullmatch(name):
            return match[1], match[2], each
    return None


def format_by_name(path: Path) -> Format:
    return parts[2] if (parts := split_name(path.name)) else NIFTI


def format_of(path: Path) -> Format:
    """Tell a file's format by its first bytes, or by its name if those fit none. A folder is a DICOM series."""
    if path.is_dir():
        return DICOM
    try:
        with path.open("rb") as file:
            start = file.read(348)
    except OSError as error:
        raise FileError(path, f"cannot be opened ({error.strerror}). Check its path and permissions.") from error
    named = format_by_name(path)
    return next((each for each in (named, NRRD, *FORMATS) if re.match(each.start, start, re.DOTALL)), named)


def could_be_dicom(path: Path) -> bool:
    """Whether a file may be DICOM, by its name or content. Such files often have no ending, or a number for one."""
    if parts := split_name(path.name):
        return parts[2] is DICOM
    if path.name.lower().endswith(_NOT_DICOM) or not path.is_file() or not os.access(path, os.R_OK):
        return False
    return format_of(path) is DICOM


def read_volume(path: Path) -> Volume:
    try:
        return format_of(path).module.read(path)
    except MemoryError:
        raise FileError(
            path, "claims more voxels than fit in memory. Crop it, or export it again if it is truncated."
        ) from None


def series_summary(path: Path) -> "Summary | None":
    """What the first header of a DICOM series says. None for other scans, and for a series that cannot be read."""
    with suppress(FileError):
        return DICOM.module.summary(files_of(path)[0]) if path.is_dir() or could_be_dicom(path) else None
    return None


def is_tilted(path: Path) -> bool:
    """Whether this is a DICOM series from a tilted gantry, whose slices are not square to the step between them."""
    with suppress(FileError):
        return series_summary(path) is not None and DICOM.module.is_tilted(path)
    return False


def holds_overlaps(path: Path) -> bool:
    """Whether a voxel can be in several structures in a mask of this name."""
    return format_by_name(path) in (SLICER, DICOM)


def signature_of(path: Path) -> Signature | None:
    return format_by_name(path).module.signature(path)


def origin_of(path: Path) -> str | None:
    """What made a file. None if segtrial did not write it, or if it was edited since."""
    return found.origin if (found := signature_of(path)) and found.is_intact else None


def segments_module(path: Path) -> ModuleType:
    """Return the module that reads a file's named segments. A NRRD file may have them under any file name."""
    return (DICOM if format_of(path) is DICOM else SLICER).module


def files_of(path: Path) -> list[Path]:
    """All files that hold a part of the scan or mask at `path`."""
    parts = split_name(path.name)
    if path.is_dir() or could_be_dicom(path):
        return DICOM.module.files_of(path)
    if parts and parts[1].lower().endswith((".mhd", ".nhdr")) and path.exists():
        return [path, *filter(Path.exists, data_files(path))]
    return list(dict.fromkeys((path, nifti.voxel_file(path))))


def digest_of_files(paths: Sequence[Path]) -> str:
    """A hash of all the bytes of these scans."""
    contents = []
    for path in dict.fromkeys(part for each in paths for part in files_of(each)):
        with path.open("rb") as file:
            contents.append(hashlib.file_digest(file, "sha1").hexdigest())
    return digest(contents)
