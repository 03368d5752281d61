"""Find the rule by which the names of masks and scans belong together.

Paths become lists of words, without those that only say "scan" or "mask". Then, with `case 7` as the case:

    scan `case 7`       mask `case 7`          a pair
    scans `case 7 t1`   mask `case 7`          a file for each channel
    scan `case 7`       masks `case 7 liver`   a file for each structure

Each of a few ways to spell the paths is tried, and the one that places the most masks wins.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from segtrial.data.cases import Case, Segment
from segtrial.data.channels import SEQUENCES
from segtrial.data.layouts import spelling
from segtrial.data.layouts.roles import is_mask_format
from segtrial.data.layouts.spelling import Words, own_folders
from segtrial.data.layouts.walk import Item, with_numbered_channels
from segtrial.data.layouts.words import SEQUENCE, SIDES

Tree = dict[Words, dict[Words, Item]]
"""Files by the first words of their paths, and then by the rest."""
_MOST_CHANNELS = 16
_SPELLINGS = (
    spelling.whole_path,
    spelling.stem_only,
    spelling.folders_last,
    spelling.patient_folder,
    spelling.unnumbered,
)
_ONE_SCAN: tuple[Words, ...] = ((),)
"""The channels of a case that is one scan, whose name has nothing after the case's."""


@dataclass
class CaseFiles:
    """The files of one case: its channels, and either one mask or a mask for each structure."""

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
class Matching:
    groups: list[CaseFiles]
    orphans: list[Item] = field(default_factory=list)
    """Masks that belong to no scan."""
    spare: list[Item] = field(default_factory=list)
    """Further files of cases that are complete without them."""
    channels: tuple[Words, ...] = ()

    @property
    def paired_counts(self) -> tuple[int, int]:
        """The number of masks that were paired, and the number of cases that got one. More is better."""
        counts = [len(group.masks()) for group in self.groups]
        return sum(counts), sum(map(bool, counts))


def pair(scans: Sequence[Item], masks: Sequence[Item], fixed: Sequence[Item] = ()) -> Matching:
    """Pair masks with scans by the rule that pairs the most. `fixed` are scans whose channels are known already."""
    numbered = [*with_numbered_channels(scans, (mask.stem for mask in masks)), *fixed]
    best = _by_same_name(numbered, masks)
    for items, spell in itertools.product((numbered, [*scans, *fixed]), _SPELLINGS):
        if best.paired_counts[1] + len(best.spare) == len(masks):
            break  # Each mask has a case of its own.
        best = max(best, _by_words(items, masks, spell), key=lambda found: found.paired_counts)
    _unpair_across_sites(best)
    return best


def pair_channels(scans: Sequence[Item], count: int) -> list[list[Item]]:
    """Group scans that have no masks into cases of `count` channels, by the endings of their names.

    A scan that fits no group is a case by itself.
    """
    best: list[list[Item]] = []
    for spell, length in itertools.product((spelling.whole_path, spelling.folders_last), (1, 2, 3)):
        groups: dict[Words, dict[Words, Item]] = defaultdict(dict)
        for scan in scans:
            groups[spell(scan)[:-length]][spell(scan)[-length:]] = scan
        full = [each for each in groups.values() if len(each) == count]
        usual = _commonest([tuple(sorted(each)) for each in full])
        found = [[each[end] for end in usual] for each in full if tuple(sorted(each)) == usual]
        last = {end[-1] for end in usual if end}
        # Two people, two sides or two numbers are not two channels.
        if not last <= SEQUENCE and (len(found) < 2 or last & SIDES or all(map(str.isdecimal, last))):
            continue
        best = max(best, found, key=len)
    grouped = {scan for group in best for scan in group}
    return best + [[scan] for scan in scans if scan not in grouped]


def _by_same_name(scans: Sequence[Item], masks: Sequence[Item]) -> Matching:
    """Pair each mask with the scan of its name in the same folders, or in any folder if the name is unique."""
    found, left = Matching([CaseFiles([scan]) for scan in scans]), list(masks)
    for key in (lambda item: (*own_folders(item), item.stem), lambda item: item.stem):
        groups, counts = defaultdict(list), Counter(map(key, left))
        for group in found.groups:
            groups[key(group.scans[0])].append(group)
        for mask in left:
            if len(fits := groups[key(mask)]) == 1 and counts[key(mask)] == 1 and not fits[0].mask:
                fits[0].mask = mask
        taken = {group.mask for group in found.groups}
        left = [mask for mask in left if mask not in taken]
    # An old version of a mask, as in `labels/old`.
    places = {(*group.mask.folders, group.mask.stem) for group in found.groups if group.mask}
    for mask in left:
        (found.spare if mask.folders and (*mask.folders[:-1], mask.stem) in places else found.orphans).append(mask)
    return found


def _by_words(scans: Sequence[Item], masks: Sequence[Item], spell: Callable[[Item], Words]) -> Matching:
    ours, theirs = [*map(spell, scans)], [*map(spell, masks)]
    by_words = dict(zip(spelling.without_prefix(ours, theirs), scans, strict=True))
    if len(by_words) < len(scans):
        return Matching([], list(masks))
    masks_at, found = defaultdict(list), Matching([])
    for own, mask in zip(spelling.without_prefix(theirs, ours), masks, strict=True):
        masks_at[own].append(mask)
    under = _scans_under(by_words, masks_at.keys())
    placed = _place_masks(masks_at, under, found)
    found.channels = _commonest([_ONE_SCAN if () in under[case] else tuple(sorted(under[case])) for case in placed])
    for case, own_masks in placed.items():
        channels = [scan for rest in found.channels if (scan := _channel(under[case], rest))]
        if () in under[case] or (len(under[case]) == len(found.channels) == 1 and found.channels != _ONE_SCAN):
            channels = [under[case][min(under[case])]]
        named = {spelling.as_spelled(mask, rest): mask for rest, mask in own_masks.items() if rest}
        if channels:
            found.groups.append(CaseFiles(channels, own_masks.get(()), named))
        else:
            found.orphans += own_masks.values()
    _add_unlabelled(found, by_words)
    return found


