"""Facts about a case's image and mask. They are cached by the files' paths, sizes and modification times."""

import math
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from segtrial.config import Frozen
from segtrial.data.arrays import read_arrays
from segtrial.data.cases import Case
from segtrial.data.formats.nifti import voxel_file
from segtrial.data.geometry import bounding_box
from segtrial.data.intensity import Intensity, describe
from segtrial.data.scans import Finding, Scan, read_image, read_mask, value_counts
from segtrial.errors import FileError, InputError
from segtrial.storage import Stored, atomic_write, digest
from segtrial.workspace import Workspace


class ImageFacts(Frozen):
    voxels: str
    """A hash of the voxels alone, which finds duplicates."""
    digest: str
    """A hash of the voxels and the spacing."""
    shape: tuple[int, ...]
    spacing: tuple[float, ...]
    channels: tuple[Intensity, ...]


class MaskFacts(Frozen):
    digest: str
    counts: dict[int, int]
    """The number of voxels that have each foreground value."""


class CaseFacts(Stored):
    VERSION = 1

    case: Case
    image: ImageFacts
    mask: MaskFacts | None
    warnings: tuple[Finding, ...]

    @property
    def name(self) -> str:
        return self.case.name

    def without_mask(self) -> "CaseFacts":
        return self.model_copy(update={"case": self.case.model_copy(update={"label": None}), "mask": None})


def image_facts(scan: Scan, hashed: bool = True) -> ImageFacts:
    """Describe an image. Prediction caches nothing, so it saves time with `hashed=False`."""
    voxels = scan.voxel_hash() if hashed else ""
    # Five digits hide the rounding of float32 affines, so that saving a scan again does not change its digest.
    spacing = tuple(float(f"{size:.5g}") for size in scan.grid.spacing)
    return ImageFacts(
        voxels=voxels,
        digest=digest(voxels, spacing),
        shape=scan.grid.shape,
        spacing=spacing,
        channels=describe(scan.voxels),
    )


def case_facts(case: Case, workspace: Workspace) -> CaseFacts | list[Finding]:
    """The facts of a valid case, or the errors of a bad one. Errors are not cached."""
    path = workspace.cache / "facts" / f"{digest(case, file_states(case))}.json"
    # A damaged entry of the cache is made again.
    with suppress(FileNotFoundError, FileError):
        facts = CaseFacts.read(path)
        if facts.mask is None or zipfile.is_zipfile(_mask_path(facts.mask, workspace)):
            return facts
    errors, image, mask = [], None, None
    try:
        image = read_image(case.images)
    except FileError as error:
        errors.append(Finding.of(error))
    try:
        mask = read_mask(case.label, like=image) if case.label else None
    except FileError as error:
        errors.append(Finding.of(error))
    if errors or image is None:
        return errors
    facts = CaseFacts(
        case=case,
        image=image_facts(image),
        mask=_store_mask(mask, workspace) if mask else None,
        warnings=image.warnings + (mask.warnings if mask else ()),
    )
    facts.write(path)
    return facts


def volume_ml(case: CaseFacts, values: Sequence[int]) -> float:
    """Of the voxels that have one of these mask values."""
    counts = case.mask.counts if case.mask else {}
    return sum(counts.get(value, 0) for value in values) * math.prod(case.image.spacing) / 1000


def file_states(case: Case) -> list[tuple[int, int]]:
    """Size and modification time in nanoseconds of each of the case's files that exists."""
    states = []
    for path in filter(None, (*case.images, case.label)):
        for file in dict.fromkeys((path, voxel_file(path))):
            with suppress(OSError):
                state = file.stat()
                states.append((state.st_size, state.st_mtime_ns))
    return states


def load_mask(facts: CaseFacts, workspace: Workspace) -> np.ndarray:
    """A labelled case's mask values as (x, y, z) on its original grid, from the cache."""
    assert facts.mask is not None
    if not (path := _mask_path(facts.mask, workspace)).exists():
        # `clean` may run between two library calls.
        again = case_facts(facts.case, workspace)
        if not isinstance(again, CaseFacts) or again.mask != facts.mask:
            raise InputError(f"The files of case {facts.name} changed after they were checked. Prepare the data again.")
    stored = read_arrays(path)
    values, start = stored["values"], stored["start"]
    mask = np.zeros(facts.image.shape, values.dtype, order="F")
    mask[tuple(slice(first, first + size) for first, size in zip(start, values.shape, strict=True))] = values
    return mask


def _store_mask(mask: Scan, workspace: Workspace) -> MaskFacts:
    facts = MaskFacts(digest=mask.voxel_hash(), counts=value_counts(mask.voxels))
    box = bounding_box(mask.voxels) or (slice(0, 0),) * 3
    with atomic_write(_mask_path(facts, workspace)) as file:
        np.savez_compressed(file, values=mask.voxels[box], start=[part.start for part in box])
    return facts


def _mask_path(facts: MaskFacts, workspace: Workspace) -> Path:
    return workspace.cache / "masks" / f"{facts.digest}.v{CaseFacts.VERSION}.npz"
