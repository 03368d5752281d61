"""Read a CSV table as people save it: in any common encoding, with any separator, and perhaps under a title."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from segtrial.errors import FileError
from segtrial.text import read_text

FILE_ENDINGS = "path|file|filename|filepath"
"""What people add to the heading of a column of files."""
_EMPTY = {"", "-", "na", "n/a", "#n/a", "nan", "none", "null"}
_HEADER_WITHIN_LINES = 50

ColumnNamer = Callable[[list[str]], list[str | None]]
"""From a row of headings to the name of each one's column, or None for a heading that means nothing to the reader."""


class Table(NamedTuple):
    rows: list[tuple[int, dict[str, str]]]
    """Each row's line number, and its cells by column."""
    columns: list[str]
    unused: list[str]
    """The headings that name no column."""
    headings: dict[str, str]
    """Each column's heading as it is written."""


def read_table(path: Path, name_columns: ColumnNamer, required: Sequence[str], example: str) -> Table:
    """Read the rows under the header that has the `required` columns. `example` is a header to suggest if none has.

    Empty rows and comments are left out, and cells such as `N/A` count as empty.
    """
    lines = read_text(path).split("\n")
    if not (header := _find_header(lines, name_columns, required)):
        wanted = " and ".join(f"`{name}`" for name in required)
        raise FileError(path, f"has no {wanted} column. Save a CSV with the header {example}.")
    start, delimiter, headings = header
    names = name_columns(headings)
    if twice := sorted({name for name in names if name and names.count(name) > 1}):
        raise FileError(path, f"has more than one column for {' and '.join(twice)}. Keep one, or rename the rest.")
    columns = {name: index for index, name in enumerate(names) if name}
    reader = csv.reader(io.StringIO("\n".join(lines[start + 1 :])), delimiter=delimiter, skipinitialspace=True)
    rows = []
    try:
        for cells in reader:
            cells = ["" if cell.strip().lower() in _EMPTY else cell.strip() for cell in cells]
            row = {name: cells[index] if index < len(cells) else "" for name, index in columns.items()}
            is_comment = bool(cells) and cells[0].startswith("#") and not any(cells[1:]) and ".nii" not in cells[0]
            # Lists that were joined end to end repeat their header.
            is_header = cells == headings or all(name_columns([row[name]]) == [name] for name in required)
            if any(row.values()) and not is_comment and not is_header:
                rows.append((start + 1 + reader.line_num, row))
    except csv.Error as error:
        raise FileError(path, f"line {start + 1 + reader.line_num} is not CSV ({error}). Save it again.") from error
    unused = [heading.strip() for heading, name in zip(headings, names, strict=True) if heading.strip() and not name]
    return Table(rows, list(columns), unused, {name: headings[index] for name, index in columns.items()})


def is_spelling(heading: str, words: Sequence[str], endings: str) -> bool:
    """Whether the heading is one of the words, perhaps as a plural or with one of the endings, which `|` separates.

    Letter case, spaces and punctuation do not count, so ` Image Path ` is a spelling of `image`.
    """
    letters = re.sub(r"[\W_]", "", heading.lower())
    return bool(re.fullmatch(rf"({'|'.join(words)})s?({endings})?", letters))


def _find_header(
    lines: list[str], name_columns: ColumnNamer, required: Sequence[str]
) -> tuple[int, str, list[str]] | None:
    """The index, delimiter and headings of the line that names the most columns, the required ones among them."""
    best, most = None, 0
    for start, line in enumerate(lines[:_HEADER_WITHIN_LINES]):
        for delimiter in ",;\t|":
            headings = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
            names = [name for name in name_columns(headings) if name]
            if set(required) <= set(names) and len(names) > most:
                best, most = (start, delimiter, headings), len(names)
    return best
