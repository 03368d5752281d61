"""Tables for the terminal. No word is split or cropped, so that an id or a model's URI can be copied."""

from collections.abc import Mapping, Sequence

from rich import box
from rich.cells import cell_len
from rich.table import Table

Rows = Sequence[Mapping[str, str]]


def fitted_table(rows: Rows, terminal_width: int) -> Table:
    """Headings wrap first, and then cells. A table that would still be too wide keeps each row on one line."""
    columns = {heading: [row[heading] for row in rows] for heading in rows[0]}
    widths = [_longest([heading, *cells]) for heading, cells in columns.items()]
    whole_cells = [_longest([*heading.split(), *cells]) for heading, cells in columns.items()]
    whole_words = [_longest(" ".join([heading, *cells]).split()) for heading, cells in columns.items()]
    # Two spaces lie between columns, and one at each edge.
    room = terminal_width - 2 * len(columns)
    widths = _narrowed(widths, whole_cells, room)
    if sum(whole_words) <= room:
        widths = _narrowed(widths, whole_words, room)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 1, 0, 0), width=sum(widths) + 2 * len(columns))
    for position, (heading, width) in enumerate(zip(columns, widths, strict=True)):
        # By default Rich ends a full line of wide characters with an ellipsis, if a space follows it.
        table.add_column(heading, justify="right" if position else "left", width=width, overflow="fold")
    for row in rows:
        table.add_row(*row.values())
    return table


def _longest(texts: Sequence[str]) -> int:
    return max(map(cell_len, texts), default=0)


def _narrowed(widths: Sequence[int], least: Sequence[int], room: int) -> list[int]:
    """Narrow the columns that can spare most, until all fit the room or have their least width."""
    narrowed = list(widths)
    for index in sorted(range(len(widths)), key=lambda index: least[index] - widths[index]):
        excess = max(0, sum(narrowed) - room)
        narrowed[index] = max(least[index], widths[index] - excess)
    return narrowed
