"""Where things are stored, with locks and atomic writes."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, ClassVar, Self

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from segtrial.config import Frozen
from segtrial.errors import FileError


def digest(*parts: Any) -> str:
    """A short, stable hash of JSON-like values and settings."""
    text = json.dumps(parts, sort_keys=True, default=_plain)
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def _plain(value: Any) -> Any:
    return value.model_dump(mode="json") if isinstance(value, BaseModel) else str(value)


@contextmanager
def atomic_write(path: Path, private: bool = False) -> Iterator[IO[bytes]]:
    """Write under a temporary name, then rename, so that `path` is always whole or absent.

    A `private` file is readable by its owner alone.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.touch(0o600 if private else 0o666)
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


class Stored(Frozen):
    """A JSON record on disk. A subclass raises `VERSION` when its format changes, and reads the older ones."""

    VERSION: ClassVar[int] = 1

    def dumps(self) -> str:
        return json.dumps({"format": self.VERSION, **self.model_dump(mode="json")})

    @classmethod
    def loads(cls, text: str | bytes, source: Path) -> Self:
        try:
            values = json.loads(text)
            version = values.pop("format")
            if version > cls.VERSION:
                raise FileError(
                    source,
                    f"holds {cls.__name__} format {version}, but this segtrial reads up to format "
                    f"{cls.VERSION}. Upgrade segtrial.",
                )
            return cls.model_validate(values)
        except (ValueError, KeyError, TypeError, AttributeError, ValidationError) as error:
            raise FileError(
                source, f"is not a whole {cls.__name__} record. Restore it from a backup, or delete it."
            ) from error

    def write(self, path: Path, private: bool = False) -> None:
        with atomic_write(path, private) as file:
            file.write(self.dumps().encode())

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.loads(path.read_bytes(), path)


class WorkspaceMarker(Stored):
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
        """Locate the workspace, and create it if it is new."""
        workspace = cls.locate(folder)
        try:
            if workspace.marker.exists():
                WorkspaceMarker.read(workspace.marker)
            else:
                WorkspaceMarker(root=workspace.root).write(workspace.marker)
        except (PermissionError, FileExistsError, NotADirectoryError) as error:
            raise FileError(
                workspace.root,
                f"cannot be a workspace ({error.strerror}). Give --workspace a writable folder.",
            ) from error
        return workspace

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
    def runs(self) -> Path:
        return self.root / "runs"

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
    def prefect_home(self) -> Path:
        return self.root / "prefect"

    @property
    def logs(self) -> Path:
        return self.root / "logs"

    @property
    def flows(self) -> Path:
        """An empty file for each flow run that began here and has not ended."""
        return self.root / "flows"

    @property
    def running(self) -> Path:
        """How to reach the servers of `segtrial up`."""
        return self.root / "up.json"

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
