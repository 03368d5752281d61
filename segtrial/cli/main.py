"""The `segtrial` command: parsing, messages and exit codes."""

import errno
import io
import logging
import os
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from importlib import metadata

from cyclopts import App, CycloptsError, Parameter
from rich.control import Control
from rich.segment import ControlType

from segtrial import time_limit
from segtrial.cli import data, inference, service, training
from segtrial.cli.output import print_json
from segtrial.errors import InputError, SegtrialError
from segtrial.progress import console
from segtrial.text import without_passwords

app = App(
    name="segtrial",
    version=lambda: metadata.version("segtrial"),
    help="Train and fairly compare segmentation models for CT and MRI volumes.",
    help_format="plaintext",
    default_parameter=Parameter(negative=(), show_default=False),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)
_COMMANDS: tuple[Callable[..., int | None], ...] = (
    *(training.demo, data.download, data.check, data.init, training.train, training.compare),
    *(training.report, inference.validate, inference.tune, inference.predict, inference.score),
    *(service.up, service.retrain, service.rollback, service.export, service.clean),
)
for position, command in enumerate(_COMMANDS):
    app.command(command, sort_key=position)
app.register_install_completion_command()

logger = logging.getLogger("segtrial")


class _TerminalHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix, style = {logging.WARNING: ("Warning: ", "yellow"), logging.ERROR: ("Error: ", "red")}.get(
            record.levelno, ("", None)
        )
        if console.is_terminal:
            # The bar of a run in its own process may stand on this line.
            console.control(Control(ControlType.CARRIAGE_RETURN, (ControlType.ERASE_IN_LINE, 2)))
        console.print(prefix + without_passwords(record.getMessage()), style=style, soft_wrap=True)


def run(arguments: Sequence[str]) -> int:
    """Exit codes: 0 done, 2 the user's input or settings are at fault, 75 and 130 interrupted, 1 anything else."""
    if not any(isinstance(handler, _TerminalHandler) for handler in logger.handlers):
        logger.addHandler(_TerminalHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        return app(list(arguments), exit_on_error=False, print_error=False) or 0
    except (CycloptsError, InputError) as error:
        code, message = 2, str(error)
    except SegtrialError as error:
        code, message = 1, str(error)
    except time_limit.TimeLimit:
        code, message = os.EX_TEMPFAIL, "Stopped by SIGUSR1, with a checkpoint. The same command goes on from it."
    except KeyboardInterrupt:
        code, message = 130, "Interrupted. The same command goes on from where this one stopped."
    except Exception as error:
        code, message = _explain(error)
    logger.error("%s", message)
    if "--json" in arguments:
        print_json({"error": without_passwords(message)})
    return code


def main() -> None:
    time_limit.listen()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the terminal's encoding lacks must not cost the result.
        sys.stdout.reconfigure(errors="backslashreplace")
    # Like Ctrl-C, so that queued jobs are cancelled and servers stopped. What nohup ignores stays ignored.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    sys.exit(run(sys.argv[1:]))


def _explain(error: Exception) -> tuple[int, str]:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return 1, (
            f"There is no room to write {error.filename} ({error.strerror}). The last checkpoint is whole: "
            "free some space and run the same command again."
        )
    if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST):
        return 2, f"{error.filename}: cannot be used ({error.strerror}). Check the path and its rights."
    if "database or disk is full" in str(error):
        return 1, "The workspace's disk is full. Free some space and run the same command again."
    sys.stderr.write(without_passwords(traceback.format_exc()))
    return 1, f"{type(error).__name__}: {error}"
