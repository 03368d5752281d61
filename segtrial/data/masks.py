"""Read a case's mask with its unknown voxels, describe it, and keep it in the cache."""

import math
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from segtrial.data.ambiguous import is_on_few_slices, value_of_whole_slices
from segtrial.data.arrays import read_arrays
from segtrial.data.canvas import Canvas
from segtrial.data.cases import Case
from segtrial.data.findings import Finding
from segtrial.data.formats import DICOM, format_of, origin_of, read_volume, segments_module
from segtrial.data.geometry import bounding_box
from segtrial.data.layers import each_layer, holds, in_order_of_value, mapped, overlaps_in, top
from segtrial.data.partial import completed, drawn_slices
from segtrial.data.scans import read_mask, value_counts, voxel_hash
from segtrial.data.segments import read_segments
from segtrial.settings.types import Frozen
from segtrial.storage.records import atomic_write, digest
from segtrial.storage.workspace import Workspace

_CACHE_VERSION = 3


class Mask(NamedTuple):
    layers: np.ndarray
    """(x, y, z) whole numbers, with layers if structures overlap. They are 0 wherever they are unknown."""
    known: np.ndarray | None = None
    """(x, y, z) booleans. None if every voxel is known."""

    @property
    def values(self) -> np.ndarray:
        """(x, y, z), with the smallest structure on top of any others."""
        return top(self.layers)


class MaskFacts(Frozen):
    digest: str
    counts: dict[int, int]
    """The number of voxels that have each foreground value."""
    overlaps: tuple[tuple[tuple[int, ...], int], ...] = ()
    """Each combination of values that some voxels have at once, with the number of those."""
    few_slices: bool = False
    """It seems to be drawn on single slices, with empty ones between them that count as background."""
    fills_slices: int | None = None
    """A value that fills whole slices, as one that marks unknown voxels does."""
    known_fraction: float = 1.0
    """The fraction of its voxels that are known."""
    estimated_counts: dict[int, int] | None = None
    """If some voxels are unknown: `counts`, with unknown slices taken to be like their neighbours."""
    drawn: tuple[int, ...] | None = None
    """The only values that were drawn in it, so that its zeros may hide any other. None for all."""
    at_edge: tuple[int, ...] = ()
    """The values that touch the scan's edge."""
    mark: str = ""
    """See `mask_mark`."""
    predicted: bool = False
    """It is a prediction of segtrial's that nobody has corrected."""

    @property
    def partial(self) -> bool:
        return self.known_fraction < 1 or self.drawn is not None

    def covers(self, values: Sequence[int]) -> bool:
        """Whether all these values were drawn wherever they occur in the known voxels."""
        return self.drawn is None or set(values) <= set(self.drawn)


def read_case_mask(case: Case, canvas: Canvas) -> tuple[Mask, tuple[Finding, ...]]:
    """A labelled case's mask on the canvas, and warnings."""
    assert case.label is not None
    if case.is_reviewed:
        canvas = replace(canvas, is_strict=True)
    if case.segments is None:
        scan = read_mask(case.label, canvas, case.ignored)
        values, unknown, warnings = scan.voxels, scan.unknown, scan.warnings
    else:
        values, warnings = read_segments(case, canvas)
        unknown = holds(values, case.ignored) if case.ignored else None
    known = None if unknown is None else ~unknown
    if case.empty_slices_unknown:
        drawn = drawn_slices(
            top(values) if known is None else top(values) * known, canvas.grid.spacing, canvas.slice_axis
        )
        known = drawn if known is None else known & drawn
    if known is not None:
        values, known = mapped(partial(np.multiply, known), values), None if known.all() else known
    if case.drawn is not None and (others := sorted(set(value_counts(values)) - set(case.drawn))):
        message = f"holds {others}, which the case list does not name as drawn, so those voxels count as not drawn."
        warnings += (Finding(file=str(case.label), message=message),)
        values = mapped(lambda layer: layer * np.isin(layer, case.drawn or ()), values)
    if known is not None or case.drawn is not None:
        values = values.astype(np.min_scalar_type(int(values.max())), order="F")
    return Mask(values, known), warnings


