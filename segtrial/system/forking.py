"""A fork server: new processes are forked from one that has done the imports, and so start seconds sooner.

Each run of a comparison would otherwise import TensorFlow, Prefect and MLflow again. The standard library's fork server
does not fit: it runs the user's script again, and keeps the environment of the first workspace that used it.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle

from segtrial.system.start_up import claim_process


class ForkedProcess:
    """A process that a `ForkServer` started. It has the methods of `subprocess.Popen` that segtrial uses."""

    def __init__(self, server: Connection) -> None:
        self._server, self.pid = server, int(server.recv())
        self._code: int | None = None

    def wait(self, timeout: float | None = None) -> int:
        if self._code is None:
            if not self._server.poll(timeout):
                raise subprocess.TimeoutExpired(str(self.pid), timeout or 0)
            try:
                self._code = int(self._server.recv())
            except (EOFError, ConnectionError):
                # Only the server could tell how the process ended, and something has killed that.
                self._code = -signal.SIGKILL
        return self._code

    def terminate(self) -> None:
        self._signal(signal.SIGTERM)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    def _signal(self, number: int) -> None:
        if self._code is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)


class ForkServer:
    """A process that imports modules and does no other work, so that it is safe to fork. One fork runs at a time."""

    def __init__(self, main: Callable[[int], None], preload: Callable) -> None:
        """Each fork calls `main` with a file descriptor, and finds the module that defines `preload` imported."""
        self._functions = main, preload
        self._start()

    def fork(self, descriptor: int) -> ForkedProcess:
        if self._process.poll() is not None:
            self.close()
            self._start()
        send_handle(self._connection, descriptor, self._process.pid)
        return ForkedProcess(self._connection)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-P", "-c", f"import {__name__}; {__name__}.serve({theirs.fileno()})"]
            self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL)
        self._connection.send(self._functions)


def serve(descriptor: int) -> None:
    """Run the fork server. It ends with its parent, whatever signals the terminal or SLURM send."""
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    claim_process()
    parent = Connection(descriptor)
    try:
        # Unpickling the two functions imports their modules.
        main, _ = parent.recv()
        while True:
            handle = recv_handle(parent)
            if not (pid := os.fork()):
                break
            os.close(handle)
            parent.send(pid)
            parent.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    except (EOFError, ConnectionError):
        return
    parent.close()
    main(handle)
