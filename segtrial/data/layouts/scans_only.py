"""Find the scans under a folder, for prediction."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from segtrial.data.cases import Case, case_name, entries
from segtrial.data.channels import SEQUENCES, ChannelMismatch, channel_order, numbered, plain, sequence_of
from segtrial.data.findings import Finding
from segtrial.data.formats import origin_of
from segtrial.data.layouts.case_list import read_case_list
from segtrial.data.layouts.channel_files import in_order, names_of_files
from segtrial.data.layouts.index import declared_channels
from segtrial.data.layouts.names import case_names
from segtrial.data.layouts.pairing import pair, pair_channels
from segtrial.data.layouts.roles import is_mask_format, masks_by_name
from segtrial.data.layouts.spelling import own_folders, without_serial
from segtrial.data.layouts.walk import NOT_UTF_8, READABLE, Item, is_utf_8, walk, with_numbered_channels
from segtrial.data.layouts.words import folder_role
from segtrial.errors import FileError
from segtrial.text import first_few, shown_path

logger = logging.getLogger(__name__)
_FIRST = "_0000"


class NoScans(FileError):
    """A folder holds nothing to segment."""


def find_scans(
    source: Path, channels: int, skip: Collection[Path] = (), names: Sequence[str] = ()
) -> tuple[dict[str, tuple[Path, ...]], list[Finding], list[Finding]]:
    """Each scan's files by its case name, with errors and warnings. `source` is a scan, a folder or a case list.

    `names` are those of the model's channels, if it knows them. Each scan's files are then put in their order.
    """
    listed = source.is_file() and source.suffix.lower() in (".csv", ".tsv")
    if not is_utf_8(source.absolute()):
        raise FileError(shown_path(str(source)), NOT_UTF_8)
    if listed:
        dataset = read_case_list(source, masks=False)
        cases, errors, warnings = list(dataset.cases), list(dataset.errors), list[Finding]()
    elif source.is_file():
        name = case_name(source) or source.name
        name = (
            _without_lone_number(name, set(map(case_name, entries(source.parent)))) if name.endswith(_FIRST) else name
        )
        cases, errors, warnings = [Case(name=name, images=(source,))], [], []
    else:
        cases, errors, warnings = _in_folder(source, channels, skip, names)
    if not names:
        return {case.name: case.images for case in cases}, errors, [*warnings, *_unchecked_order(cases, channels)]
    found, declared = {}, _declared_for(source) if channels > 1 and not listed else ()
    for case in cases:
        try:
            found[case.name] = in_order(case, names, declared, listed).images
        except FileError as error:
            errors.append(Finding.of(error))
        else:
            warnings += _other_sequences(case, found[case.name], names)
    if channels > 1 and found:
        example = ", ".join(path.name for path in next(iter(found.values())))
        logger.info("The model's channels are %s. They are read, for example, from %s.", numbered(names), example)
    return found, errors, warnings


def _in_folder(
    source: Path, channels: int, skip: Collection[Path], names: Sequence[str]
) -> tuple[list[Case], list[Finding], list[Finding]]:
    listing = walk(source, skip)
    scans, masks = _without_masks(listing.items)
    if not scans and not listing.errors:
        raise NoScans(source, f"holds no scan. {READABLE} {first_few([*map(str, listing.unused)], 1)}".strip())
    unused = [Finding(file=str(mask.path), message="was taken for a mask, and was not segmented.") for mask in masks]
    if channels > 1:
        readings = (_grouped(each, channels, names) for each in (scans, list(map(without_serial, scans))))
        groups = max(
            readings, key=lambda found: sum(sum(len(scan.files) for scan in group) >= channels for group in found)
        )
    else:
        stems = {scan.stem for scan in scans}
        groups = [[replace(scan, stem=_without_lone_number(scan.stem, stems))] for scan in scans]
    found: dict[str, Case] = {}
    for name, group in zip(case_names(groups), groups, strict=True):
        case = Case(name=name, images=tuple(file for scan in group for file in scan.files))
        if found.setdefault(name, case) != case:
            message = f"has the same case name as {found[name].images[0]}. Remove or rename one."
            listing.errors.append(Finding(file=str(case.images[0]), message=message))
    return list(found.values()), listing.errors, listing.unused + unused


def _without_lone_number(name: str, others: Collection[str | None]) -> str:
    """nnU-Net numbers a scan's only channel too. With a `_0001` beside it, the number is that of a case."""
    case = name.removesuffix(_FIRST)
    return case if case and case not in others and f"{case}_0001" not in others else name


