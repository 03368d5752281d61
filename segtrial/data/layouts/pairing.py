"""Find the rule by which the names of masks and scans belong together.

Paths become lists of words, without those that only say "scan" or "mask". Then, with `case 7` as the case:

    scan `case 7`       mask `case 7`          a pair
    scans `case 7 t1`   mask `case 7`          a file for each channel
    scan `case 7`       masks `case 7 liver`   a file for each structure

Each of a few ways to spell the paths is tried, and the one that places the most masks wins.
"""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from segtrial.data.cases import Case, Segment
from segtrial.data.layouts.walk import Item, with_numbered_channels
from segtrial.data.layouts.words import IMAGE, MASK, SEQUENCE, folder_role, folder_split, words

Words = tuple[str, ...]
_MOST_CHANNELS = 16


@dataclass
class Group:
    """The files of one case."""

    scans: list[Item]
    mask: Item | None = None
    structures: dict[str, Item] = field(default_factory=dict)

    def files(self) -> tuple[Path, ...]:
        return tuple(file for scan in self.scans for file in scan.files)

    def masks(self) -> list[Item]:
        return [self.mask] if self.mask else list(self.structures.values())

    def case(self, name: str) -> Case:
        own = [Segment(file=mask.path, name=each, value=0, whole_file=True) for each, mask in self.structures.items()]
        label = self.masks()[0].path if self.masks() else None
        return Case(name=name, images=self.files(), label=label, segments=tuple(own) or None)


@dataclass
class Pairing:
    groups: list[Group]
    orphans: list[Item] = field(default_factory=list)
    """Masks that belong to no scan."""
    spare: list[Item] = field(default_factory=list)
    """Further files of cases that are complete without them."""
    channels: tuple[Words, ...] = ()

    @property
    def merit(self) -> tuple[int, int]:
        """How many masks are placed, and in how many cases."""
        counts = [len(group.masks()) for group in self.groups]
        return sum(counts), sum(map(bool, counts))


def pair(scans: Sequence[Item], masks: Sequence[Item], fixed: Sequence[Item] = ()) -> Pairing:
    """`fixed` are scans whose channels are known."""
    numbered = [*with_numbered_channels(scans, (mask.stem for mask in masks)), *fixed]
    best = _by_same_name(numbered, masks)
    for items, spell in itertools.product((numbered, [*scans, *fixed]), (_whole_path, _stem_only, _folders_last)):
        if best.merit < (len(masks), len(masks)):
            best = max(best, _by_words(items, masks, spell), key=lambda found: found.merit)
    return best


def pair_channels(scans: Sequence[Item], count: int) -> list[list[Item]]:
    """Without masks: the scans in groups of `count` whose names end alike. A scan in no such group stays alone."""
    best: list[list[Item]] = []
    for spell, length in itertools.product((_whole_path, _folders_last), (1, 2, 3)):
        groups: dict[Words, dict[Words, Item]] = defaultdict(dict)
        for scan in scans:
            groups[spell(scan)[:-length]][spell(scan)[-length:]] = scan
        # Numbers at the end count cases, unless they are nnU-Net's.
        full = [each for each in groups.values() if len(each) == count and not all(e[-1].isdecimal() for e in each)]
        usual = _commonest([tuple(sorted(each)) for each in full])
        found = [[each[end] for end in usual] for each in full if tuple(sorted(each)) == usual]
        best = max(best, found, key=len)
    grouped = {scan for group in best for scan in group}
    return best + [[scan] for scan in scans if scan not in grouped]


def _by_same_name(scans: Sequence[Item], masks: Sequence[Item]) -> Pairing:
    groups, named = [Group([scan]) for scan in scans], defaultdict(list)
    for group in groups:
        named[group.scans[0].stem].append(group)
        named[_place(group.scans[0])].append(group)
    counts = Counter(key for mask in masks for key in (_place(mask), mask.stem))
    found = Pairing(groups)
    for mask in masks:
        fits = [named[key][0] for key in (_place(mask), mask.stem) if len(named[key]) == 1 == counts[key]]
        if fits and not fits[0].mask:
            fits[0].mask = mask
        else:
            found.orphans.append(mask)
    return found


