"""Find the cases of a data folder, however it is laid out."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from segtrial.data.cases import Case, Dataset, entries, name_key
from segtrial.data.findings import Finding
from segtrial.data.layouts.index import Index, find_indices, read_given_folds, read_index
from segtrial.data.layouts.listed import listed_folds
from segtrial.data.layouts.names import case_names
from segtrial.data.layouts.pairing import CaseFiles, Matching, pair
from segtrial.data.layouts.roles import is_mask_format, masks_by_content, masks_by_name
from segtrial.data.layouts.walk import READABLE, Item, walk
from segtrial.data.layouts.words import folder_role, folder_split, words
from segtrial.errors import FileError
from segtrial.text import first_few

_USUAL_FOLDER = re.compile(r"(images|labels|masks)(tr)?|unlabell?ed", re.IGNORECASE)


def read_folder(root: Path) -> Dataset:
    indices, listing = find_indices(root), walk(root)
    index_path = indices[0] if len(indices) == 1 else None
    index, warnings = read_index(index_path) if index_path else Index(), listing.unused
    if indices[1:]:
        message = (
            f"has the indices {first_few([path.name for path in indices])}, and none was used. Give one as the data."
        )
        warnings.append(Finding(file=str(root), message=message))
    used, errors, items = _folders_to_use(root, index), list(index.errors), []
    for item in (item for item in listing.items if item.path not in index.files):
        if used is None or _top(item.path, root) in used:
            items.append(item)
        else:
            warnings += _findings([item], "lies outside the folders of scans and masks, and was not used.")
    for error in listing.errors:
        (errors if used is None or _top(Path(error.file), root) in used else warnings).append(error)
    if not listing.items and not index.cases and not errors:
        _refuse_empty(root, warnings)

    # A listed scan without a mask may find one in the folders.
    listed = {_as_item(case, root): case for case in index.cases if not case.label}
    pairing = _paired(items, list(listed), root, errors)
    errors += _findings(pairing.orphans, "has no image of the same name. Add the image, or rename or remove the label.")
    warnings += _findings(pairing.spare, "was not used, since its case is complete without it or it fits no rule.")
    found, splits = _cases(pairing.groups, listed, index, errors)
    cases = {case.name: case for case in index.cases} | found
    known = {case.name for case in listed.values() if cases[case.name] == case or index.splits[case.name] == "test"}
    if index.cases and (added := sorted(found.keys() - known)):
        message = f"does not list the files of {first_few(added)}; they are in the folders and were used."
        warnings.append(Finding(file=str(index_path), message=message))
    if tests := sorted(name for name in found if found[name].label and splits[name] == "test"):
        message = f"holds scans with masks ({first_few(tests)}), which are held out. To train on them, move them."
        warnings.append(Finding(file=str(found[tests[0]].images[0].parent), message=message))

    splits |= index.splits
    folds, reserved = listed_folds({name: splits[name] for name, case in cases.items() if case.label})
    reserved += tuple(name for name, case in cases.items() if not case.label and splits[name] == "val")
    given = next((path for path in entries(root) if path.name.lower() == "splits_final.json"), None)
    return Dataset(
        source=root,
        cases=tuple(cases[name] for name in sorted(cases)),
        label_names=index.label_names,
        regions=index.regions,
        modalities=index.modalities,
        folds=read_given_folds(given, cases) if given else folds,
        reserved=reserved,
        test_scans=tuple(name for name in sorted(cases) if not cases[name].label and splits[name] == "test"),
        errors=tuple(errors),
        warnings=tuple(warnings),
        notes=(*([f"{index_path.name} lists the cases."] if index_path and index.cases else []), *_notes(pairing)),
    )


def _folders_to_use(root: Path, index: Index) -> set[str] | None:
    """Return the names of the top folders that hold the data, or None if all of them do.

    Beside `images/` and `labels/`, or beside an index, other folders tend to hold predictions and copies.
    """
    names = [path.name for path in entries(root) if path.is_dir()]
    roles = {folder_role(name) for name in names if "unlabel" not in name.lower()}
    if not index.cases and not {"image", "mask"} <= roles:
        return None
    usual = {name for name in names if _USUAL_FOLDER.fullmatch(name)}
    served = {folder_role(name) for name in usual if "unlabel" not in name.lower()}
    return usual | {name for name in names if folder_split(name) or folder_role(name) not in {None, *served}}


def _top(path: Path, root: Path) -> str:
    return "".join(path.relative_to(root).parts[:1])


def _paired(items: list[Item], listed: list[Item], root: Path, errors: list[Finding]) -> Matching:
    masks = masks_by_name(items)
    if not masks and not any(folder_role(name) for item in items for name in item.folders):
        masks = masks_by_content(items)
    scans = [item for item in items if item not in masks]
    referring = _by_reference(scans, [item for item in items if item in masks], errors)
    taken = {item for group in referring.groups for item in (*group.scans, *group.masks())} | set(referring.spare)
    pairing = pair([s for s in scans if s not in taken], [m for m in items if m in masks and m not in taken], listed)
    pairing.groups += referring.groups
    pairing.spare += referring.spare
    lost = dict.fromkeys(mask for mask in pairing.orphans if mask.dicom and is_mask_format(mask))
    pairing.orphans = [mask for mask in pairing.orphans if mask not in lost]
    errors += _findings(list(lost), f"refers to a series that is not in {root}. Add that series, or remove this mask.")
    return pairing


def _by_reference(scans: Sequence[Item], masks: list[Item], errors: list[Finding]) -> Matching:
    """Pair each DICOM SEG or RTSTRUCT with the series that its header refers to."""
    if not (masks := [mask for mask in masks if mask.dicom and is_mask_format(mask)]):
        return Matching([])
    from segtrial.data.formats.dicom_index import files_of, summary

    series, drawn_on = defaultdict(list), defaultdict(list)
    for scan in (scan for scan in scans if scan.dicom):
        own = summary(files_of(scan.path)[0])
        for key in filter(None, (own.uid, own.frames_of_reference[0])):
            series[key].append(scan)
    for mask in masks:
        own = summary(mask.path)
        fits = list(dict.fromkeys(scan for key in own.referred or own.frames_of_reference for scan in series[key]))
        if len(fits) == 1:
            drawn_on[fits[0]].append(mask)
        elif fits:
            errors += _findings([mask], f"fits both {fits[0].path} and {fits[1].path}. Pair them in a case list.")
    found = Matching([])
    for scan, used in zip(drawn_on, _worth_reading(list(drawn_on.values())), strict=True):
        drawn = drawn_on[scan]
        found.spare += [mask for mask in drawn if mask not in used]
        found.groups.append(
            CaseFiles([scan], structures={str(m): m for m in used}) if used[1:] else CaseFiles([scan], used[0])
        )
    return found


def _worth_reading(by_scan: Sequence[list[Item]]) -> list[list[Item]]:
    """Choose among each scan's DICOM masks.

    Archives often hold the same masks in both forms, and a SEG needs no filling of contours. So contours are read
    beside a SEG only if they have a structure that it lacks, and that is a label in other scans.
    """
    from segtrial.data.formats.dicom_index import summary

    def names(masks: Sequence[Item]) -> set[str]:
        return {name_key(each.name) for mask in masks for each in summary(mask.path).segments if each.has_volume}

    drawn = [[mask for mask in masks if names([mask])] or masks for masks in by_scan]
    preferred = [[mask for mask in masks if summary(mask.path).kind == "SEG"] or masks for masks in drawn]
    labels = names([mask for masks in preferred for mask in masks])
    return [
        own + [mask for mask in masks if names([mask]) & labels - names(own)]
        for own, masks in zip(preferred, drawn, strict=True)
    ]


def _cases(
    groups: Sequence[CaseFiles], listed: dict[Item, Case], index: Index, errors: list[Finding]
) -> tuple[dict[str, Case], dict[str, str]]:
    """The cases by name, and whether the folders put each in train, val or test."""
    cases: dict[str, Case] = {}
    splits, taken = {}, {case.name: case for case in index.cases if case.label}
    for name, group in zip(case_names([group.scans for group in groups]), groups, strict=True):
        first = group.scans[0]
        name = listed[first].name if first in listed else name
        if other := taken.get(name) or cases.get(name):
            errors += _findings([first], f"has the same case name as {other.images[0]}. Remove or rename one.")
            continue
        cases[name] = group.case(name)
        splits[name] = next((each for each in ("test", "val") if each in map(folder_split, first.folders)), "train")
    return cases, splits


def _notes(pairing: Matching) -> list[str]:
    """Describe the rule by which masks were paired, with an example."""
    if not (group := next((group for group in pairing.groups if group.masks()), None)):
        return []
    masks, files = group.masks(), [file.name for file in group.files()]
    scans = f"the channels {first_few(files, 16)} (in this order)" if files[1:] else str(group.scans[0])
    if masks[0].dicom and group.scans[0].dicom:
        how = "by the DICOM series that they refer to"
    else:
        how = "by their names" if words(masks[0].stem) == words(group.scans[0].stem) else "by their paths"
    return [f"Masks are paired {how}, as {first_few([*map(str, masks)], 3)} with {scans}."]


def _as_item(case: Case, root: Path) -> Item:
    folder = case.images[0].parent
    return Item(case.images, folder.relative_to(root).parts if folder.is_relative_to(root) else (), case.name)


def _refuse_empty(root: Path, unused: Sequence[Finding]) -> None:
    if unused:
        raise FileError(root, f"holds no scan that can be read. {unused[0]}")
    lists = [path for path in entries(root) if path.suffix.lower() == ".csv"]
    hint = f", or give the case list {lists[0]}" if lists else ""
    raise FileError(root, f"holds no scan. {READABLE} Put scans in images/ and their masks in labels/{hint}.")


def _findings(items: Sequence[Item], message: str) -> list[Finding]:
    return [Finding(file=str(item.path), message=message) for item in items]
