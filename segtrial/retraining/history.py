"""What the workspace remembers of a registered model: its last retraining, and what was rolled back.

Models are known by their content, since people can change or delete any version, run or alias in MLflow.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from segtrial.errors import InputError
from segtrial.runs.folder import RunFolder
from segtrial.storage.records import Stored, digest
from segtrial.storage.workspace import Workspace

_UNKNOWN = "unknown"


def _without_champion(old: dict[str, Any]) -> dict[str, Any]:
    return old | {"champion": _UNKNOWN, "challenger": _UNKNOWN, "split": _UNKNOWN}


class Attempt(Stored):
    """A model's last retraining that reached a decision."""

    VERSION = 2
    MIGRATIONS = {1: _without_champion}

    request: str
    """A digest of its data, settings and plug-ins."""
    split: str
    run_id: str
    decision: str
    challenger: str
    champion: str | None
    """The content digest of the model that was champion after this attempt, if there was one."""


class RolledBack(Stored):
    VERSION = 1

    contents: tuple[str, ...]


@dataclass(frozen=True)
class History:
    workspace: Workspace
    name: str

    def last_attempt(self) -> Attempt | None:
        return Attempt.read(self._path("json")) if self._path("json").exists() else None

    def record(self, attempt: Attempt) -> None:
        attempt.write(self._path("json"))

    def why_unchanged(
        self, request: str, split: str, champion: str | None, is_logged: Callable[[str], bool]
    ) -> str | None:
        """A reason if a retraining could only repeat the last one. `is_logged` tells whether MLflow has a run id."""
        last = self.last_attempt()
        if last is None or last.request != request or not is_logged(last.run_id):
            return None
        if last.champion == _UNKNOWN and champion:
            # Format 1 did not record these, so later changes are measured from now.
            self.record(last := last.model_copy(update={"champion": champion, "split": self._split_of(last.run_id)}))
        if (last.split, last.champion) != (split, champion):
            return None
        return f"The data, split, settings and champion are those of the last attempt, which was {last.decision}."

    def rolled_back(self) -> set[str]:
        path = self._path("rolled-back.json")
        return set(RolledBack.read(path).contents) if path.exists() else set()

    def add_rolled_back(self, contents: Iterable[str]) -> None:
        if (more := self.rolled_back() | set(contents)) != self.rolled_back():
            RolledBack(contents=tuple(sorted(more))).write(self._path("rolled-back.json"))

    def note_rollback(self, removed: str, restored: str) -> None:
        """Record a rollback in the last attempt, so that the change of champion alone does not start a retraining."""
        if (last := self.last_attempt()) and last.challenger == removed:
            self.record(last.model_copy(update={"champion": restored, "decision": "rolled back"}))

    def _split_of(self, run_id: str) -> str:
        try:
            return RunFolder.find(self.workspace, run_id).read().split_digest
        except InputError:
            return _UNKNOWN

    def _path(self, ending: str) -> Path:
        return self.workspace.root / "retraining" / f"{digest(self.name)}.{ending}"
