"""Tell masks from scans: by their format, their folder or their name, and only failing those by their voxels."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from segtrial.data.formats import SLICER, format_by_name
from segtrial.data.layouts.walk import Item
from segtrial.data.layouts.words import MASK, folder_role, words
from segtrial.data.scans import read_mask
from segtrial.errors import FileError

_LIKE_NEIGHBOUR = 0.5


def masks_by_name(items: Sequence[Item]) -> set[Item]:
    roles = {item: next(filter(None, map(folder_role, reversed(item.folders))), None) for item in items}
    has_mask_folder = "mask" in roles.values()
    has_other_series = sum(item.dicom and not is_mask_format(item) for item in items) > 1
    found = {item: {word for name in (*item.folders, item.stem) for word in words(name)} & MASK for item in items}
    # In `liver_seg/case1_ct` and `liver_seg/case1_mask`, the word that all have tells nothing.
    common = set.intersection(*found.values()) if items else set()

    def is_mask(item: Item) -> bool:
        if is_mask_format(item) or roles[item] == "mask":
            return True
        if item.dicom:
            # A series is named after its folder, which may well hold masks too.
            return folder_role(item.stem) == "mask" and has_other_series
        return bool(found[item] - common) and not (roles[item] == "image" and has_mask_folder)

    return set(filter(is_mask, items))


def is_mask_format(item: Item) -> bool:
    if not item.dicom:
        return format_by_name(item.path) is SLICER
    from segtrial.data.formats.dicom import is_mask

    return is_mask(item.path)


def masks_by_content(items: Sequence[Item]) -> set[Item]:
    """Find the masks by their voxels. Files with similar names form a kind, and one non-empty file of each is read."""
    stems, verdicts = Counter(item.stem for item in items), dict[str, bool | None]()
    repeated = {stem for stem, count in stems.items() if count > len(stems)}
    kinds = {item: item.stem if item.stem in repeated else re.sub(r"\d+", "", str(item)) for item in items}
    for item, kind in kinds.items():
        if verdicts.get(kind) is None:
            verdicts[kind] = not item.dicom and _looks_like_a_mask(item)
    return {item for item, kind in kinds.items() if verdicts[kind] is not False}


def _looks_like_a_mask(item: Item) -> bool | None:
    """Whether the file holds a few whole numbers in patches of one value. None if it holds only zeros."""
    try:
        voxels = read_mask(item.path).voxels
    except FileError:
        return False
    inside = voxels[:, 1:] != 0
    if not inside.any():
        return None
    return bool(np.mean((voxels[:, 1:] == voxels[:, :-1])[inside]) > _LIKE_NEIGHBOUR)
