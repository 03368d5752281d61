"""Find the scans under a folder, for prediction."""

import logging
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from segtrial.data.cases import case_name
from segtrial.data.findings import Finding
from segtrial.data.formats import format_by_name
from segtrial.data.layouts.case_list import read_case_list
from segtrial.data.layouts.names import case_names
from segtrial.data.layouts.pairing import pair, pair_channels
from segtrial.data.layouts.roles import is_mask_format, masks_by_name
from segtrial.data.layouts.walk import READABLE, Item, walk, with_numbered_channels
from segtrial.errors import FileError
from segtrial.text import first_few

logger = logging.getLogger(__name__)


class NoScans(FileError):
    """A folder holds nothing to segment."""


def find_scans(
    source: Path, channels: int, skip: Collection[Path] = ()
) -> tuple[dict[str, tuple[Path, ...]], list[Finding], list[Finding]]:
    """Each scan's files by its case name, with errors and warnings. `source` is a scan, a folder or a case list."""
    if source.is_file() and source.suffix.lower() in (".csv", ".tsv"):
        listed = read_case_list(source, masks=False)
        return {case.name: case.images for case in listed.cases}, list(listed.errors), []
    if source.is_file():
        return {case_name(source) or source.name: (source,)}, [], []
    listing = walk(source, skip)
    scans, masks = _without_masks(listing.items)
    if not scans and not listing.errors:
        raise NoScans(source, f"holds no scan. {READABLE} {first_few([*map(str, listing.unused)], 1)}".strip())
    unused = [Finding(file=str(mask.path), message="was taken for a mask, and was not segmented.") for mask in masks]
    groups = [[scan] for scan in (with_numbered_channels(scans) if channels > 1 else scans)]
    if channels > 1 and len(groups) == len(scans):
        groups = pair_channels(scans, channels)
        if groups and len(groups[0]) > 1:
            logger.info("Channels are read in this order: %s.", first_few([*map(str, groups[0])], channels))
    found: dict[str, tuple[Path, ...]] = {}
    for name, group in zip(case_names(groups), groups, strict=True):
        files = tuple(file for scan in group for file in scan.files)
        if found.setdefault(name, files) != files:
            message = f"has the same case name as {found[name][0]}. Remove or rename one."
            listing.errors.append(Finding(file=str(files[0]), message=message))
    return found, listing.errors, listing.unused + unused


def _without_masks(items: list[Item]) -> tuple[list[Item], list[Item]]:
    """Separate scans from masks. A name such as `roi_1` is not enough: a mask must have a scan, or be a prediction."""
    named, stems = masks_by_name(items), Counter(item.stem for item in items)
    pairing = pair([item for item in items if item not in named], [item for item in items if item in named])
    masks = named - set(pairing.orphans) | set(filter(is_mask_format, items))
    for item in items:
        suspect = item.folders and stems[item.stem] > 1 and not item.dicom and item not in masks
        if suspect and format_by_name(item.path).module.origin(item.path) is not None:
            masks.add(item)
    return [item for item in items if item not in masks], [item for item in items if item in masks]
