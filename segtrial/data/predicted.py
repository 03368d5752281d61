"""Recognise masks that came from segtrial's own predictions.

One that nobody corrected may be learned from, but is never a reference. A predicted file says so in its header. A
viewer may drop that when it saves, so the workspace also remembers a trace of each prediction.
"""

import zlib
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np

from segtrial.data.facts import CaseFacts, cached_mask
from segtrial.data.geometry import bounding_box
from segtrial.data.layers import in_order_of_value, top
from segtrial.data.masks import empty_mark, mask_mark
from segtrial.settings.types import Frozen
from segtrial.storage.records import atomic_write
from segtrial.storage.workspace import Workspace

_MOST_SLICES = 48
_KEPT_FRACTION = 0.25
"""Nobody draws this many of a prediction's slices voxel for voxel without having started from it."""


class Trace(Frozen):
    """Hashes by which a mask, and an edited copy of it, are recognised in any format."""

    mark: str
    """See `mask_mark`."""
    slices: tuple[str, ...] = ()
    """A hash for each of its largest cross-sections of one label."""

    @classmethod
    def of(cls, case: str, mask: np.ndarray) -> Self:
        return cls(mark=mark_of(case, mask), slices=tuple(_slice_hashes(mask)[:_MOST_SLICES]))


def mark_of(case: str, mask: np.ndarray) -> str:
    return mask_mark(mask) or empty_mark(case, mask.shape[:3])


def remember_predictions(traces: Iterable[Trace], workspace: Workspace) -> None:
    """Record the traces, if the workspace exists. A prediction does not create one."""
    if workspace.marker.exists():
        for trace in traces:
            if not (path := workspace.predicted / trace.mark).exists():
                with atomic_write(path) as file:
                    file.write(" ".join(trace.slices).encode())


def with_prediction_noted(case: CaseFacts, workspace: Workspace) -> CaseFacts:
    if not (case.mask and case.case.label):
        return case
    if not (path := workspace.predicted / (case.mask.mark or empty_mark(case.name, case.image.shape))).exists():
        return case
    # A mask that is older than the prediction is no copy of it. The model has then drawn it perfectly.
    if case.case.label.stat().st_mtime_ns < path.stat().st_mtime_ns:
        return case
    return case.model_copy(update={"mask": case.mask.model_copy(update={"predicted": True})})


def drawn_independently(cases: Sequence[CaseFacts], workspace: Workspace) -> list[CaseFacts]:
    """Leave out the cases whose masks are edited copies of earlier predictions, since those favour their model."""
    predictions = [(path.stat().st_mtime_ns, path.read_text().split()) for path in workspace.predicted.glob("[!.]*")]

    def is_copy(case: CaseFacts) -> bool:
        assert case.case.label is not None
        saved = case.case.label.stat().st_mtime_ns
        earlier = [slices for made, slices in predictions if slices and made <= saved]
        own = set(_slice_hashes(cached_mask(case, workspace).layers)) if earlier else set()
        return any(len(own.intersection(slices)) >= _KEPT_FRACTION * len(slices) for slices in earlier)

    return [case for case in cases if not is_copy(case)]


def _slice_hashes(mask: np.ndarray) -> list[str]:
    """Hash where each value of a mask lies in each axial slice. The largest cross-sections come first."""
    if (box := bounding_box(mask := top(in_order_of_value(mask)))) is None:
        return []
    found = []
    for z in range(box[2].start, box[2].stop):
        plane = mask[box[0], box[1], z].T
        y, x = np.nonzero(plane)
        values, places = plane[y, x], (y + box[1].start) * mask.shape[0] + x + box[0].start
        for value in np.unique(values):
            own = places[values == value]
            content = np.concatenate([mask.shape, [z, value], own]).astype(np.int64)
            found.append((len(own), f"{zlib.crc32(content.data):08x}{len(own):x}"))
    return [text for _, text in sorted(found, reverse=True)]