def _channel(scans: dict[Words, Item], ending: Words) -> Item | None:
    """The scan with this ending, or else the only one whose ending is another name for the same sequence."""
    if ending in scans:
        return scans[ending]
    alike = [scan for own, scan in scans.items() if _sequence(own) and _sequence(own) == _sequence(ending)]
    return alike[0] if len(alike) == 1 else None


def _sequence(ending: Words) -> str | None:
    match = SEQUENCES.fullmatch(" ".join(ending))
    return match.lastgroup if match else None


def _synonym(own: Words, channels: Sequence[Words]) -> Words | None:
    """The last words of a scan's path, if they are another name for one of several channels."""
    ending = next((own[-length:] for length in (3, 2, 1) if _sequence(own[-length:])), None)
    return ending if ending and channels[1:] and _sequence(ending) in map(_sequence, channels) else None


def _scans_under(scans: dict[Words, Item], masks: Collection[Words]) -> Tree:
    under: Tree = defaultdict(dict)
    for own, scan in scans.items():
        # A scan with a mask of its own is no channel of another case.
        for length in [len(own)] if own in masks else range(len(own) + 1):
            under[own[:length]][own[length:]] = scan
    return under


def _place_masks(masks_at: dict[Words, list[Item]], under: Tree, found: Matching) -> Tree:
    """Return each case's masks, keyed by the words that name their structure. A plain mask has no such words.

    Masks that fit no case, or that are not needed, are added to `found`.
    """
    cases = {own: _longest_start(own, under) for own in masks_at}
    endings = Counter(frozenset(under[case]) for case in set(cases.values()))
    placed: Tree = defaultdict(dict)
    for own, twins in masks_at.items():
        # Slicer saves a label map beside its segmentation.
        mask, *rivals = [each for each in twins if is_mask_format(each)] or twins
        case = cases[own]
        if rivals or not _is_a_case(under[case], whole_name=case == own, usual=endings[frozenset(under[case])] > 1):
            found.orphans += twins
        else:
            placed[case][own[len(case) :]] = mask
            found.spare += [each for each in twins if each is not mask]
    if len({rest for own in placed.values() for rest in own}) == 1:
        # All masks end alike, so that ending is no structure's name.
        return {case: {(): own.popitem()[1]} for case, own in placed.items()}
    plain = {case for case, own in placed.items() if () in own}
    for case in plain:
        found.spare += [placed[case].pop(rest) for rest in list(placed[case]) if rest]
    if 2 * len(plain) > len(placed):
        found.orphans += [mask for case in sorted(placed.keys() - plain) for mask in placed.pop(case).values()]
    return placed


def _longest_start(own: Words, under: Tree) -> Words:
    while own and own not in under:
        own = own[:-1]
    return own


def _is_a_case(scans: dict[Words, Item], whole_name: bool, usual: bool) -> bool:
    """Whether these scans, by what follows the words that they share with a mask, can be that mask's channels.

    `whole_name` says that the mask has no words of its own, and `usual` that other cases' scans end in the same ways.
    """
    if () in scans or (whole_name and len(scans) == 1):
        return True
    if not 0 < len(scans) <= _MOST_CHANNELS or all(rest[0].isdecimal() for rest in scans):
        return False
    return whole_name or usual or all(set(rest) <= SEQUENCE for rest in scans)


def _unpair_across_sites(found: Matching) -> None:
    """Undo the pairs whose mask and scan have one name but lie in the folders of different sites."""
    pairs = [
        (group, set(own_folders(group.scans[0])), set(own_folders(group.mask))) for group in found.groups if group.mask
    ]
    if any(ours and ours == theirs for _, ours, theirs in pairs):
        for group, ours, theirs in pairs:
            if ours - theirs and theirs - ours:
                found.orphans += group.masks()
                group.mask = None


def _add_unlabelled(found: Matching, by_words: dict[Words, Item]) -> None:
    used = {scan for group in found.groups for scan in group.scans}
    labelled = {group.scans[0].path.parent for group in found.groups}
    folder_for_each = len(labelled) > 2 or len(labelled) == len(found.groups) == 2
    left: dict[Words, list[Item]] = defaultdict(list)
    for own, scan in sorted(by_words.items()):
        if scan in used:
            continue
        rest = next((rest for rest in found.channels if own[len(own) - len(rest) :] == rest), None)
        if (synonym := _synonym(own, found.channels)) and len(synonym) > len(rest or ()):
            rest = synonym
        extra = rest is None and (len(found.channels) > 1 or (folder_for_each and scan.path.parent in labelled))
        # `patient1_4d` is the whole film, beside its labelled frames.
        if extra or own[-2:] == ("4", "d"):
            found.spare.append(scan)
        else:
            left[own[: len(own) - len(rest or ())]].append(scan)
    found.groups += map(CaseFiles, left.values())


def _commonest(values: list[tuple[Words, ...]]) -> tuple[Words, ...]:
    return Counter(values).most_common(1)[0][0] if values else ()