def _grouped(scans: Sequence[Item], channels: int, names: Sequence[str]) -> list[list[Item]]:
    """Group the files into scans: by their numbers, else by the model's names, else by how their names end."""
    items = with_numbered_channels(scans)
    whole = [[item] for item in items if item.files[1:]]
    if whole and not names:
        return [[item] for item in items]
    rest = [item for item in items if not item.files[1:]] if whole else scans
    complete = {case: group for case, group in _by_case(rest, names).items() if names and _has_all(group, names)}
    taken, left = {item for group in complete.values() for item in group}, []
    for group in pair_channels([item for item in rest if item not in taken], channels):
        if group[1:]:
            whole.append(group)
        elif (case := _case_words(group[0], names)[:-1]) and case in complete and not sequence_of(group[0].stem):
            # A further sequence, whose name means nothing to segtrial.
            complete[case] += group
        else:
            left += group
    # What is left of a scan stays together, so that its error can say which channels it has.
    return [*complete.values(), *whole, *(_by_case(left, names).values() if names else ([item] for item in left))]


def _by_case(scans: Sequence[Item], names: Sequence[str]) -> dict[tuple[str, ...], list[Item]]:
    groups = defaultdict(list)
    for scan in scans:
        groups[_case_words(scan, names)].append(scan)
    return groups


def _case_words(scan: Item, names: Sequence[str]) -> tuple[str, ...]:
    """The words of a scan's path, without those that name a channel."""
    text = " ".join(SEQUENCES.sub("", plain(part)) for part in (*own_folders(scan), scan.stem))
    for name in sorted((name for name in names if not sequence_of(name)), key=len, reverse=True):
        text = re.sub(rf"\b{re.escape(plain(name))}\b", "", text)
    return tuple(text.split())


def _has_all(group: Sequence[Item], names: Sequence[str]) -> bool:
    given = names_of_files([scan.path for scan in group])
    sequences = list(filter(None, map(sequence_of, given)))
    # Two scans of a patient, as in the folders `t1` and `t2` of two visits, have their sequences twice.
    if any(given) and (len(given) == len(names) or len(set(sequences)) == len(sequences)):
        with suppress(ChannelMismatch):
            return bool(channel_order(names, given))
    return False


def _declared_for(source: Path) -> tuple[str, ...]:
    """The channels' names in the `dataset.json` that belongs to this folder of scans, or to this scan's folder."""
    folder = source.resolve() if source.is_dir() else source.absolute().parent
    return declared_channels(folder) or (declared_channels(folder.parent) if folder_role(folder.name) else ())


def _unchecked_order(cases: Sequence[Case], channels: int) -> Iterator[Finding]:
    """Say in which order a model without names gets files that have names."""
    for case in cases:
        if len(case.images) == channels > 1 and any(names := case.channels or names_of_files(case.images)):
            message = (
                f"has its channels read in the order {', '.join(names)}, since the model knows no names for its own. "
                "If it was trained on another order, give that in a case list."
            )
            yield Finding(file=str(case.images[0]), message=message)


def _other_sequences(case: Case, used: Sequence[Path], names: Sequence[str]) -> Iterator[Finding]:
    for path in case.images:
        if path not in used:
            yield Finding(file=str(path), message=f"was left out, since the model takes only {', '.join(names)}.")
    if len(names) == len(case.images) == 1:
        own, trained = sequence_of(case.channels[0] if case.channels else used[0].name), sequence_of(names[0])
        if own and trained and own != trained:
            message = f"is named like {own}, but the model learned from {trained}. Check the mask with care."
            yield Finding(file=str(used[0]), message=message)


def _without_masks(items: list[Item]) -> tuple[list[Item], list[Item]]:
    """Separate scans from masks. A name such as `roi_1` is not enough: a mask must have a scan, or be a prediction."""
    named, stems = masks_by_name(items), Counter(item.stem for item in items)
    pairing = pair([item for item in items if item not in named], [item for item in items if item in named])
    masks = named - set(pairing.orphans) | set(filter(is_mask_format, items))
    for item in items:
        suspect = item.folders and stems[item.stem] > 1 and not item.dicom and item not in masks
        if suspect and origin_of(item.path) is not None:
            masks.add(item)
    return [item for item in items if item not in masks], [item for item in items if item in masks]
