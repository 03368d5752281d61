"""What every format's reader returns and its writer takes, and the limits on size."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import nibabel as nib
import numpy as np
from isal import isal_zlib

from segtrial.data.geometry import Grid
from segtrial.data.layers import holds
from segtrial.errors import FileError
from segtrial.settings import Code
from segtrial.settings.types import Frozen
from segtrial.storage.records import digest
from segtrial.text import format_size, quoted

MAX_VOXELS = 2**31
"""The limit for all channels together. A whole-body CT of 1024x1024x2000 fits."""
MAX_SIDE = 8192
MAX_CHANNELS = 64
AGAIN = "Copy or export it again."
SIGNATURE = "written by segtrial"
LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
"""Turns DICOM's and ITK's world coordinates (left, back, head) into RAS, and back."""


@dataclass(frozen=True)
class Series:
    """The DICOM series that a volume was read from."""

    uid: str
    frame_of_reference: str
    files: tuple[Path, ...]
    frames: tuple[int | None, ...]
    """Each slice's file, and its number in that file if it is an enhanced image."""
    positions: np.ndarray
    """(slices, 3) RAS millimetres of each slice's first voxel. Unlike those of the grid, they may be uneven."""


@dataclass(frozen=True)
class Volume:
    """A file's voxels as (i, j, k, channels) in the order of storage, with scaling applied."""

    source: Path
    voxels: np.ndarray
    grid: Grid
    header: nib.Nifti1Header
    """A NIfTI file's own. For other formats, one that states the grid."""
    warnings: tuple[str, ...]
    other_grids: tuple[Grid, ...] = ()
    """Where other programs take the same voxels to lie, if the header leaves room for that."""
    series: Series | None = None
    modality: str = ""
    """As DICOM states it."""

    @property
    def grids(self) -> tuple[Grid, ...]:
        return (self.grid, *self.other_grids)

    @property
    def is_placeholder(self) -> bool:
        """Whether its header is what programs write when they are given no geometry."""
        if not self.header["qform_code"] and not self.header["sform_code"]:
            return True
        axes, origin = np.abs(self.grid.affine[:3, :3]), np.abs(self.grid.affine[:3, 3])
        return not self.series and np.allclose(axes, np.eye(3)) and any(np.allclose(origin, each) for each in (0, 1))


class NotOneVolume(FileError):
    """A DICOM series is intact, but its slices do not form one stack."""


class NamedSegments(NamedTuple):
    """What a file's header says of its segments."""

    values: dict[str, int]
    """The file's own value for each name."""
    notes: list[str]
    """What was left out or united, in sentences whose subject is the file."""

    @classmethod
    def of(cls, listed: Sequence[tuple[str, int]], notes: Sequence[str] = ()) -> "NamedSegments":
        twice = [name for name, count in Counter(name for name, _ in listed).items() if count > 1]
        united = [f"has several segments named {quoted(twice)}, which were united."] if twice else []
        return cls(dict(listed), [*notes, *united])


class Coding(Frozen):
    """What DICOM can say of a mask's labels besides their names."""

    codes: dict[int, Code] = {}
    organs: tuple[int, ...] = ()
    """Both go by the labels' values."""


@dataclass(frozen=True)
class Output:
    """(i, j, k) or (i, j, k, classes) voxels to be written on the grid of a scan, in its order of storage."""

    voxels: np.ndarray
    header: nib.Nifti1Header
    origin: str = ""
    """Up to 50 ASCII characters that say what made the file."""
    names: Mapping[int, str] = field(default_factory=dict)
    """The name of each of the mask's values."""
    series: Series | None = None
    edited: bool = False
    """A person changed the prediction that `origin` names."""
    layers: np.ndarray | None = None
    """The whole mask, of which `voxels` is the first layer, for a format in which structures can overlap."""
    coding: Coding = field(default_factory=Coding)
    wholes: Mapping[int, Sequence[int]] = field(default_factory=dict)
    """For a value whose segment is a region, all that region's values."""

    @property
    def has_overlaps(self) -> bool:
        return self.layers is not None or bool(self.wholes)

    def of(self, value: int) -> np.ndarray:
        """(i, j, k) booleans: the whole structure of this value."""
        return holds(self.voxels if self.layers is None else self.layers, self.wholes.get(value, [value]))


class Signature(NamedTuple):
    """What a file's header says of how segtrial made it."""

    origin: str
    is_intact: bool
    """Nobody has edited the file since."""


def header_of(grid: Grid) -> nib.Nifti1Header:
    header = nib.Nifti1Header()
    header.set_data_shape(grid.shape)
    header.set_xyzt_units("mm")
    header.set_qform(grid.affine, "scanner")
    header.set_sform(grid.affine, "scanner")
    return header


def checked_shape(stated: Sequence[int], path: Path) -> tuple[int, ...]:
    """The shape that a header states as (i, j, k, channels), if it is within the limits."""
    if len(stated) < 2 or min(stated) < 1:
        raise FileError(path, f"has shape {format_size(stated)}, which is not an image. {AGAIN}")
    if math.prod(stated) > MAX_VOXELS or max(stated) > MAX_SIDE:
        raise FileError(
            path,
            f"claims {format_size(stated)} voxels; the limits are {MAX_SIDE} along an axis and {MAX_VOXELS:,} in all. "
            "Crop or downsample it, or export it again if the header is wrong.",
        )
    channels = math.prod(stated[3:])
    if channels > MAX_CHANNELS or sum(size > 1 for size in stated[3:]) > 1:
        raise FileError(
            path,
            f"has shape {format_size(stated)}; expected three axes and at most {MAX_CHANNELS} channels. "
            "Save the volume to segment on its own.",
        )
    return (*(*stated, 1)[:3], channels)


def usable(affine: np.ndarray) -> np.ndarray:
    if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
        raise ValueError("singular affine")
    return affine


def signed(voxels: np.ndarray, origin: str = "", edited: bool = False) -> str:
    """Make the signature for a file's header, which holds a checksum of the voxels and then the origin.

    The checksum shows whether a mask was edited, since a viewer keeps the header when it saves a correction.
    """
    checksum = "reviewed" if edited else f"{isal_zlib.crc32(voxels.ravel('F').view(np.uint8).data):08x}"
    return f"{SIGNATURE} {checksum} {origin}".strip()


def signature_in(text: str, voxels: np.ndarray) -> Signature | None:
    """Read what `signed` made. None if segtrial did not write the text."""
    if not text.startswith(SIGNATURE):
        return None
    origin = text.removeprefix(SIGNATURE).strip().partition(" ")[2]
    return Signature(origin, is_intact=text.startswith(signed(voxels)))


def dicom_text(name: str) -> str:
    """DICOM allows a name 64 bytes, and takes a backslash for the start of another value."""
    return " ".join(name.replace("\\", "/").split()).encode()[:64].decode(errors="ignore").strip()


def names_checksum(names: Iterable[str]) -> str:
    """Hash the segments' names in their order, so that an edit of the names alone shows too."""
    return digest(list(names))
