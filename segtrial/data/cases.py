"""A data set as a list of files, and the names by which its files are paired."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from segtrial.config import Frozen
from segtrial.data.formats import format_of
from segtrial.data.scans import Finding
from segtrial.errors import FileError

MAX_CASES = 100_000
_CHANNEL = re.compile(r"(.+)_(\d{4})", re.DOTALL)
_FOREIGN = {
    (".dcm", ".dicom", ".ima", "dicomdir"): ("DICOM", "dcm2niix"),
    (".nrrd", ".nhdr"): ("NRRD", "SimpleITK or 3D Slicer"),
    (".mha", ".mhd"): ("MHA", "SimpleITK or 3D Slicer"),
}


class Case(Frozen):
    name: str
    images: tuple[Path, ...]
    """One file, or one for each channel."""
    label: Path | None = None
    subject: str | None = None


class GivenFold(Frozen):
    """Case names of a fold that came with the data. Labelled cases in neither list are not used."""

    train: tuple[str, ...]
    val: tuple[str, ...]


class Dataset(Frozen):
    source: Path
    cases: tuple[Case, ...]
    label_names: dict[int, str] | None = None
    """Foreground values that `dataset.json` declares."""
    modalities: tuple[str, ...] | None = None
    folds: dict[int, GivenFold] | None = None
    """Folds that came with the data, keyed by the number that `--fold` takes."""
    reserved: tuple[str, ...] = ()
    """Cases of a test set, which no training may see."""
    errors: tuple[Finding, ...] = ()
    warnings: tuple[Finding, ...] = ()


def case_name(path: Path) -> str | None:
    """The file's name without its extension, or None if the extension is not that of a scan."""
    match = format_of(path).file_name.fullmatch(path.name)
    # macOS stores accents decomposed, and other systems composed.
    return unicodedata.normalize("NFC", match[1]) if match else None


def entries(folder: Path) -> list[Path]:
    """A folder's content, without hidden files such as macOS's `._name`."""
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise FileError(folder, f"cannot be listed ({error.strerror}). Check its path and permissions.") from error


def list_scans(folder: Path) -> tuple[dict[str, Path], list[Finding]]:
    """A folder's NIfTI files by case name, and errors for clashing names and for scans in other formats."""
    scans: dict[str, Path] = {}
    errors, others = [], []
    for path in entries(folder):
        name = case_name(path)
        if name is None or path.is_dir():
            others.append(path)
        elif name in scans:
            message = f"has the same case name as {scans[name]}. Remove or rename one."
            errors.append(Finding(file=str(path), message=message))
        else:
            scans[name] = path
    return scans, errors + foreign_scans(others, converted=scans)


def foreign_scans(paths: Iterable[Path], converted: Iterable[str] = ()) -> list[Finding]:
    """One error for each unsupported format among `paths`. Scans whose names are in `converted` are ignored."""
    found = defaultdict(list)
    twins = set(converted)
    for path in paths:
        if path.stem in twins or path.name in twins:
            continue
        if kind := _format(path) or (path.is_dir() and next(filter(None, map(_format, entries(path)[:20])), None)):
            found[kind].append(path)
        elif path.name.lower().endswith(".img"):
            found["voxels without a .hdr file", "the tool that wrote them"].append(path)
    return [
        Finding(
            file=str(files[0]),
            message=f"is {kind}{f', like {len(files) - 1} more in the same folder' if files[1:] else ''}; "
            f"segtrial reads NIfTI. Convert with {tool}.",
        )
        for (kind, tool), files in found.items()
    ]


def group_channels(scans: dict[str, Path], labelled: Iterable[str] = ()) -> dict[str, tuple[Path, ...]]:
    """Group nnU-Net's `case_0000` and `case_0001` as the channels of `case`. Any other file is a case by itself."""
    numbered = {name: match for name in scans if (match := _CHANNEL.fullmatch(name))}
    # `scan_0000` and `scan_0001` could also be two cases. They are if a mask has one of those names.
    if numbered.keys() & set(labelled) or not any(match[2] == "0000" for match in numbered.values()):
        numbered = {}
    groups = defaultdict(list)
    for name, path in sorted(scans.items()):
        groups[numbered[name][1] if name in numbered and numbered[name][1] not in scans else name].append(path)
    return {name: tuple(files) for name, files in groups.items()}


def _format(path: Path) -> tuple[str, str] | None:
    for endings, kind in _FOREIGN.items():
        if path.name.lower().endswith(endings):
            return kind
    # DICOM files often have no extension, or a name that ends in a dot and a number.
    if path.is_file() and not path.suffix[1:].isalpha():
        with path.open("rb") as file:
            if file.read(132)[128:] == b"DICM":
                return "DICOM", "dcm2niix"
    return None
