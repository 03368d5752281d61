"""Show messages and progress. Progress is a bar in a terminal, and otherwise an occasional log line."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta

import rich.progress
from rich.console import Console
from rich.control import Control
from rich.segment import ControlType

from segtrial.system.machine import Progress
from segtrial.text import without_passwords

console = Console(stderr=True, highlight=False, markup=False, emoji=False)
logger = logging.getLogger(__name__)
_LINE_SECONDS = 15.0


class TerminalHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix, style = {logging.WARNING: ("Warning: ", "yellow"), logging.ERROR: ("Error: ", "red")}.get(
            record.levelno, ("", None)
        )
        if console.is_terminal:
            # Clear the line first, because a run in another process may have drawn its progress bar there.
            console.control(Control(ControlType.CARRIAGE_RETURN, (ControlType.ERASE_IN_LINE, 2)))
        console.print(prefix + without_passwords(record.getMessage()), style=style, soft_wrap=True)


def show_messages() -> None:
    """Show segtrial's log in a script or notebook, unless that has set up logging itself."""
    ours = logging.getLogger("segtrial")
    handlers = [*ours.handlers, *logging.getLogger().handlers]
    # Prefect and TensorFlow add handlers of their own when they are imported.
    if all(type(handler).__module__.startswith(("prefect.", "absl.")) for handler in handlers):
        ours.addHandler(TerminalHandler())
        ours.setLevel(ours.level or logging.INFO)


@contextmanager
def show_progress(title: str, figures: Mapping[str, str] | None = None) -> Iterator[Progress]:
    """`figures` are shown by their names beside the progress. The caller may change them meanwhile."""
    columns = (
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.TaskProgressColumn(),
        rich.progress.TimeRemainingColumn(),
        rich.progress.TextColumn("left{task.fields[figures]}", markup=False),
    )
    # Rich's default period of 30 seconds gives no estimate at all when one scan takes longer.
    bar = rich.progress.Progress(
        *columns, console=console, transient=True, refresh_per_second=2, speed_estimate_period=3600
    )
    task = bar.add_task(title, total=1.0, figures="")
    due = time.monotonic() + _LINE_SECONDS

    def update(fraction: float) -> None:
        nonlocal due
        shown = "".join(f", {name} {value}" for name, value in (figures or {}).items())
        bar.update(task, completed=fraction, figures=shown)
        if not console.is_terminal and time.monotonic() > due and (left := bar.tasks[0].time_remaining):
            logger.info("%s: %.0f%%, %s left%s", title, 100 * fraction, timedelta(seconds=round(left)), shown)
            due = time.monotonic() + _LINE_SECONDS

    if console.is_terminal:
        with bar:
            yield update
    else:
        yield update
