"""Recognise masks that number their lesions 1, 2, 3, where the same number means nothing from scan to scan."""

from collections.abc import Iterator, Sequence

import numpy as np

from segtrial.data.cases import Dataset
from segtrial.data.components import pieces_of
from segtrial.data.facts import CaseFacts, cached_mask
from segtrial.data.findings import Finding
from segtrial.data.geometry import bounding_box
from segtrial.data.organs import difference, occurrences
from segtrial.data.undrawn import labels_of
from segtrial.storage.workspace import Workspace

_LEAST_MASKS, _MOST_INSPECTED = 3, 30
_MOSTLY = 0.75
_ALIKE_VOLUME = 4.0


def numbered_lesions(cases: Sequence[CaseFacts], dataset: Dataset, workspace: Workspace) -> Iterator[Finding]:
    """An error with the setting for each reading, unless the data or a setting says what the values are."""
    if dataset.label_names or dataset.chosen_labels or dataset.organs is not None:
        return
    held = {
        case.name: sorted(case.mask.counts)
        for case in cases
        if case.mask and case.mask.counts and not case.mask.partial
    }
    counted = [values == list(range(1, len(values) + 1)) for values in held.values()]
    if len(held) < _LEAST_MASKS or np.mean(counted) < _MOSTLY or len({len(values) for values in held.values()}) < 2:
        return
    several = [case for case in cases if held.get(case.name, [])[1:]]
    if np.mean([_pieces(case, workspace) == len(held[case.name]) for case in several[:_MOST_INSPECTED]]) < _MOSTLY:
        return
    found = occurrences(cases, labels_of(cases, dataset), workspace)
    # An organ stays in its place, and is larger than a lesion beside it.
    if len(found.get(1, ())) < _LEAST_MASKS or not difference(found[1], named=False):
        return
    volumes = [np.median([each.volume_ml for each in own]) for own in found.values()]
    if len(found) > 2 or max(volumes) < _ALIKE_VOLUME * min(volumes):
        apart = ", ".join(
            f"{name}: [{value}]" for name, value in zip(("first", "second", "third"), found, strict=False)
        )
        yield Finding(
            file=str(several[0].case.label),
            message=f"seems to number its lesions, as the other masks do. If all are of one kind, set "
            f"labels={{lesion: {list(found)}}}. If each value is a kind of its own, name them all, as in "
            f"labels={{{apart}}}.",
        )


def _pieces(case: CaseFacts, workspace: Workspace) -> int:
    values = cached_mask(case, workspace).values
    return int(pieces_of(values[bounding_box(values)] > 0).max())
