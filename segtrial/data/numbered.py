"""Recognise masks that number their lesions 1, 2, 3, where the same number means nothing from scan to scan."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from segtrial.data.cases import Dataset
from segtrial.data.components import pieces_of
from segtrial.data.facts import CaseFacts, cached_mask
from segtrial.data.findings import Finding
from segtrial.data.geometry import bounding_box
from segtrial.data.labels import LabelEncoding
from segtrial.data.layers import holds
from segtrial.data.organs import difference, is_lesion_name, occurrences
from segtrial.data.undrawn import labels_of
from segtrial.storage.workspace import Workspace

_LEAST_MASKS, _MOST_INSPECTED = 3, 30
_MOSTLY = 0.75
_ALIKE_VOLUME = 4.0


def numbered_lesions(cases: Sequence[CaseFacts], dataset: Dataset, workspace: Workspace) -> Iterator[Finding]:
    """An error with the setting for each reading, unless the data or a setting says what the values are."""
    if dataset.chosen_labels or dataset.organs is not None:
        return
    whole = [(case, case.mask.counts) for case in cases if case.mask and not case.mask.partial]
    values = _may_be_numbers({value for _, counts in whole for value in counts}, dataset.label_names)
    held = {case.name: own for case, counts in whole if (own := [value for value in values if value in counts])}
    if not are_counted(list(held.values()), values):
        return
    several = [case for case in cases if held.get(case.name, [])[1:]]
    inspected = several[:_MOST_INSPECTED]
    if np.mean([_pieces(case, values, workspace) == len(held[case.name]) for case in inspected]) < _MOSTLY:
        return
    if sum(map(len, held.values())) == len(values) or _are_alike(cases, dataset, values, workspace):
        yield numbering_error(str(several[0].case.label), values)


def are_counted(held: Sequence[Sequence[int]], values: Sequence[int]) -> bool:
    """Whether masks that hold these sorted values count through all `values`, each anew or one after the other."""
    if len(held) < _LEAST_MASKS or len(set(map(len, held))) < 2:
        return False
    return sum(map(len, held)) == len(values) or bool(np.mean([own == values[: len(own)] for own in held]) >= _MOSTLY)


def numbering_error(file: str, values: Sequence[int]) -> Finding:
    apart = ", ".join(f"{name}: [{value}]" for name, value in zip(("first", "second", "third"), values, strict=False))
    return Finding(
        file=file,
        message=f"seems to number its lesions, as the other masks do. If all are of one kind, set "
        f"labels={{lesion: {list(values)}}}. If each value is a kind of its own, name them all, as in "
        f"labels={{{apart}}}.",
    )


def _may_be_numbers(values: set[int], names: Mapping[int, str] | None) -> list[int]:
    """All values if they have no names. Otherwise those of lesions whose names differ in a last number, as `GTV-2`."""
    if not names:
        return sorted(values)
    families = defaultdict(list)
    for value in values & names.keys():
        found = re.fullmatch(r"(.*?)[\W_]*(\d+)", names[value].casefold())
        # Ribs and vertebrae have numbers too, and those mean the same in every scan.
        if found and (is_lesion_name(found[1]) or found[1] == "segment"):
            families[found[1]].append((int(found[2]), value))
    largest = sorted(families.values(), key=len)[-1] if families else []
    return [value for _, value in sorted(largest)]


def _are_alike(cases: Sequence[CaseFacts], dataset: Dataset, values: Sequence[int], workspace: Workspace) -> bool:
    """An organ stays in its place, and is larger than a lesion beside it."""
    labels = LabelEncoding(tuple(label for label in labels_of(cases, dataset) if label.value in values))
    found = occurrences(cases, labels, workspace)
    if len(found[values[0]]) < _LEAST_MASKS or not difference(found[values[0]], named=False):
        return False
    volumes = [np.median([each.volume_ml for each in own]) for own in found.values() if own]
    return len(found) > 2 or max(volumes) < _ALIKE_VOLUME * min(volumes)


def _pieces(case: CaseFacts, values: Sequence[int], workspace: Workspace) -> int:
    inside = holds(cached_mask(case, workspace).layers, values)
    return int(pieces_of(inside[bounding_box(inside)]).max())