def _by_words(scans: Sequence[Item], masks: Sequence[Item], spell: Callable[[Item], Words]) -> Pairing:
    scan_words, mask_words = _without_affixes([*map(spell, scans)], [*map(spell, masks)])
    if len(set(scan_words)) < len(scans):
        return Pairing([], list(masks))
    by_words, masks_at = dict(zip(scan_words, scans, strict=True)), defaultdict(list)
    for own, mask in zip(mask_words, masks, strict=True):
        masks_at[own].append(mask)
    # A scan with a mask of its own is no channel of another case.
    under: dict[Words, dict[Words, Item]] = defaultdict(dict)
    for own, scan in by_words.items():
        for length in [len(own)] if own in masks_at else range(len(own) + 1):
            under[own[:length]][own[length:]] = scan

    structures: dict[Words, dict[Words, Item]] = defaultdict(dict)
    plain, found = {}, Pairing([])
    for own, (mask, *twins) in masks_at.items():
        case = next(own[:length] for length in range(len(own), -1, -1) if own[:length] in under or not length)
        if twins or not _is_a_case(under[case], whole_name=case == own):
            found.orphans += [mask, *twins]
        elif case == own:
            plain[case] = mask
        else:
            structures[case][own[len(case) :]] = mask
    kinds = {rest for each in structures.values() for rest in each}
    if len(kinds) == 1 and not plain:
        plain, structures = {case: each.popitem()[1] for case, each in structures.items()}, defaultdict(dict)
    for case in list(structures):
        if case in plain:
            found.spare += structures.pop(case).values()
    if len(structures) < len(plain):
        found.orphans += [mask for case in list(structures) for mask in structures.pop(case).values()]

    cases = [*plain, *structures]
    found.channels = _commonest([((),) if () in under[case] else tuple(sorted(under[case])) for case in cases])
    for case in cases:
        rests = [()] if () in under[case] else [rest for rest in found.channels if rest in under[case]]
        channels = [under[case][rest] for rest in rests or sorted(under[case])]
        named = {_structure_name(mask, rest): mask for rest, mask in structures.get(case, {}).items()}
        found.groups.append(Group(channels, plain.get(case), named))
    _add_unlabelled(found, by_words)
    return found


def _is_a_case(scans: dict[Words, Item], whole_name: bool) -> bool:
    """Whether these scans, by what follows the words that they share with a mask, can be that mask's channels."""
    if () in scans:
        return True
    if whole_name:
        return 0 < len(scans) <= _MOST_CHANNELS and not all(rest[0].isdecimal() for rest in scans)
    return 0 < len(scans) <= _MOST_CHANNELS and all(set(rest) <= SEQUENCE for rest in scans)


def _add_unlabelled(found: Pairing, by_words: dict[Words, Item]) -> None:
    used = {scan for group in found.groups for scan in group.scans}
    labelled = {group.scans[0].path.parent for group in found.groups}
    own_folders = len(labelled) == len(found.groups) > 1 or len(labelled) > 2
    left: dict[Words, list[Item]] = defaultdict(list)
    for own, scan in sorted(by_words.items()):
        if scan in used:
            continue
        rest = next((rest for rest in found.channels if own[len(own) - len(rest) :] == rest), None)
        # Such as the whole film, `patient1_4d`, beside its labelled frames.
        film = own[-2:] == ("4", "d")
        if film or (rest is None and (len(found.channels) > 1 or (own_folders and scan.path.parent in labelled))):
            found.spare.append(scan)
        else:
            left[own[: len(own) - len(rest or ())]].append(scan)
    found.groups += map(Group, left.values())


def _without_affixes(scans: list[Words], masks: list[Words]) -> tuple[list[Words], list[Words]]:
    """Without the first words that all of one side share and the other lacks, as in `pancreas 7` and `truth 7`."""

    def stripped(ours: list[Words], theirs: list[Words]) -> list[Words]:
        known = {word for own in theirs for word in own}
        shared = itertools.takewhile(lambda column: len(set(column)) == 1, zip(*ours, strict=False))
        count = len(list(itertools.takewhile(lambda column: column[0] not in known, shared)))
        return [own[count:] for own in ours] if all(own[count:] for own in ours) else ours

    return stripped(scans, masks), stripped(masks, scans)


def _structure_name(mask: Item, rest: Words) -> str:
    """As it is spelled in the path, where that can be found."""
    for name in (mask.stem, *reversed(mask.folders)):
        starts = [found.start() for found in re.finditer(r"(?<![^\W_])[^\W_]", name)]
        ends = [found.end() for found in re.finditer(r"[^\W_](?![^\W_])", name)]
        for start, end in itertools.product(starts, ends):
            if words(name[start:end]) == rest:
                return name[start:end]
    return " ".join(rest)


def _commonest(values: list[tuple[Words, ...]]) -> tuple[Words, ...]:
    return Counter(values).most_common(1)[0][0] if values else ()


def _place(item: Item) -> str:
    return "/".join(["", *(name for name in item.folders if not folder_role(name)), item.stem])


def _telling(name: str) -> Words:
    return tuple(word for word in words(name) if word not in MASK and word not in IMAGE)


def _folder_words(item: Item) -> list[Words]:
    """Without a folder that a later name repeats, as in `case7/case7_t1`."""
    parts = [_telling(name) for name in item.folders if not folder_role(name)] + [_telling(item.stem)]
    return [part for part, after in itertools.pairwise(parts) if after[: len(part)] != part]


def _whole_path(item: Item) -> Words:
    split = [each for name in item.folders if folder_role(name) and (each := folder_split(name)) not in (None, "train")]
    return (*split, *itertools.chain(*_folder_words(item)), *_telling(item.stem))


def _stem_only(item: Item) -> Words:
    return _telling(item.stem)


def _folders_last(item: Item) -> Words:
    """For a folder for each sequence or structure, as in `t1/case7`."""
    folders = [part for part in _folder_words(item) if not folder_split(" ".join(part))]
    return (*_telling(item.stem), *itertools.chain(*folders))
