"""Rows of values as CSV, and results that show as tables in a script or a notebook."""

import csv
import html
import io
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from segtrial.errors import InputError
from segtrial.settings.types import Frozen
from segtrial.storage.records import atomic_write

if TYPE_CHECKING:
    import pandas

Records = Sequence[Mapping[str, object]]
_MOST_SHOWN = 40


class Tabular(Frozen):
    """A result with a short `repr`, a table in a notebook, and data frames."""

    @abstractmethod
    def headline(self) -> str:
        """The result in a line or a few."""

    @abstractmethod
    def tables(self) -> dict[str, Records]:
        """The result's tables by name. The first is the one that a notebook shows."""

    def to_frame(self, table: str | None = None) -> "pandas.DataFrame":
        """One of `tables` as a data frame, by default the first."""
        import pandas

        tables = self.tables()
        if table is not None and table not in tables:
            raise InputError(f"There is no table '{table}'. Give one of {', '.join(tables)}.")
        return pandas.DataFrame(list(tables[table or next(iter(tables))]))

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.headline()}>"

    def __str__(self) -> str:
        return self.headline()

    def _repr_html_(self) -> str:
        lines = "<br>".join(map(html.escape, self.headline().splitlines()))
        table = self.to_frame().to_html(index=False, max_rows=_MOST_SHOWN, na_rep="", float_format="{:z.3f}".format)
        return f"<p>{lines}</p>{table}"


def to_csv(rows: Records) -> str:
    """CSV in which no text can act as a spreadsheet formula."""
    text = io.StringIO()
    lines = [list(rows[0]), *(row.values() for row in rows)] if rows else []
    csv.writer(text, lineterminator="\n").writerows(map(_without_formula, line) for line in lines)
    return text.getvalue()


def write_csv(path: Path, rows: Records) -> None:
    with atomic_write(path) as file:
        file.write(to_csv(rows).encode())


def _without_formula(cell: object) -> object:
    if not isinstance(cell, str) or cell.removeprefix("-").replace(".", "", 1).isdecimal():
        return cell
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
