"""A server as a child process, with its output in the workspace's logs."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Self

import httpx

from segtrial.errors import SegtrialError
from segtrial.storage.workspace import Workspace
from segtrial.text import without_passwords

LOOPBACK = "127.0.0.1"
_START_SECONDS = 300
_MAX_LOG_BYTES = 10 * 2**20


class Server:
    """Runs `python -m` with `arguments` for the length of a `with` block."""

    def __init__(self, name: str, arguments: Sequence[str], env: Mapping[str, str], workspace: Workspace) -> None:
        self.name, self.log = name, workspace.logs / f"{name}.log"
        workspace.logs.mkdir(exist_ok=True)
        if self.log.exists() and self.log.stat().st_size > _MAX_LOG_BYTES:
            self.log.replace(self.log.with_suffix(".old.log"))
        # -P keeps the user's folder off the import path, where any file could shadow a library.
        python = [sys.executable, "-P", "-m"]
        self.command, self.env = [*python, "segtrial.services.guard", *python, *arguments], {**os.environ, **env}
        self.process = self._start()

    def restart(self) -> None:
        self.__exit__()
        self.process = self._start()

    def _start(self) -> subprocess.Popen:
        with self.log.open("ab") as output:
            return subprocess.Popen(
                self.command,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=self.env,
                start_new_session=True,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        self.process.communicate()

    def wait_until(self, ready: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not ready():
            self.require_alive()
            if time.monotonic() > deadline:
                raise SegtrialError(f"{self.name} did not start within {_START_SECONDS} seconds. See {self.log}.")
            time.sleep(0.05)

    def require_alive(self) -> None:
        if self.process.poll() is not None:
            ending = "\n".join(self.log.read_text(errors="replace").splitlines()[-8:])
            raise SegtrialError(f"{self.name} stopped. The end of {self.log}:\n{without_passwords(ending)}")


def answers(url: str) -> bool:
    with suppress(httpx.HTTPError):
        return httpx.get(url, timeout=5, trust_env=False).is_success
    return False


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return probe.getsockname()[1]
