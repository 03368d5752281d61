"""A path as a list of words, without those that only say "scan" or "mask". There are a few ways to spell it."""

import itertools
import re

from segtrial.data.layouts.walk import Item
from segtrial.data.layouts.words import IMAGE, MASK, folder_role, folder_split, words

Words = tuple[str, ...]


def whole_path(item: Item) -> Words:
    split = [each for name in item.folders if folder_role(name) and (each := folder_split(name)) not in (None, "train")]
    return (*split, *itertools.chain(*_folder_words(item)), *_telling(item.stem))


def stem_only(item: Item) -> Words:
    return _telling(item.stem)


def folders_last(item: Item) -> Words:
    """For a folder for each sequence or structure, as in `t1/case7`."""
    folders = [part for part in _folder_words(item) if not folder_split(" ".join(part))]
    return (*_telling(item.stem), *itertools.chain(*folders))


def patient_folder(item: Item) -> Words:
    """For archives, whose series lie in `patient7/study/series`."""
    numbered = [name for name in item.folders if re.search(r"\d", name)]
    return _telling(numbered[0] if item.dicom and numbered else item.stem)


def own_folders(item: Item) -> tuple[str, ...]:
    """Without those such as `images`."""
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
    """Some of a path's words as they are written in it, where they can be found."""
    for name in (mask.stem, *reversed(mask.folders)):
        starts = [found.start() for found in re.finditer(r"(?<![^\W_])[^\W_]", name)]
        ends = [found.end() for found in re.finditer(r"[^\W_](?![^\W_])", name)]
        for start, end in itertools.product(starts, ends):
            if words(name[start:end]) == rest:
                return name[start:end]
    return " ".join(rest)


def _telling(name: str) -> Words:
    return tuple(word for word in words(name) if word not in MASK and word not in IMAGE)


def _folder_words(item: Item) -> list[Words]:
    """Without a folder that a later name repeats, as in `case7/case7_t1`."""
    parts = [_telling(name) for name in (*own_folders(item), item.stem)]
    return [part for part, after in itertools.pairwise(parts) if after[: len(part)] != part]
