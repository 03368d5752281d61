"""The `segtrial` command: parsing, messages and exit codes."""

import errno
import io
import logging
import os
import signal
import sys
import traceback
from collections.abc import Sequence

from segtrial.errors import InputError, SegtrialError, causes, is_disk_full
from segtrial.system import interrupts, time_limit
from segtrial.system.start_up import claim_process
from segtrial.text import without_passwords

logger = logging.getLogger("segtrial")


def run(arguments: Sequence[str]) -> int:
    """Run one command, and return its exit code.

    The code is 0 for success, 2 for bad input or settings, 75 after SIGUSR1, 130 after Ctrl-C, and otherwise 1.
    """
    # These take a moment to import, in which `main` must already handle signals.
    from cyclopts import CycloptsError

    from segtrial.cli.app import app
    from segtrial.cli.output import print_json
    from segtrial.system.progress import TerminalHandler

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
        code, message = interrupts.EXIT_CODE, interrupts.MESSAGE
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
    interrupts.listen()
    try:
        sys.exit(run(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(interrupts.EXIT_CODE)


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
