"""Part of a flow in a process of its own.

TensorFlow never frees what it has traced and compiled, about 170 MB a training. In one process a long comparison would
run out of memory, and each run's peak would count the runs before it.
"""

import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection, Pipe
from types import SimpleNamespace
from typing import Any, TypeVar

import cloudpickle

from segtrial.errors import SegtrialError
from segtrial.training import time_limit

T = TypeVar("T")
_POLL_SECONDS, _STOP_SECONDS = 0.2, 60


class ProcessDied(SegtrialError):
    """The process ended without an answer."""


def in_own_process(function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` in a new process. Its tasks belong to this flow run, and its log comes out here."""
    from prefect.context import serialize_context

    ours, theirs = Pipe()
    # Not multiprocessing, which would run a user's script again and is refused on Dask's workers.
    with theirs:
        command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
        child = subprocess.Popen(command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL)
    try:
        ours.send_bytes(cloudpickle.dumps((serialize_context(), function, arguments)))
        answer = _await_answer(ours)
    except (EOFError, ConnectionError):
        raise ProcessDied(
            f"Its process ended with code {child.wait()}. If memory ran out, lower batch or patch."
        ) from None
    except BaseException:
        child.terminate()
        raise
    finally:
        try:
            child.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            child.kill()
            child.wait()
        finally:
            ours.close()
    if isinstance(answer, BaseException):
        raise answer
    return answer


def _await_answer(child: Connection) -> Any:
    told = False
    while True:
        if time_limit.near.is_set() and not told:
            child.send(told := True)
        if child.poll(_POLL_SECONDS):
            if not isinstance(message := child.recv(), logging.LogRecord):
                return message
            if (logger := logging.getLogger(message.name)).isEnabledFor(message.levelno):
                logger.handle(message)


def _follow(parent: Connection) -> None:
    """Take the parent's warning of the time limit, and die with it."""
    try:
        while parent.recv():
            time_limit.near.set()
    finally:
        os._exit(1)


def _stop(*_: object) -> None:
    # SLURM and the parent may each send one, and the second would cut the clean-up short.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise KeyboardInterrupt


def _serve(parent: Connection) -> None:
    call = parent.recv_bytes()
    threading.Thread(target=_follow, args=[parent], daemon=True).start()

    from prefect.context import hydrated_context

    context, function, arguments = cloudpickle.loads(call)
    with hydrated_context(context):
        logger = logging.getLogger("segtrial")
        logger.handlers, logger.propagate = [QueueHandler(SimpleNamespace(put_nowait=parent.send))], False
        try:
            answer = function(*arguments)
        except (SegtrialError, time_limit.TimeLimit) as error:
            answer = error
        except Exception as error:
            # Not every library's errors can be pickled.
            answer = SegtrialError(f"{type(error).__name__}: {error}")
    logger.handlers = []
    parent.send(answer)


if __name__ == "__main__":
    # The terminal signals both processes. The parent decides.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, _stop)
    time_limit.listen()
    try:
        _serve(Connection(int(sys.argv[1])))
    except KeyboardInterrupt:
        sys.exit(130)
