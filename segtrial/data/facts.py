"""Facts about a case's image and mask. They are cached by the files' paths, sizes and modification times."""

import itertools
import math
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from segtrial.config import Frozen
from segtrial.data.arrays import read_arrays
from segtrial.data.cases import Case
from segtrial.data.findings import Finding
from segtrial.data.formats import files_of
from segtrial.data.geometry import bounding_box
from segtrial.data.intensity import Intensity, describe
from segtrial.data.scans import Scan, read_image, read_mask, value_counts, voxel_hash
from segtrial.data.segments import read_case_mask
from segtrial.errors import FileError, InputError
from segtrial.storage import Stored, atomic_write, digest, same_values
from segtrial.workspace import Workspace

_FLAT = 8
"""No structure that is this many slices wide lies in one slice."""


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
    few_slices: bool = False
    """It seems to be drawn on single slices, with empty ones between them."""


class CaseFacts(Stored):
    VERSION = 2
    MIGRATIONS = {1: same_values}

    case: Case
    image: ImageFacts
    mask: MaskFacts | None
    warnings: tuple[Finding, ...]

    @property
    def name(self) -> str:
        return self.case.name

    def without_mask(self) -> "CaseFacts":
        case = self.case.model_copy(update={"label": None, "segments": None})
        return self.model_copy(update={"case": case, "mask": None})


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
    # A case's name and subject may change while its files stay the same.
    files = case.model_dump(exclude={"name", "subject"})
    path = workspace.cache / "facts" / f"{digest(CaseFacts.VERSION, files, file_states(case))}.json"
    # A damaged entry of the cache is made again.
    with suppress(FileNotFoundError, FileError):
        facts = CaseFacts.read(path)
        if facts.mask is None or zipfile.is_zipfile(_mask_path(facts.mask, workspace)):
            return facts.model_copy(update={"case": case})
    try:
        image = read_image(case.images)
    except FileError as error:
        return [Finding.of(error), *_faults_of_mask(case)]
    try:
        mask, warnings = read_case_mask(case, image.canvas) if case.label else (None, ())
    except FileError as error:
        return [Finding.of(error)]
    facts = CaseFacts(
        case=case,
        image=image_facts(image),
        mask=None if mask is None else _store_mask(mask, image.grid.spacing, workspace),
        warnings=image.warnings + warnings,
    )
    facts.write(path)
    return facts


def _faults_of_mask(case: Case) -> list[Finding]:
    """Those that show without its image."""
    try:
        if case.label and case.segments is None:
            read_mask(case.label)
    except FileError as error:
        return [Finding.of(error)]
    return []


def volume_ml(case: CaseFacts, values: Sequence[int]) -> float:
    """Of the voxels that have one of these mask values."""
    counts = case.mask.counts if case.mask else {}
    return sum(counts.get(value, 0) for value in values) * math.prod(case.image.spacing) / 1000


def file_states(case: Case) -> list[tuple[int, int]]:
    """Size and modification time in nanoseconds of each of the case's files that exists."""
    states = []
    for path in dict.fromkeys(filter(None, (*case.images, case.label, *(each.file for each in case.segments or ())))):
        with suppress(OSError, FileError):
            states += [(state.st_size, state.st_mtime_ns) for state in map(Path.stat, files_of(path))]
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


def _store_mask(mask: np.ndarray, spacing: Sequence[float], workspace: Workspace) -> MaskFacts:
    box = bounding_box(mask) or (slice(0, 0),) * 3
    few = any(_on_few_slices(mask[box], spacing, axis) for axis in range(3) if mask.shape[axis] > 3)
    facts = MaskFacts(digest=voxel_hash(mask), counts=value_counts(mask), few_slices=few)
    with atomic_write(_mask_path(facts, workspace)) as file:
        np.savez_compressed(file, values=mask[box], start=[part.start for part in box])
    return facts


def _on_few_slices(drawn: np.ndarray, spacing: Sequence[float], axis: int) -> bool:
    """Whether a mask, cut to its foreground, is a flat sheet, or one structure in slices that do not touch."""
    slices = np.moveaxis(drawn != 0, axis, 0)
    used = np.flatnonzero(slices.any(axis=(1, 2)))
    if len(used) == 1:
        return bool(np.delete(np.multiply(drawn.shape, spacing), axis).min() > _FLAT * spacing[axis])
    if not len(used) or np.mean(np.diff(used) > 1) < 0.7:
        return False
    return bool(np.mean([(slices[one] & slices[other]).any() for one, other in itertools.pairwise(used)]) > 0.7)


def _mask_path(facts: MaskFacts, workspace: Workspace) -> Path:
    return workspace.cache / "masks" / f"{facts.digest}.v{CaseFacts.VERSION}.npz"
