"""Results on the terminal, or as JSON."""

from __future__ import annotations

import json
import logging
import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pydantic_core import to_jsonable_python
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table

from segtrial.cli.options import CommonFlags
from segtrial.settings import Window
from segtrial.storage.workspace import Workspace
from segtrial.text import format_size

if TYPE_CHECKING:
    from segtrial.comparison.folds import CrossvalResult
    from segtrial.comparison.results import CompareResult
    from segtrial.data.findings import Finding
    from segtrial.evaluation.scores import ScoreResult
    from segtrial.runs.results import TrainResult
    from segtrial.tuning.candidates import TuneResult

logger = logging.getLogger(__name__)
Rows = Sequence[Mapping[str, str]]


def show(
    result: Any,
    common: CommonFlags,
    tables: Sequence[Rows] = (),
    facts: Mapping[str, object] | None = None,
    notes: Sequence[str] = (),
) -> None:
    """Print a result. With `--json`, stdout has only the JSON, and the text for people goes to stderr."""
    console = Console(stderr=common.json, highlight=False, markup=False, emoji=False)
    for rows in filter(None, tables):
        console.print(_fitted_table(rows, console.width), crop=False)
    for note in notes:
        console.print(note, soft_wrap=True)
    width = max(map(len, facts or {}), default=0)
    for name, value in (facts or {}).items():
        console.print(f"{name + ':':<{width + 2}}{value}", soft_wrap=True)
    if common.json:
        print_json(result)


def print_json(result: Any) -> None:
    try:
        print(json.dumps(to_jsonable_python(result), allow_nan=False, indent=1), flush=True)
    except BrokenPipeError:
        # The reader, such as `head`, has all that it wants. Python would try the pipe again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def scores(
    result: ScoreResult, common: CommonFlags, facts: Mapping[str, object] | None = None, volumes: bool = False
) -> None:
    from segtrial.reporting.tables import label_rows, lesion_rows, size_rows

    # A scan with two empty masks has no row, but it is among a label's scans.
    scans = [label.detection.scans for label in result.labels if label.detection]
    cases = max([len({row.case for row in result.cases}), *scans])
    counts = "{missed:.0f} missed (Dice 0), {both_empty:.0f} left out with both empty"
    if result.metrics.get("marked_negative_scans"):
        counts += ", {marked_negative_scans:.0f} left out that only the prediction has"
    if result.metrics.get("partial"):
        counts += ", {partial:.0f} with a partial reference"
    scored = f"{cases} cases; of their labels, {counts.format(**result.metrics)}" if cases else "no case"
    # One bin of sizes would only repeat the label's row.
    varied = {name: each for name, each in result.lesions().items() if len(each.by_size) > 1}
    tables = [label_rows(result, volumes), lesion_rows(result.lesions()), size_rows(varied)]
    show(result, common, tables, {"Scored": scored, **(facts or {})})


def training(
    result: TrainResult | CrossvalResult, common: CommonFlags, facts: Mapping[str, object] | None = None
) -> None:
    use = f"segtrial predict {shlex.quote(result.model_uri)} SCANS OUT{workspace_flag(common)}"
    scores(result, common, {"Model": result.model_uri, "Use it": use, **(facts or {}), **where(result.run_url, common)})


def comparison(result: CompareResult, common: CommonFlags) -> None:
    from segtrial.reporting.report import by_heading, reading_notes
    from segtrial.reporting.tables import method_lesion_rows, method_rows

    notes = [
        "\n  ".join([f"{heading}:", *(contrast.text for contrast in contrasts)])
        for heading, contrasts in by_heading(result.verdicts).items()
    ]
    facts = {"Report": result.report, **where(result.run_url, common)}
    show(
        result,
        common,
        [method_rows(result.methods), method_lesion_rows(result.methods)],
        facts,
        [*notes, *reading_notes(result.verdicts, result.matched_by), ""],
    )


def tuning(result: TuneResult, common: CommonFlags) -> None:
    from segtrial.tuning.candidates import candidate_rows

    own, best = result.candidates[0], result.recommended
    gain = f"; {own.seconds / best.seconds:.1f}x the speed of the first" if own.seconds and best.seconds else ""
    facts = {
        "Measured on": f"{len(result.validation_cases)} cases; {result.left_out} left out that the model learned from",
        "Recommended": best.name + gain,
        "Use it": f"give validate or predict -c {shlex.quote(str(result.settings))}",
    }
    show(result, common, [candidate_rows(result.candidates)], facts | where(result.run_url, common))


def windows(window: Window) -> str:
    switches = [name for name, value in window if value is True]
    return ", ".join([format_size(window.roi or ()), f"overlap {window.overlap:g}", *switches])


def report_errors(errors: Sequence[Finding]) -> int:
    """Name every error, and return the exit code."""
    for error in errors:
        logger.error("%s", error)
    return 2 if errors else 0


def where(run_url: str, common: CommonFlags) -> dict[str, str]:
    served = os.environ.get("MLFLOW_TRACKING_URI") or Workspace.locate(common.workspace).running.exists()
    return {"MLflow": run_url} | ({} if served else {"To see it": f"segtrial up{workspace_flag(common)}"})


def workspace_flag(common: CommonFlags) -> str:
    return f" --workspace {shlex.quote(str(common.workspace))}" if common.workspace else ""


def _fitted_table(rows: Rows, terminal_width: int) -> Table:
    """Fit a table to the terminal without splitting or cropping a word, so that an id or a URI can be copied.

    Headings wrap first, and then cells. A table that would still be too wide keeps each row on one line.
    """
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
