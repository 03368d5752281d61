"""Name each case after its scan's file, with as many of its folders as it takes to tell the cases apart."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from segtrial.data.layouts.walk import Item
from segtrial.data.layouts.words import folder_role


def case_names(cases: Sequence[Sequence[Item]]) -> list[str]:
    """Name each case, given its scans. Two cases get the same name only if their folders are the same too."""
    full = [_parts(scans) for scans in cases]
    short = [(*(name for name in own[:-1] if not folder_role(name)), own[-1]) for own in full]
    counts, alike = Counter(short), defaultdict(list)
    # Folders such as `images` are left out, unless only they differ.
    parts = [own if counts[own] == 1 else _parts(scans[:1]) for own, scans in zip(short, cases, strict=True)]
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
    pieces = zip(*(re.findall(r"[\W_]*[^\W_]+", stem) for stem in stems), strict=False)
    shared = "".join(own[0] for own in itertools.takewhile(lambda own: len(set(own)) == 1, pieces))
    return (*folders, shared) if shared else folders or (scans[0].stem,)
