"""Read and write a CSV case list: a row for each scan, with image, label and optional subject and split columns.

Further channels are in `image2`, `image3` and so on, or in columns that name them, such as `image:flair`.
`label:liver` is the column of one structure's masks.
`drawn` names the labels that are drawn in a mask, if not all are.
"""

import itertools
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from segtrial.data.cases import Case, Dataset, Segment
from segtrial.data.channels import SEQUENCES, plain
from segtrial.data.findings import Finding
from segtrial.data.formats import series_summary
from segtrial.data.layouts.csv_table import FILE_ENDINGS, Table, is_spelling, read_table
from segtrial.data.layouts.listed import listed_file, listed_folds, name_cases
from segtrial.errors import FileError
from segtrial.storage.records import atomic_write
from segtrial.storage.tables import to_csv
from segtrial.text import first_few

_COLUMNS = {
    "image": ("image", "img", "scan", "volume"),
    "label": ("label", "mask", "seg", "segmentation"),
    "subject": ("subject", "subj", "patient", "participant", "pid"),
    "split": ("split", "fold", "set", "subset", "partition"),
    "drawn": ("drawn", "labelsdrawn", "drawnlabel"),
}
_FROM_TAGS = "DICOM patient"
_SPLITS = {
    **dict.fromkeys(("", "train", "training", "unlabelled", "unlabeled"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def read_case_list(path: Path, masks: bool = True) -> Dataset:
    rows, more, errors, tagged = [], [], [], dict[str, str]()
    table = read_table(path, _columns, required=("image",), example="image,label,subject,split")
    for line, cells in table.rows:
        try:
            if not cells["image"]:
                raise FileError(path, f"line {line} has no image. Fill it in, or remove the row.")
            split = _split(cells.get("split", ""), path, line)
            channels = sorted((key for key in cells if key.startswith("image")), key=lambda key: int(key[5:] or -1))
            images = [listed_file(cells[key], path) for key in channels if cells[key]]
            labels = {
                key: listed_file(cell, path) for key, cell in cells.items() if masks and cell and _kind(key) == "label"
            }
        except FileError as error:
            errors.append(Finding.of(error))
            continue
        subject = _subject(cells.get("subject", ""))
        # The tags of its first series give such a subject back, so that models recognise it in other data too.
        if subject and subject.startswith(_FROM_TAGS.casefold()):
            own_tags = series_summary(images[0])
            subject = tagged.setdefault(subject, (own_tags and own_tags.subject) or subject)
        rows.append((images, next(iter(labels.values()), None), subject))
        structures = [
            Segment(file=file, name=key.removeprefix("label:"), value=0, whole_file=True)
            for key, file in labels.items()
        ]
        segments = None if labels.keys() <= {"label"} else tuple(structures)
        names = tuple(_channel_name(table.headings[key]) for key in channels if cells[key])
        own = {"segments": segments, "drawn_as_listed": cells.get("drawn", ""), "channels": names if any(names) else ()}
        more.append((split, own))
    named, clashes = name_cases(rows)
    placed = {case.model_copy(update=own): split for case, (split, own) in zip(named, more, strict=True) if case}
    sides: dict[str, str] = {}
    for case, split in placed.items():
        if case.label and case.subject and sides.setdefault(case.subject, split) != split:
            message = f"puts the subject of {case.name} in both {sides[case.subject]} and {split}. Choose one."
            errors.append(Finding(file=str(path), message=message))
    folds, reserved = listed_folds({case.name: split for case, split in placed.items() if case.label})
    folds = folds or {}
    for number, fold in folds.items():
        maskless = tuple(case.name for case, split in placed.items() if not case.label and split == str(number))
        folds[number] = fold.model_copy(update={"val": fold.val + maskless})
    misnamed = _misnamed_columns(table)
    return Dataset(
        source=path,
        cases=tuple(sorted(placed, key=lambda case: case.name)),
        folds=folds or None,
        reserved=reserved + tuple(c.name for c, split in placed.items() if not c.label and split in ("val", "test")),
        errors=tuple(errors + clashes),
        warnings=(Finding(file=str(path), message=misnamed),) if misnamed else (),
    )


def write_case_list(dataset: Dataset, path: Path) -> None:
    """A list that gives the same cases, subjects and given folds. A file with other content is never replaced."""
    splits = {name: str(number) for number, fold in (dataset.folds or {}).items() for name in fold.val}
    splits |= dict.fromkeys(dataset.reserved + dataset.test_scans, "test")
    subjects = _shown_subjects(dataset.cases)
    rows = [
        _cells(case, path.parent) | {"subject": subjects[case.subject], "split": splits.get(case.name, "")}
        for case in dataset.cases
    ]
    headings = sorted({key: None for row in rows for key in row}, key=lambda key: list(_COLUMNS).index(_kind(key)))
    # With the mark at its start, Excel reads the file as UTF-8.
    content = to_csv([{key: row.get(key, "") for key in headings} for row in rows]).encode("utf-8-sig")
    if path.is_dir() or (path.exists() and path.read_bytes() != content):
        raise FileError(path, "exists. Remove it, or give another file.")
    with atomic_write(path) as file:
        file.write(content)


def _cells(case: Case, folder: Path) -> dict[str, str]:
    paths = {f"image{number if number > 1 else ''}": image for number, image in enumerate(case.images, start=1)}
    if case.channels and all(case.channels):
        paths = {f"image:{name}": image for name, image in zip(case.channels, case.images, strict=True)}
    if any(each.whole_file or each.file != case.label for each in case.segments or ()):
        for name, file in dict.fromkeys((each.name, each.file) for each in case.segments or ()):
            # Several files may have a segment of one name, which is then read from the files themselves.
            headings = (f"label:{name} {number}" if number > 1 else f"label:{name}" for number in itertools.count(1))
            paths[next(each for each in headings if each not in paths)] = file
    elif case.label:
        paths["label"] = case.label
    # A leading dot keeps a name such as `=1` from being a formula.
    cells = {key: f"./{p.relative_to(folder)}" if p.is_relative_to(folder) else str(p) for key, p in paths.items()}
    if case.drawn_as_listed:
        cells["drawn"] = case.drawn_as_listed
    return cells


def _shown_subjects(cases: Sequence[Case]) -> dict[str | None, str]:
    """A subject that the paths show anyway stays readable. One from DICOM tags is only numbered."""
    subjects = dict.fromkeys(case.subject for case in cases if case.subject)
    tagged = [subject for subject in subjects if subject.startswith("dicom-")]
    numbered = {subject: f"{_FROM_TAGS} {number}" for number, subject in enumerate(tagged, start=1)}
    return {None: "", **{subject: numbered.get(subject, subject) for subject in subjects}}


def _misnamed_columns(table: Table) -> str:
    """A warning if the table both lacks a column and has one that was not understood, and otherwise nothing."""
    lacking = " or ".join(name for name in _COLUMNS if name not in ("drawn", *map(_kind, table.columns)))
    if not (lacking and table.unused):
        return ""
    return f"has no {lacking} column, and {first_few(table.unused)} went unused. Rename a column if it is misnamed."


def _columns(headings: list[str]) -> list[str | None]:
    columns = _from_channel_one([_column(heading) for heading in headings])
    # Beside an image column, or alone, a heading such as `ct` may be anything.
    bare_count = "image" not in columns and len(headings) > 1
    named = [
        index for index, heading in enumerate(headings) if _channel_name(heading) and (bare_count or ":" in heading)
    ]
    last = max((int(column[5:] or 1) for column in columns if column and _kind(column) == "image"), default=0)
    for number, index in enumerate(named, start=last + 1):
        columns[index] = f"image{number if number > 1 else ''}"
    return columns


def _channel_name(heading: str) -> str:
    """The name in a heading such as `image:flair`, `flair` or `flair_path`. Empty for any other."""
    kind, _, name = heading.partition(":")
    if kind.strip().lower() in (*_COLUMNS["image"], "channel"):
        return name.strip()
    bare = re.sub(r"^(image|img) | (image|img|path|file)$", "", plain(heading))
    return bare if SEQUENCES.fullmatch(bare) else ""


def _from_channel_one(columns: list[str | None]) -> list[str | None]:
    """People number channels from 0, from 1, or from 2 after a plain `image`."""
    numbered = [column for column in columns if column and re.fullmatch(r"image\d+", column)]
    first = min(numbered, key=lambda column: int(column[5:]), default=None)
    if "image" in columns:
        return [f"image{int(column[5:]) + 2}" if column in numbered and column else column for column in columns]
    return ["image" if column and column == first else column for column in columns]


def _kind(column: str) -> str:
    return re.split(r"[\d:]", column)[0]


def _column(heading: str) -> str | None:
    word = re.sub(r"[\W_]", "", heading.lower())
    if channel := re.fullmatch(r"(?:image|img|channel)(\d{1,4})", word):
        return f"image{int(channel[1])}"
    kind, _, structure = heading.partition(":")
    if structure.strip() and kind.strip().lower() in _COLUMNS["label"]:
        return f"label:{structure.strip()}"
    for name, spellings in _COLUMNS.items():
        if is_spelling(heading, spellings, "id|name|no|number" if name == "subject" else FILE_ENDINGS):
            return name
    return None


def _subject(cell: str) -> str | None:
    # Spreadsheets drop leading zeros and add decimals, so such spellings count as one subject. Merging two subjects
    # by mistake is harmless, but splitting one could put the same person in both training and validation.
    cell = " ".join(unicodedata.normalize("NFKC", cell).split())
    number = re.fullmatch(r"'?(\d+)([.,]0+)?", cell)
    return str(int(number[1])) if number else cell.casefold() or None


def _split(cell: str, path: Path, line: int) -> str:
    if number := re.fullmatch(r"(?:fold)?[ _]?(\d+)([.,]0+)?", cell.lower()):
        return str(int(number[1]))
    if cell.lower() not in _SPLITS:
        raise FileError(path, f"line {line} has the split '{cell}'. Write train, val, test or a fold number.")
    return _SPLITS[cell.lower()]
