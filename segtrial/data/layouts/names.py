"""The names of cases: that of the scan's file, with as many of its folders as it takes to tell them apart."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from os.path import commonpath

from segtrial.data.layouts.walk import Item


def case_names(cases: Sequence[Sequence[Item]]) -> list[str]:
    """For the scans of each case. Two cases get one name only if they have the same folders too."""
    parts, alike = [_parts(scans) for scans in cases], defaultdict(list)
    counts = Counter(parts)
    parts = [own if counts[own] == 1 else _parts(scans[:1]) for own, scans in zip(parts, cases, strict=True)]
    for own in parts:
        alike[own[-1]].append(own)
    depths = {}
    for stem, group in alike.items():
        distinct, depth = len(set(group)), 1
        while len({own[-depth:] for own in group}) < distinct:
            depth += 1
        depths[stem] = depth
    return ["_".join(own[-depths[own[-1]] :]) for own in parts]


def _parts(scans: Sequence[Item]) -> tuple[str, ...]:
    """The folders and the start of the name that a case's channels share."""
    columns = zip(*(scan.folders for scan in scans), strict=False)
    folders, stems = tuple(names[0] for names in columns if len(set(names)) == 1), {scan.stem for scan in scans}
    if len(stems) == 1:
        return (*folders, scans[0].stem)
    shared = re.match(r"(.*[^\W_])[\W_]", commonpath(list(stems)), re.DOTALL)
    return (*folders, shared[1]) if shared else folders or (scans[0].stem,)
