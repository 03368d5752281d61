"""Cases that a text file lists by path."""

import os
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from segtrial.data.cases import Case, GivenFold, case_name, foreign_scans
from segtrial.data.scans import Finding
from segtrial.errors import FileError


def listed_file(text: str, index: Path) -> Path:
    """Find the file that a path in `index` refers to, even if it was typed on Windows or macOS."""
    text = text.strip().strip('"')
    for form in (text, text.replace("\\", "/")):
        for spelling in (form, unicodedata.normalize("NFC", form), unicodedata.normalize("NFD", form)):
            path = Path(os.path.normpath(index.parent / spelling))
            if os.path.isfile(path):  # noqa: PTH113 - unlike Path's, it never raises on a strange name
                if case_name(path) or not (foreign := foreign_scans([path])):
                    return path
                raise FileError(path, foreign[0].message)
    if found := _in_any_letter_case(path):
        return found
    raise FileError(path, f"is listed in {index.name} but missing. Add the file, or remove its entry.")


def name_cases(
    rows: Sequence[tuple[Path, Path | None, str | None]],
) -> tuple[list[Case | None], list[Finding]]:
    """A case for each (image, label, subject), or None and an error where its name is already in use."""
    names = [case_name(image) or image.stem for image, _, _ in rows]
    # In `patient1/ct.nii.gz`, `patient2/ct.nii.gz` the folders tell the cases apart.
    if len(set(names)) == 1 and len({image.parent.name for image, _, _ in rows}) == len(rows) > 2:
        names = [f"{image.parent.name}_{name}" for (image, _, _), name in zip(rows, names, strict=True)]
    cases: list[Case | None] = []
    errors = []
    taken: dict[str, Path] = {}
    for name, (image, label, subject) in zip(names, rows, strict=True):
        if name in taken:
            message = f"has the same case name as {taken[name]}. List each scan once, under a name of its own."
            errors.append(Finding(file=str(image), message=message))
            cases.append(None)
        else:
            taken[name] = image
            cases.append(Case(name=name, images=(image,), label=label, subject=subject))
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
    """The one existing file whose path equals this one when letter case is ignored, or None."""
    found = Path(path.anchor)
    for part in path.parts[1:]:
        try:
            exact = found / part
            matches = [exact] if exact.exists() else [p for p in found.iterdir() if p.name.lower() == part.lower()]
        except (OSError, ValueError):
            return None
        if len(matches) != 1:
            return None
        found = matches[0]
    return found if found.is_file() else None