def is_drawn_on(case: Case, canvas: Canvas) -> bool:
    """Whether a case has a mask that was drawn on the channel with this grid."""
    if case.label is None:
        return False
    file = case.segments[0].file if case.segments else case.label
    if not case.segments or case.segments[0].whole_file:
        return canvas.fit(read_volume(file).grids) is not None
    if format_of(file) is DICOM and canvas.series:
        return DICOM.module.refers_to(file, canvas.series)
    return (grid := segments_module(file).own_grid(file)) is not None and canvas.fit([grid]) is not None


def store_mask(case: Case, mask: Mask, spacing: Sequence[float], workspace: Workspace) -> MaskFacts:
    values, known = mask
    box = bounding_box(mask.values) or (slice(0, 0),) * 3
    arrays = {"values": values[box], "start": np.array([part.start for part in box])}
    hashed = voxel_hash(values)
    if known is not None:
        arrays["known"] = np.packbits(known.T)
        hashed = digest(hashed, voxel_hash(arrays["known"][:, None, None]))
    whole = completed(values, known, spacing)
    facts = MaskFacts(
        digest=hashed if case.drawn is None else digest(hashed, case.drawn),
        counts=value_counts(values),
        overlaps=tuple(overlaps_in(values).items()),
        few_slices=known is None and is_on_few_slices(mask.values, spacing),
        fills_slices=value_of_whole_slices(mask.values),
        known_fraction=1.0 if known is None else np.count_nonzero(known) / known.size,
        estimated_counts=None if known is None else value_counts(whole),
        drawn=case.drawn,
        at_edge=_at_edge(whole),
        mark=mask_mark(values),
        predicted=bool(case.label and case.label.is_file() and is_untouched_prediction(case.label, case.images[0])),
    )
    with atomic_write(_path(facts, workspace)) as file:
        np.savez_compressed(file, allow_pickle=False, **arrays)
    return facts


def is_stored(facts: MaskFacts, workspace: Workspace) -> bool:
    return zipfile.is_zipfile(_path(facts, workspace))


def stored_mask(facts: MaskFacts, shape: Sequence[int], workspace: Workspace) -> Mask:
    stored = read_arrays(_path(facts, workspace))
    part, start = stored["values"], stored["start"]
    values = np.zeros((*shape, *part.shape[3:]), part.dtype, order="F")
    values[tuple(slice(first, first + size) for first, size in zip(start, part.shape[:3], strict=True))] = part
    if "known" not in stored:
        return Mask(values)
    return Mask(values, np.unpackbits(stored["known"], count=math.prod(shape)).view(bool).reshape(shape, order="F"))


def mask_mark(mask: np.ndarray) -> str:
    """Hash a mask in a way that survives saving it again in any format. An empty mask gives "".

    The workspace remembers these hashes, or marks, to recognise predictions that nobody has corrected.
    """
    if (mask := in_order_of_value(mask)).ndim == 4:
        return digest([mask_mark(layer) for layer in each_layer(mask)])
    if (box := bounding_box(mask)) is None:
        return ""
    return digest(mask.shape, [part.start for part in box], voxel_hash(mask[box].astype(np.uint32)))


def empty_mark(case: str, shape: Sequence[int]) -> str:
    """Make the mark of an empty mask. Those are all alike, so only their cases' names tell them apart."""
    return digest("empty", case, shape)


def is_untouched_prediction(mask: Path, scan: Path | None = None) -> bool:
    """Whether segtrial predicted the mask and nobody has edited it since, by the signature in its header."""
    origin = origin_of(mask)
    if origin == "" and scan:
        # Version 0.1.0 named no model in its signatures. Phantoms name none either, but their scans are signed too.
        return origin_of(scan) is None
    return bool(origin)


def _at_edge(mask: np.ndarray) -> tuple[int, ...]:
    """The non-zero values on the faces of a mask. A single slice has only its four sides."""
    faces = [np.moveaxis(mask, axis, 0)[end] for axis in range(3) if mask.shape[axis] > 1 for end in (0, -1)]
    return tuple(sorted({value for face in faces for value in np.unique(face[face != 0]).tolist()}))


def _path(facts: MaskFacts, workspace: Workspace) -> Path:
    return workspace.cache / "masks" / f"{facts.digest}.v{_CACHE_VERSION}.npz"
