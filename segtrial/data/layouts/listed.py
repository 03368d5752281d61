"""Cases that a text file lists by path."""

import functools
import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from segtrial.data.cases import Case, GivenFold, case_name
from segtrial.data.findings import Finding
from segtrial.data.layouts.names import case_names
from segtrial.data.layouts.walk import Item
from segtrial.errors import FileError


def listed_file(text: str, index: Path) -> Path:
    """Find the file or folder that a path in `index` refers to, even if it was typed on Windows or macOS."""
    text = text.strip().strip('"')
    for form in (text, text.replace("\\", "/")):
        for spelling in (form, unicodedata.normalize("NFC", form), unicodedata.normalize("NFD", form)):
            path = Path(os.path.normpath(index.parent / spelling))
            if os.path.exists(path):  # noqa: PTH110 - unlike Path's, it never raises on a strange name
                return path
    if found := _in_any_letter_case(path):
        return found
    raise FileError(path, f"is listed in {index.name} but missing. Add the file, or remove its entry.")


def name_cases(
    rows: Sequence[tuple[Sequence[Path], Path | None, str | None]],
) -> tuple[list[Case | None], list[Finding]]:
    """Make a case of each (channels, label, subject). A row whose name is already in use gives None and an error."""
    images = [tuple(channels) for channels, _, _ in rows]
    items = [[Item((path,), path.parent.parts[1:], case_name(path) or path.name) for path in own] for own in images]
    cases: list[Case | None] = []
    errors = []
    taken: dict[str, Path] = {}
    for name, own, (_, label, subject) in zip(case_names(items), images, rows, strict=True):
        if name in taken:
            message = f"has the same case name as {taken[name]}. List each scan once, under a name of its own."
            errors.append(Finding(file=str(own[0]), message=message))
            cases.append(None)
        else:
            taken[name] = own[0]
            cases.append(Case(name=name, images=own, label=label, subject=subject))
    return cases, errors


def listed_folds(splits: dict[str, str]) -> tuple[dict[int, GivenFold] | None, tuple[str, ...]]:
    """Folds and reserved test cases, from each labelled case's `train`, `val`, `test` or fold number.

    The test cases become a fold of their own only if there are no `val` cases and no numbered folds.
    """
    kinds = set(splits.values())
    held_out = {int(kind): kind for kind in kinds if kind.isdecimal()}
    if "val" in kinds or ("test" in kinds and not held_out):
        held_out[max(held_out, default=-1) + 1] = "val" if "val" in kinds else "test"
    folds = {
        number: GivenFold(
            train=tuple(name for name, split in splits.items() if split not in (kind, "test")),
            val=tuple(name for name, split in splits.items() if split == kind),
        )
        for number, kind in sorted(held_out.items())
    }
    return folds or None, tuple(name for name, split in splits.items() if split == "test")


def _in_any_letter_case(path: Path) -> Path | None:
    """The one existing path that equals this one when letter case is ignored, or None."""
    found = Path(path.anchor)
    for part in path.parts[1:]:
        try:
            exact = found / part
            matches = [exact] if exact.exists() else _by_lower_case(found, found.stat().st_mtime_ns).get(part.lower())
        except (OSError, ValueError):
            return None
        if not matches or len(matches) > 1:
            return None
        found = matches[0]
    return found


@functools.lru_cache(maxsize=64)
def _by_lower_case(folder: Path, _changed: int) -> dict[str, list[Path]]:
    """List a folder by lower-case name. It is cached, or each missing file of a list would read the folder again."""
    paths = defaultdict(list)
    for path in folder.iterdir():
        paths[path.name.lower()].append(path)
    return paths
