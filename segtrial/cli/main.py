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

from segtrial.cli import data, inference, machine, records, registration, review, service, training
from segtrial.cli.output import print_json
from segtrial.errors import InputError, SegtrialError, causes, is_disk_full
from segtrial.system import time_limit
from segtrial.system.progress import TerminalHandler
from segtrial.system.start_up import claim_process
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
    training.demo,
    machine.doctor,
    data.download,
    data.check,
    data.init,
    training.train,
    training.crossval,
    training.compare,
    training.report,
    records.runs,
    records.models,
    inference.validate,
    inference.tune,
    inference.predict,
    review.review,
    inference.score,
    service.up,
    service.retrain,
    service.rollback,
    service.export,
    records.delete,
    service.clean,
)
for position, command in enumerate(_COMMANDS):
    app.command(command, sort_key=position)
_registration = App(name="registration", help="Align pairs of scans with VoxelMorph.", sort_key=len(_COMMANDS))
_registration.command(registration.train, sort_key=0)
_registration.command(registration.validate, sort_key=1)
_registration.command(registration.apply, sort_key=2)
app.command(_registration)
app.register_install_completion_command()

logger = logging.getLogger("segtrial")


def run(arguments: Sequence[str]) -> int:
    """Run one command, and return its exit code.

    The code is 0 for success, 2 for bad input or settings, 75 after SIGUSR1, 130 after Ctrl-C, and otherwise 1.
    """
    if not any(isinstance(handler, TerminalHandler) for handler in logger.handlers):
        logger.addHandler(TerminalHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        return app(list(arguments), exit_on_error=False, print_error=False) or 0
    except (CycloptsError, InputError) as error:
        code, message = 2, str(error)
    except SegtrialError as error:
        code, message = 1, str(error)
    except time_limit.TimeLimit:
        code, message = os.EX_TEMPFAIL, "Stopped by SIGUSR1, with a checkpoint. Run the same command to resume."
    except KeyboardInterrupt:
        code, message = 130, "Interrupted. Run the same command to resume."
    except Exception as error:
        code, message = _explain(error)
    logger.error("%s", message)
    if "--json" in arguments:
        print_json({"error": without_passwords(message)})
    return code


def main() -> None:
    if not hasattr(signal, "SIGUSR1"):
        sys.exit("segtrial needs Linux, or macOS on Apple silicon. On Windows, install it inside WSL 2.")
    time_limit.listen()
    claim_process()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Escape characters that the terminal cannot encode, instead of failing while the result is printed.
        sys.stdout.reconfigure(errors="backslashreplace")
    # Treat these signals like Ctrl-C, so that queued jobs are cancelled and servers are stopped.
    # A signal that is being ignored, as under `nohup`, stays ignored.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    sys.exit(run(sys.argv[1:]))


def _explain(error: Exception) -> tuple[int, str]:
    if is_disk_full(error):
        file = next(filter(None, (getattr(each, "filename", None) for each in causes(error))), "to the workspace")
        return 1, (
            f"There is no room to write {file}. The last checkpoint is intact: "
            "free some space and run the same command again."
        )
    if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST):
        return 2, f"{error.filename}: cannot be used ({error.strerror}). Check the path and its permissions."
    sys.stderr.write(without_passwords(traceback.format_exc()))
    return 1, f"{type(error).__name__}: {error}"
