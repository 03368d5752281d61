"""Facts about a case's image and mask. They are cached by the files' paths, sizes and modification times."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from segtrial.data.cases import Case
from segtrial.data.findings import Finding, LeftOut
from segtrial.data.formats import files_of
from segtrial.data.formats.volume import NotOneVolume
from segtrial.data.geometry import Grid
from segtrial.data.intensity import Intensity, describe
from segtrial.data.labels import LabelEncoding
from segtrial.data.masks import Mask, MaskFacts, is_drawn_on, is_stored, read_case_mask, store_mask, stored_mask
from segtrial.data.scans import Scan, read_image, read_mask, voxel_hash
from segtrial.errors import FileError, InputError
from segtrial.settings.types import Frozen
from segtrial.storage.records import Stored, digest, same_values
from segtrial.storage.workspace import Workspace


class ImageFacts(Frozen):
    voxels: str
    """A hash of the voxels alone, which finds duplicates."""
    digest: str
    """A hash of the voxels and the spacing."""
    shape: tuple[int, ...]
    spacing: tuple[float, ...]
    channels: tuple[Intensity, ...]
    affine: tuple[tuple[float, ...], ...] = ()
    """4x4, from voxels in RAS order to world millimetres. Format 1 did not keep it."""

    @property
    def grid(self) -> Grid:
        return Grid(self.shape, np.array(self.affine))


def without_segment_order(case: dict[str, Any]) -> dict[str, Any]:
    """Migrate a `Case` of format 2, whose segments could be drawn over each other."""
    return {name: value for name, value in case.items() if name != "may_overlap"}


class CaseFacts(Stored):
    VERSION = 3
    MIGRATIONS = {1: same_values, 2: lambda old: old | {"case": without_segment_order(old["case"])}}

    case: Case
    image: ImageFacts
    mask: MaskFacts | None
    warnings: tuple[Finding, ...]

    @property
    def name(self) -> str:
        return self.case.name

    @property
    def is_reference(self) -> bool:
        """Whether a model may be scored against its mask."""
        return self.mask is not None and not self.mask.predicted and not self.case.is_reviewed

    def without_mask(self) -> "CaseFacts":
        case = self.case.model_copy(update={"label": None, "segments": None})
        return self.model_copy(update={"case": case, "mask": None})


def image_facts(scan: Scan, hashed: bool = True) -> ImageFacts:
    """Describe an image. Prediction caches nothing, so it saves time with `hashed=False`."""
    voxels = voxel_hash(scan.voxels) if hashed else ""
    # Five digits hide the rounding of float32 affines, so that saving a scan again does not change its digest.
    spacing = tuple(float(f"{size:.5g}") for size in scan.grid.spacing)
    return ImageFacts(
        voxels=voxels,
        digest=digest(voxels, spacing),
        shape=scan.grid.shape,
        spacing=spacing,
        channels=describe(scan.voxels, scan.modalities),
        affine=scan.grid.affine.tolist(),
    )


def case_facts(case: Case, workspace: Workspace) -> CaseFacts | list[Finding]:
    """The facts of a valid case, or the errors of a bad one. Errors are not cached."""
    # A case's name and subject may change while its files stay the same.
    files = case.model_dump(exclude={"name", "subject", "channels", "predicted_labels", "related"})
    path = (
        workspace.cache
        / "facts"
        / f"{digest(CaseFacts.VERSION, list(ImageFacts.model_fields), files, file_states(case))}.json"
    )
    # A damaged entry of the cache is made again.
    with suppress(FileNotFoundError, FileError):
        facts = CaseFacts.read(path)
        if facts.mask is None or is_stored(facts.mask, workspace):
            return facts.model_copy(update={"case": case})
    try:
        image = read_image(case.images, partial(is_drawn_on, case))
    except FileError as error:
        if isinstance(error, NotOneVolume) and not case.label:
            return [LeftOut(file=error.file, message=f"{error.message} It has no mask, and was left out.")]
        return [Finding.of(error), *_mask_errors(case)]
    try:
        mask, warnings = read_case_mask(case, image.canvas) if case.label else (None, ())
    except FileError as error:
        return [Finding.of(error)]
    facts = CaseFacts(
        case=case,
        image=image_facts(image),
        mask=None if mask is None else store_mask(case, mask, image.grid.spacing, workspace),
        warnings=image.warnings + warnings,
    )
    facts.write(path)
    return facts


def read_again(case: CaseFacts) -> Scan:
    """A surveyed case's image, on the grid that it had then."""
    return read_image(case.case.images, lambda canvas: canvas.grid.affine.tolist() == case.image.grid.affine.tolist())


def _mask_errors(case: Case) -> list[Finding]:
    """Return the errors of a mask that can be found without its image."""
    try:
        if case.label and case.segments is None:
            read_mask(case.label, ignored=case.ignored)
    except FileError as error:
        return [Finding.of(error)]
    return []


def volume_ml(case: CaseFacts, values: Sequence[int]) -> float:
    """The volume in ml of the voxels with one of these mask values. It is an estimate if some slices are unknown."""
    counts = (case.mask.estimated_counts or case.mask.counts) if case.mask else {}
    return sum(counts.get(value, 0) for value in values) * math.prod(case.image.spacing) / 1000


def undrawn_classes(case: CaseFacts, labels: LabelEncoding) -> np.ndarray:
    """Say for each class, background first, whether it was not drawn, and so may lie in the mask's background."""
    undrawn = {label.value for label in labels if case.mask and not case.mask.covers(label.values)}
    return np.array([bool(own) and undrawn.issuperset(own) for own in labels.members])


def file_states(case: Case) -> list[tuple[int, int]]:
    """Size and modification time in nanoseconds of each of the case's files that exists."""
    paths = filter(None, (*case.images, case.label, *(each.file for each in case.segments or ())))
    states = []
    for path in dict.fromkeys(paths):
        with suppress(OSError, FileError):
            states += [(state.st_size, state.st_mtime_ns) for state in map(Path.stat, files_of(path))]
    return states


def cached_mask(facts: CaseFacts, workspace: Workspace) -> Mask:
    """A labelled case's mask on its original grid."""
    assert facts.mask is not None
    if not is_stored(facts.mask, workspace):
        # `clean` may run between two library calls.
        again = case_facts(facts.case, workspace)
        if not isinstance(again, CaseFacts) or not again.mask or again.mask.digest != facts.mask.digest:
            raise InputError(f"The files of case {facts.name} changed after they were checked. Prepare the data again.")
    return stored_mask(facts.mask, facts.image.shape, workspace)
