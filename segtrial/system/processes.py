"""Call a function in a process of its own, which frees all its memory when it ends and may die without harm.

`multiprocessing` would run the user's script again, and is refused on Dask's workers. A pool of processes, such as
loky's, would pass on neither the log nor SLURM's warning of the time limit.
"""

import errno
import logging
import os
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection, Pipe
from types import FrameType, SimpleNamespace
from typing import Any, TypeVar

import cloudpickle

from segtrial.errors import SegtrialError, is_disk_full
from segtrial.plugins.loading import Snapshot
from segtrial.system import interrupts, time_limit
from segtrial.system.forking import ForkedProcess, ForkServer
from segtrial.system.start_up import claim_process

T = TypeVar("T")
Monitor = Callable[[int], None]
"""Called often with the id of the running process. If it raises, the process is killed and the error passed on."""
_POLL_SECONDS, _STOP_SECONDS = 0.05, 60
_fork_server: ContextVar[ForkServer | None] = ContextVar("fork_server", default=None)


class ProcessDied(SegtrialError):
    """The process ended without an answer."""


def in_own_process(function: Callable[..., T], *arguments: Any, monitor: Monitor | None = None) -> T:
    """Call `function` in a new process, which has this process's plug-ins and whose log comes out here."""
    call = Snapshot.take(), cloudpickle.dumps((function, arguments))
    ours, theirs = Pipe()
    with theirs:
        child = _start(theirs.fileno())
    try:
        ours.send(call)
        answer = _await_answer(ours, child.pid, monitor)
    except (EOFError, ConnectionError):
        raise ProcessDied(f"Its process ended with code {child.wait()}.") from None
    except Exception:
        child.kill()
        raise
    except BaseException:
        # Ctrl-C, or Prefect's cancellation. The child gets the time to end its work in order.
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


@contextmanager
def sharing_imports(function: Callable) -> Iterator[None]:
    """Import the function's module only once for all the processes that this thread starts inside the block."""
    # On macOS, the system's libraries do not survive a fork.
    if sys.platform != "linux":
        yield
        return
    with closing(ForkServer(serve, function)) as server:
        token = _fork_server.set(server)
        try:
            yield
        finally:
            _fork_server.reset(token)


def _start(descriptor: int) -> subprocess.Popen | ForkedProcess:
    if server := _fork_server.get():
        try:
            return server.fork(descriptor)
        except (EOFError, ConnectionError):
            raise ProcessDied("Its process ended before it had started.") from None
    command = [sys.executable, "-P", "-c", f"import {__name__}; {__name__}.serve({descriptor})"]
    return subprocess.Popen(command, pass_fds=[descriptor], stdin=subprocess.DEVNULL)


def serve(descriptor: int) -> None:
    """Run the new process: receive the call from the parent, and send back its result."""
    # The terminal signals both processes. The parent decides.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, _stop)
    time_limit.listen()
    claim_process()
    parent = Connection(descriptor)
    try:
        plugins, call = parent.recv()
        threading.Thread(target=_watch_parent, args=[parent], daemon=True).start()
        parent.send(_answer(plugins, call, parent))
    except (KeyboardInterrupt, EOFError):
        sys.exit(130)


def _await_answer(child: Connection, pid: int, monitor: Monitor | None) -> Any:
    warned = False
    while True:
        if time_limit.near.is_set() and not warned:
            child.send("The time limit is near.")
            warned = True
        if monitor:
            monitor(pid)
        if child.poll(_POLL_SECONDS):
            if not isinstance(message := child.recv(), logging.LogRecord):
                return message
            if (logger := logging.getLogger(message.name)).isEnabledFor(message.levelno):
                logger.handle(message)


def _answer(plugins: Snapshot, call: bytes, parent: Connection) -> Any:
    logger = logging.getLogger("segtrial")
    try:
        plugins.load()
        function, arguments = cloudpickle.loads(call)
        # After the imports, since Prefect's sets handlers of its own.
        logger.handlers, logger.propagate = [QueueHandler(SimpleNamespace(put_nowait=parent.send))], False
        logger.setLevel(logging.INFO)
        return function(*arguments)
    except (SegtrialError, time_limit.TimeLimit) as error:
        return error
    except Exception as error:
        if is_disk_full(error):
            return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), getattr(error, "filename", None))
        # Not every library's errors can be pickled, so the traceback goes to the log.
        logger.error("%s", traceback.format_exc().rstrip())
        return SegtrialError(f"{type(error).__name__}: {error}")
    finally:
        logger.handlers = []


def _watch_parent(parent: Connection) -> None:
    """Receive the parent's warning of the time limit, and exit when the parent dies."""
    try:
        while parent.recv():
            time_limit.near.set()
    finally:
        os._exit(1)


def _stop(received: int, frame: FrameType | None) -> None:
    # SLURM and the parent may each send one, and the second would cut the shutdown short.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    interrupts.interrupt(received, frame)
