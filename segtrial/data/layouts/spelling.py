"""Ways to turn a path into the words that identify its case, without those that only say "scan" or "mask"."""

import itertools
import re
from dataclasses import replace

from segtrial.data.layouts.walk import Item
from segtrial.data.layouts.words import IMAGE, MASK, folder_role, folder_split, words

Words = tuple[str, ...]


def whole_path(item: Item) -> Words:
    split = [each for name in item.folders if folder_role(name) and (each := folder_split(name)) not in (None, "train")]
    return (*split, *itertools.chain(*_folder_words(item)), *_case_words(item.stem))


def stem_only(item: Item) -> Words:
    return _case_words(item.stem)


def folders_last(item: Item) -> Words:
    """Put the file's words before its folders'. This suits a folder for each sequence or structure: `t1/case7`."""
    folders = [part for part in _folder_words(item) if not folder_split(" ".join(part))]
    return (*_case_words(item.stem), *itertools.chain(*folders))


def patient_folder(item: Item) -> Words:
    """Use the first numbered folder of a DICOM series. This suits archives such as `patient7/study/series`."""
    numbered = [name for name in item.folders if re.search(r"\d", name)]
    return _case_words(numbered[0] if item.dicom and numbered else item.stem)


def unnumbered(item: Item) -> Words:
    return whole_path(without_serial(item))


def without_serial(item: Item) -> Item:
    """Drop a long number from the end of a file's name, if folders tell its case: `7/flair.70614/flair.70614.nii`."""
    folders = item.folders[:-1] if item.folders[-1:] == (item.stem,) else item.folders
    shorter = replace(item, folders=folders, stem=re.sub(r"(?<=\D)\d{4,}$", "", item.stem).rstrip("._- ") or item.stem)
    return shorter if own_folders(shorter) else item


def own_folders(item: Item) -> tuple[str, ...]:
    """The item's folders, without those that only name a role, such as `images`."""
    return tuple(name for name in item.folders if not folder_role(name))


def without_prefix(ours: list[Words], theirs: list[Words]) -> list[Words]:
    """`ours` without the first words that all of them share and `theirs` lack, as in `pancreas 7` and `truth 7`."""
    known, count = {word for own in theirs for word in own}, 0
    for column in zip(*ours, strict=False):
        if len(set(column)) > 1 or column[0] in known:
            break
        count += 1
    return [own[count:] for own in ours] if all(len(own) > count for own in ours) else ours


def as_spelled(mask: Item, rest: Words) -> str:
    """Return the words in `rest` as the mask's path writes them, with its letter case and separators."""
    for name in (mask.stem, *reversed(mask.folders)):
        starts = [found.start() for found in re.finditer(r"(?<![^\W_])[^\W_]", name)]
        ends = [found.end() for found in re.finditer(r"[^\W_](?![^\W_])", name)]
        for start, end in itertools.product(starts, ends):
            if words(name[start:end]) == rest:
                return name[start:end]
    return " ".join(rest)


def _case_words(name: str) -> Words:
    return tuple(word for word in words(name) if word not in MASK and word not in IMAGE)


def _folder_words(item: Item) -> list[Words]:
    """The words of each folder, except for a folder that the next name repeats, as in `case7/case7_t1`."""
    parts = [_case_words(name) for name in (*own_folders(item), item.stem)]
    return [part for part, after in itertools.pairwise(parts) if after[: len(part)] != part]
