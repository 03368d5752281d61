"""The folder that holds all that segtrial stores, and its locks."""

import logging
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from segtrial.errors import FileError
from segtrial.storage.records import Stored

logger = logging.getLogger(__name__)

_PROBE_SECONDS = 2
"""`is_locked` holds a free lock for a moment, which must not be taken for work."""
_FOLDERS = (
    *("artifacts", "cache", "comparisons", "crossvals", "logs", "outbox", "predicted", "predictions", "prefect"),
    *("registrations", "reports", "retraining", "runs", "splits", "subjects", "tuning"),
)
"""Those that hold anything of the scans."""


class WorkspaceMarker(Stored):
    VERSION = 1

    root: Path
    """Where the workspace was when MLflow's database last named it."""


@dataclass(frozen=True)
class Workspace:
    """One folder for all that segtrial stores."""

    root: Path

    @classmethod
    def locate(cls, folder: Path | str | None = None) -> Self:
        """The given folder, else `SEGTRIAL_WORKSPACE`, else `./segtrial-workspace`. Creates nothing."""
        folder = folder or os.environ.get("SEGTRIAL_WORKSPACE") or "segtrial-workspace"
        return cls(Path(folder).expanduser().resolve())

    @classmethod
    def open(cls, folder: Path | str | None = None) -> Self:
        """Locate the workspace, and create it for its owner alone if it is new."""
        workspace = cls.locate(folder)
        try:
            if workspace.marker.exists():
                WorkspaceMarker.read(workspace.marker)
                workspace._restore_closed_parts()
            else:
                workspace._make_private()
                WorkspaceMarker(root=workspace.root).write(workspace.marker)
        except (PermissionError, FileExistsError, NotADirectoryError) as error:
            raise FileError(
                workspace.root,
                f"cannot be a workspace ({error.strerror}). Give --workspace a writable folder.",
            ) from error
        return workspace

    def _make_private(self) -> None:
        self.root.mkdir(0o700, parents=True, exist_ok=True)
        found = self.root.stat()
        # A folder that hands its group on, and is closed to everyone else, was made to be shared with that group.
        if not found.st_mode & (stat.S_IRWXO if found.st_mode & stat.S_ISGID else stat.S_IRWXO | stat.S_IRWXG):
            # SQLite would not let the group write to a file that it makes.
            if found.st_mode & stat.S_IWGRP:
                self.database.touch()
            return
        if found.st_uid == os.geteuid() and not any(self.root.iterdir()):
            self.root.chmod(0o700)
            return
        # Others may rely on the folder itself, so only segtrial's own parts of it are closed.
        for part in (self.root / name for name in _FOLDERS):
            part.mkdir(0o700, exist_ok=True)
            if not _is_closed(part):
                part.chmod(0o700)
                logger.warning("%s will hold data of patients, so it is now closed to other accounts.", part)
        self.database.touch(0o600)

    def _restore_closed_parts(self) -> None:
        """In an open folder, a part that someone has deleted, such as the cache, must not come back open."""
        if not _is_closed(self.root) and self.database.exists() and _is_closed(self.database):
            for name in _FOLDERS:
                (self.root / name).mkdir(0o700, exist_ok=True)

    @property
    def marker(self) -> Path:
        return self.root / "workspace.json"

    @property
    def cache(self) -> Path:
        return self.root / "cache"

    @property
    def splits(self) -> Path:
        return self.root / "splits"

    @property
    def subjects(self) -> Path:
        """The secret with which patients' ids are hashed, and whose scans each model learned from."""
        return self.root / "subjects"

    @property
    def runs(self) -> Path:
        return self.root / "runs"

    @property
    def registrations(self) -> Path:
        return self.root / "registrations"

    @property
    def comparisons(self) -> Path:
        return self.root / "comparisons"

    @property
    def crossvals(self) -> Path:
        return self.root / "crossvals"

    @property
    def reports(self) -> Path:
        return self.root / "reports"

    @property
    def predictions(self) -> Path:
        """Where the service puts masks for which nobody named a folder."""
        return Path(os.environ.get("SEGTRIAL_PREDICTIONS") or self.root / "predictions")

    @property
    def predicted(self) -> Path:
        """A file for each mask that was predicted, with its `Trace`."""
        return self.root / "predicted"

    @property
    def outbox(self) -> Path:
        return self.root / "outbox"

    @property
    def artifacts(self) -> Path:
        return self.root / "artifacts"

    @property
    def database(self) -> Path:
        return self.root / "mlflow.db"

    @property
    def has_database(self) -> bool:
        return self.database.exists() and self.database.stat().st_size > 0

    @property
    def prefect_home(self) -> Path:
        return self.root / "prefect"

    @property
    def logs(self) -> Path:
        return self.root / "logs"

    @property
    def flows(self) -> Path:
        """An empty file for each flow run or script's training that began here and has not ended."""
        return self.root / "flows"

    @property
    def running(self) -> Path:
        """How to reach the servers of `segtrial up`."""
        return self.root / "up.json"

    @contextmanager
    def in_use(self, name: str) -> Iterator[Path]:
        """Keep `clean` away from the cache during the block. Raises `Timeout` if `name` is at work already."""
        marker = self.flows / name
        with self.lock(f"flow-{name}").acquire(timeout=_PROBE_SECONDS):
            # `clean` holds this lock while it empties the cache.
            with self.lock("cache"):
                self.flows.mkdir(exist_ok=True)
                marker.touch()
            try:
                yield marker
            finally:
                marker.unlink()

    def is_locked(self, name: str) -> bool:
        try:
            with self.lock(name).acquire(timeout=0):
                return False
        except Timeout:
            return True

    def lock(self, name: str) -> FileLock:
        """A lock between processes, which the system frees when its holder dies."""
        (self.root / "locks").mkdir(exist_ok=True)
        return FileLock(self.root / "locks" / f"{name}.lock")


def _is_closed(path: Path) -> bool:
    return not path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)
