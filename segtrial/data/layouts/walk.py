"""Find every scan and mask under a folder, in any format. Reads no voxels."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from segtrial.data.cases import MAX_CASES, case_name, entries
from segtrial.data.findings import Finding
from segtrial.data.formats import DICOM, NIFTI, could_be_dicom, format_by_name
from segtrial.data.layouts.words import folder_role, words
from segtrial.errors import FileError
from segtrial.storage.records import digest
from segtrial.text import shown_path

MAX_FILES = 5_000_000
READABLE = "segtrial reads NIfTI, DICOM, NRRD and MHA."
NOT_UTF_8 = "has a path that is not valid UTF-8, as from an old Windows archive. Rename the file or its folder."
_UNREADABLE = (
    *(".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".npy", ".npz", ".h5", ".hdf5", ".mat"),
    *(".mgz", ".mgh", ".mnc", ".par", ".vtk", ".gipl", ".zip", ".tar"),
)
_CHANNEL = re.compile(r"(.+)_(\d{4})", re.DOTALL)


@dataclass(frozen=True)
class Item:
    """A scan or a mask."""

    files: tuple[Path, ...]
    """One path, or one for each channel."""
    folders: tuple[str, ...]
    """Those between the data folder and it."""
    stem: str
    dicom: bool = False

    @property
    def path(self) -> Path:
        return self.files[0]

    def __str__(self) -> str:
        return "/".join((*self.folders, self.path.name))


@dataclass
class Listing:
    items: list[Item] = field(default_factory=list)
    errors: list[Finding] = field(default_factory=list)
    unused: list[Finding] = field(default_factory=list)
    """What looks like a scan and is not among the items."""
    series: dict[str, Path] = field(default_factory=dict)
    """The folder of each DICOM series."""


def walk(root: Path, skip: Collection[Path] = ()) -> Listing:
    """List the scans and masks under `root`. Links to folders are followed, unless they lead round in a loop."""
    listing, count = Listing(), 0
    pending: list[tuple[Path, tuple[str, ...], tuple[Path, ...]]] = [(root, (), ())]
    while pending:
        folder, names, above = pending.pop()
        if (real := folder.resolve()) in above or (real in skip and folder != root):
            continue
        try:
            paths = entries(folder)
        except FileError as error:
            if folder == root:
                raise
            listing.unused.append(Finding.of(error))
            continue
        count += len(paths)
        if count > MAX_FILES or len(listing.items) > 20 * MAX_CASES:
            raise FileError(
                root, f"holds too many files; the limit is {MAX_CASES:,} cases. Give the data's own folder."
            )
        inner = {path for path in paths if path.is_dir()}
        before = len(listing.items)
        _add_files([path for path in paths if path not in inner], names, listing)
        # Some archives unpack each file into a folder with the file's real name, as `a_flair.nii/upload.nii`.
        if names and len(own := listing.items[before:]) == 1 and not own[0].dicom and (stem := case_name(folder)):
            listing.items[-1] = Item(own[0].files, names[:-1], stem)
        pending += [(path, (*names, _normalised(path.name)), (*above, real)) for path in inner]
    listing.errors += [
        Finding(file=str(item.path), message=NOT_UTF_8) for item in listing.items if not is_utf_8(item.path)
    ]
    listing.items = [item for item in listing.items if is_utf_8(item.path)]
    listing.items = sorted(_without_duplicates(listing), key=lambda item: (item.folders, item.stem))
    return listing


def is_utf_8(path: Path) -> bool:
    """Any other path cannot be stored in a record, nor given to ITK."""
    return shown_path(str(path)) == str(path)


def with_numbered_channels(items: Iterable[Item], labelled: Iterable[str] = ()) -> list[Item]:
    """Join nnU-Net's `case_0000` and `case_0001` as the channels of `case`. `labelled` are the masks' names."""
    by_folder: dict[tuple[str, ...], dict[str, Path]] = defaultdict(dict)
    grouped, labelled = [], set(labelled)
    for item in items:
        if item.dicom:
            grouped.append(item)
        else:
            by_folder[item.folders][item.stem] = item.path
    # `scan_0000` and `scan_0001` could also be two cases. They are, in all folders, if a mask has such a name.
    are_cases = any(_CHANNEL.fullmatch(name) for scans in by_folder.values() for name in scans.keys() & labelled)
    for folders, scans in by_folder.items():
        numbered = {name: match for name in scans if (match := _CHANNEL.fullmatch(name))}
        if are_cases or not any(match[2] == "0000" for match in numbered.values()):
            numbered = {}
        cases = defaultdict(list)
        for name, path in sorted(scans.items()):
            cases[numbered[name][1] if name in numbered and numbered[name][1] not in scans else name].append(path)
        grouped += [Item(tuple(files), folders, name) for name, files in cases.items()]
    return grouped


def _add_files(paths: list[Path], folders: tuple[str, ...], listing: Listing) -> None:
    stems = {case_name(path) for path in paths}
    for path in paths:
        lowered, stem = path.name.lower(), case_name(path)
        if stem and format_by_name(path) is not DICOM:
            listing.items.append(Item((path,), folders, stem))
        elif lowered.endswith(".img") and _normalised(path.stem) not in stems:
            listing.unused.append(Finding(file=str(path), message="has no .hdr file, and was not used. Add that."))
        elif lowered.endswith(_UNREADABLE) and _normalised(path.stem) not in stems:
            listing.unused.append(Finding(file=str(path), message=f"is {path.suffix}, and was not used. {READABLE}"))
    if any(could_be_dicom(path) for path in paths):
        _add_dicom(paths[0].parent, folders, listing)


def _add_dicom(folder: Path, folders: tuple[str, ...], listing: Listing) -> None:
    from segtrial.data.formats.dicom_index import LOCALISER, MASK_KINDS, index_folder, summary

    if _is_label_map(folder):
        message = "was not used, since it joins the masks that lie beside it into one."
        listing.unused.append(Finding(file=str(folder), message=message))
        return
    index = index_folder(folder)
    # A mask that is saved as a series often keeps its scan's UID.
    is_mask = "mask" in map(folder_role, folders)
    listing.errors += map(Finding.of, index.broken)
    for key, files in index.series.items():
        if not is_mask and summary(files[0]).uid and (other := listing.series.setdefault(key, folder)) != folder:
            message = f"holds a series that is also in {other}. Put its slices into one folder, or remove the copy."
            listing.errors.append(Finding(file=str(folder), message=message))
        if len(index.series) == 1:
            listing.items.append(Item((folder,), folders[:-1], _normalised(folder.name), dicom=True))
        else:
            # The hash keeps a series' name the same when others are added.
            name = f"{_normalised(folder.name)}_{digest(key)[:8]}"
            listing.items.append(Item((files[0],), folders[:-1], name, dicom=True))
    for path in index.others:
        if (kind := summary(path).kind) in MASK_KINDS:
            listing.items.append(Item((path,), folders, case_name(path) or path.name, dicom=True))
        else:
            what = "a localiser" if kind == LOCALISER else "DICOM, but no slice of a scan"
            listing.unused.append(Finding(file=str(path), message=f"is {what}, and was not used."))


def _is_label_map(folder: Path) -> bool:
    """Whether a series is called `labelled`, and lies beside both its scan and a folder of masks."""
    if set(words(folder.name)) - {"dicom"} not in ({"labelled"}, {"labeled"}):
        return False
    beside = [path for path in entries(folder.parent) if path.is_dir() and path != folder]
    others = [path for path in beside if folder_role(path.name) != "mask"]
    is_series = [any(map(could_be_dicom, entries(path))) for path in others if "unlabel" not in path.name.lower()]
    return len(others) < len(beside) and any(is_series)


def _without_duplicates(listing: Listing) -> Iterator[Item]:
    """Keep one of the files that share a folder and a name. A NIfTI file is taken for the others' converted copy."""
    named = defaultdict(list)
    for item in listing.items:
        # Slicer saves the mask of `a.nrrd` as `a.seg.nrrd`.
        named[item.folders, item.stem, ".seg." in item.path.name.lower()].append(item)
    for twins in named.values():
        nifti = [item for item in twins if not item.dicom and format_by_name(item.path) is NIFTI]
        first, *rivals = nifti or twins
        yield first
        for item in twins:
            if item in rivals:
                message = f"has the same case name as {first.path}. Remove or rename one."
                listing.errors.append(Finding(file=str(item.path), message=message))
            elif item is not first:
                message = "was not used, since a NIfTI file has its name."
                listing.unused.append(Finding(file=str(item.path), message=message))


def _normalised(name: str) -> str:
    return unicodedata.normalize("NFC", name)
