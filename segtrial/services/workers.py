"""Set up and check each Dask worker before its first task."""

import os
import socket
import subprocess
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from distributed import Client, Worker, WorkerPlugin

from segtrial.errors import InputError
from segtrial.plugins.loading import Snapshot, unload
from segtrial.runs.identity import source_digest
from segtrial.services.session import open_store, require_prefect
from segtrial.storage.workspace import Workspace


@dataclass
class Setup(WorkerPlugin):
    """Gives a worker the command's variables and plug-ins. A local worker also gets its part of the cores and GPUs."""

    variables: dict[str, str]
    local_workers: int | None
    cores: int
    plugins: Snapshot
    name = "segtrial"

    def setup(self, worker: Worker) -> None:
        self.before = dict(os.environ)
        # Several progress bars would overwrite each other.
        os.environ.update(self.variables, TTY_COMPATIBLE="0")
        if self.local_workers:
            os.environ.update(local_share(int(str(worker.name)), self.local_workers, self.cores, _visible_gpus()))
        # The plug-ins are loaded last, because they import TensorFlow, which reads the variables above.
        self.plugins.load()

    def teardown(self, worker: Worker) -> None:
        unload()
        for name in self.variables:
            del os.environ[name]
        os.environ.update(self.before)


def local_share(index: int, workers: int, cores: int, gpus: Sequence[str]) -> dict[str, str]:
    """The variables that give one worker its cores and GPUs.

    Every worker gets the same number of each, so that a budget in minutes means the same on all of them.
    """
    limits = {"SEGTRIAL_THREADS": str(max(1, cores // workers))}
    if gpus:
        each = max(1, len(gpus) // workers)
        first = (index * each) % len(gpus)
        limits["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[first : first + each])
    return limits


def require_reach(client: Client, workspace: Workspace, paths: Sequence[Path]) -> None:
    """Check that the workers connected so far can reach the files, locks and servers, and run the same code."""
    name = f"reach-{uuid.uuid4().hex}"
    try:
        with workspace.lock(name):
            found = client.run(_why_unusable, workspace, name, paths, source_digest(), on_error="return")
    finally:
        (workspace.root / "locks" / f"{name}.lock").unlink(missing_ok=True)
    if problems := sorted({str(problem) for problem in found.values() if problem}):
        raise InputError("\n  ".join(["The workers cannot start:", *problems]))


def _why_unusable(workspace: Workspace, lock: str, paths: Sequence[Path], source: str) -> str | None:
    host = socket.gethostname()
    if unseen := [path for path in (workspace.marker, *paths) if not path.exists()]:
        return f"{host} does not see {unseen[0]}. Put the data and the workspace on a shared file system."
    if not workspace.is_locked(lock):
        return f"File locks in {workspace.root} do not reach {host}. Use a file system mounted with flock."
    if source != source_digest():
        return f"{host} has another version of segtrial. Start the workers from the same environment."
    try:
        require_prefect(os.environ["PREFECT_API_URL"])
        open_store(workspace)
    except InputError as error:
        return f"From {host}: {error} A server must listen on an address that the nodes reach, as with `up --host`."
    return None


def _visible_gpus() -> list[str]:
    """List the GPUs without importing TensorFlow, which would claim them all."""
    if (stated := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in stated.split(",") if name]
    with suppress(OSError, subprocess.CalledProcessError):
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, check=True).stdout.split()
    return []
