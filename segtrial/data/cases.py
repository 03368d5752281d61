"""A data set as a list of files."""

import unicodedata
from pathlib import Path

from segtrial.data.findings import Finding
from segtrial.data.formats import split_name
from segtrial.data.labels import Region
from segtrial.errors import FileError
from segtrial.settings.types import Frozen

MAX_CASES = 100_000


class Segment(Frozen):
    """A named structure in a case's mask."""

    file: Path
    name: str
    value: int
    """What it has in the mask. Until the data set's segments are numbered, the file's own value for it, or 0."""
    whole_file: bool = False
    """The file holds this structure alone, and does not name it."""
    others_within: tuple[int, ...] = ()
    """If it is a region, that region's other values. It has its own value only where none of those is."""


class Case(Frozen):
    name: str
    images: tuple[Path, ...]
    """One path, or one for each channel. A DICOM series is its folder, or any one of its files."""
    channels: tuple[str, ...] = ()
    """The name of each of those paths, if a case list's columns give names."""
    label: Path | None = None
    subject: str | None = None
    segments: tuple[Segment, ...] | None = None
    """If the mask's structures have names, it is put together from these."""
    ignored: tuple[int, ...] = ()
    """The mask values of unknown voxels."""
    empty_slices_unknown: bool = False
    drawn_as_listed: str = ""
    """What a case list says of the labels that are drawn in the mask."""
    drawn: tuple[int, ...] | None = None
    """Their values. None if all labels are drawn."""
    predicted_labels: tuple[int, ...] | None = None
    """For a reviewed prediction, the values of the labels that its model knew."""
    related: tuple[str, ...] = ()
    """For a reviewed prediction, the names of the data's cases that may be of the same subject."""

    @property
    def is_reviewed(self) -> bool:
        """Its mask is a prediction that a person accepted or corrected."""
        return self.predicted_labels is not None


class GivenFold(Frozen):
    """Case names of a fold that came with the data. Labelled cases in neither list are not used."""

    train: tuple[str, ...]
    val: tuple[str, ...]


class Dataset(Frozen):
    source: Path
    cases: tuple[Case, ...]
    label_names: dict[int, str] | None = None
    """Foreground values that `dataset.json` declares, or that the masks' segments were given."""
    regions: tuple[Region, ...] = ()
    modalities: tuple[str, ...] | None = None
    """What `dataset.json` calls the channels."""
    channel_names: tuple[str, ...] = ()
    """Each channel's name, from that or from the files. Empty if they have none."""
    chosen_labels: dict[str, tuple[int, ...]] = {}
    organs: tuple[int, ...] | None = None
    empty_slices: str | None = None
    """The settings `labels`, `organs` and `empty_slices`, which settle what a mask leaves in doubt."""
    folds: dict[int, GivenFold] | None = None
    """Folds that came with the data, keyed by the number that `--fold` takes."""
    reserved: tuple[str, ...] = ()
    """Cases of a test set, which no training may see."""
    test_scans: tuple[str, ...] = ()
    """Unlabelled cases of a test folder, which only a run with `use_test_scans` learns from."""
    errors: tuple[Finding, ...] = ()
    warnings: tuple[Finding, ...] = ()
    notes: tuple[str, ...] = ()
    """How the files were understood. Every guess is among them."""


def case_name(path: Path) -> str | None:
    """The file's name without its extension, or None if the extension is not that of a scan."""
    # macOS stores accents decomposed, and other systems composed.
    return unicodedata.normalize("NFC", parts[0]) if (parts := split_name(path.name)) else None


def name_key(name: str) -> str:
    """Normalise a label's name, so that letter case, hyphens and underscores do not matter."""
    return " ".join(name.casefold().replace("_", " ").replace("-", " ").split())


def entries(folder: Path) -> list[Path]:
    """A folder's content, without hidden files such as macOS's `._name` and the folder that it adds to archives."""
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))
    except OSError as error:
        raise FileError(folder, f"cannot be listed ({error.strerror}). Check its path and permissions.") from error
