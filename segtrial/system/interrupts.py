"""Stop a command in order on Ctrl-C, SIGTERM or SIGHUP, so that queued jobs are cancelled and servers are stopped.

An exception that is raised during an import may be swallowed, turn into an `ImportError`, or leave the import's lock
held for good. So a signal waits until the import is over.
"""

import os
import signal
import sys
import traceback
from types import FrameType
from typing import Any

EXIT_CODE, MESSAGE = 130, "Interrupted. Run the same command to resume."
_RETRY_SECONDS = 0.05
_is_waiting = False


def listen() -> None:
    # A signal that is being ignored, as under `nohup`, stays ignored.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
            signal.signal(number, interrupt)
    sys.unraisablehook = _unraisable


def interrupt(_: int, frame: FrameType | None) -> None:
    """A signal handler. A second signal does not wait for an import."""
    if _is_waiting:
        _exit_now()
    _raise_or_wait(_, frame)


def _raise_or_wait(_: int, frame: FrameType | None) -> None:
    global _is_waiting
    _is_waiting = any("importlib._bootstrap" in each.f_code.co_filename for each, _ in traceback.walk_stack(frame))
    if not _is_waiting:
        raise KeyboardInterrupt
    signal.signal(signal.SIGALRM, _raise_or_wait)
    signal.setitimer(signal.ITIMER_REAL, _RETRY_SECONDS)


def _unraisable(report: Any) -> None:
    """Python drops an exception that is raised in a finaliser. During a flow, Prefect raises its own for SIGTERM."""
    if report.exc_type.__name__ in ("KeyboardInterrupt", "TerminationSignal"):
        _exit_now()
    sys.__unraisablehook__(report)


def _exit_now() -> None:
    """The servers end with this process, and the next command ends its runs."""
    os.write(2, f"Error: {MESSAGE}\n".encode())
    os._exit(EXIT_CODE)
