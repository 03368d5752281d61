"""The folder in which one run is kept, and its record."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from filelock import BaseFileLock, Timeout

from segtrial.data.splits import Split
from segtrial.errors import InputError
from segtrial.runs.results import RunSummary, learning_curve
from segtrial.settings import Settings
from segtrial.storage.records import Stored, digest
from segtrial.storage.workspace import Workspace
from segtrial.training.plugins_used import plugin_digest
from segtrial.training.records import CHECKPOINT_FILE, MODEL_FOLDER, RECIPE_FILE, RecipeFile, RunData


def _without_outcomes(run: dict[str, Any]) -> dict[str, Any]:
    """Format 1 also held the outcome of every stage. `RunFolder.claimed` moves those to files of their own."""
    kept = {key: run[key] for key in ("data", "data_digest", "requested", "run_id", "started", "attempt")}
    names = {part: [facts["case"]["name"] for facts in run["split"][part]] for part in Split.model_fields}
    return kept | {"split_digest": digest(names), "plugin_digest": ""}


def _using_test_scans(run: dict[str, Any]) -> dict[str, Any]:
    """Runs of format 2 learned from the test scans unasked."""
    return run | {"requested": run["requested"] | {"use_test_scans": True}}


class RunRecord(Stored):
    """What a run was started with, and its run in MLflow."""

    VERSION = 3
    MIGRATIONS = {1: _without_outcomes, 2: _using_test_scans}

    data: Path
    data_digest: str
    split_digest: str
    plugin_digest: str
    requested: Settings
    run_id: str
    started: float
    """Unix time in seconds."""
    attempt: int
    """How often it has been started again."""

    def require_same(self, data: RunData, settings: Settings) -> None:
        """A run may resume after an upgrade of segtrial, but not with other data or with a changed plug-in."""
        if (self.data_digest, self.split_digest) != (data.digest, data.split.digest()):
            raise InputError(f"{data.source} has changed since run {self.run_id} began. Train anew.")
        if self.plugin_digest != plugin_digest(settings):
            raise InputError(
                f"A plug-in has changed since run {self.run_id} began. Restore it from that run's artifacts in "
                "MLflow, under plugins/, or train anew."
            )


@dataclass(frozen=True)
class RunFolder:
    """The folder of one training, of a segmentation or a registration model.

    The outcome of each step is a file of its own, which exists once that step is done.
    """

    path: Path

    @classmethod
    def all_in(cls, workspace: Workspace) -> list[Self]:
        """Every run's folder. One that has no record is not segtrial's, and is left out."""
        return [
            cls(record.parent) for parent in (workspace.registrations, workspace.runs) for record in _records(parent)
        ]

    @classmethod
    def find(cls, workspace: Workspace, run_id: str, registration: bool = False) -> Self:
        """The folder of the run that has this id in MLflow."""
        for path in _records(workspace.registrations if registration else workspace.runs):
            if f'"run_id": {json.dumps(run_id)}'.encode() in path.read_bytes():
                return cls(path.parent)
        raise InputError(f"{workspace.root} holds no training with the run id {run_id}. Check it, and --workspace.")

    @property
    def workspace(self) -> Workspace:
        return Workspace(self.path.parents[1])

    @property
    def record_path(self) -> Path:
        return self.path / "run.json"

    @property
    def recipe_path(self) -> Path:
        return self.path / RECIPE_FILE

    @property
    def checkpoint(self) -> Path:
        return self.path / CHECKPOINT_FILE

    @property
    def model(self) -> Path:
        return self.path / MODEL_FOLDER

    @property
    def summary_path(self) -> Path:
        return self.path / "summary.json"

    @property
    def ancestor(self) -> Path:
        """The model that this run starts from, if that folder exists."""
        return self.path / "ancestor"

    @property
    def finished(self) -> bool:
        return self.summary_path.exists() or bool(self._format_1().get("result"))

    def read(self) -> RunRecord:
        return RunRecord.read(self.record_path)

    def stored_recipe(self) -> RecipeFile | None:
        return RecipeFile.read(self.recipe_path) if self.recipe_path.exists() else None

    def summary(self) -> RunSummary:
        return RunSummary.read(self.summary_path)

    def lock(self) -> BaseFileLock:
        return self.workspace.lock(f"run-{self.path.name}")

    @contextmanager
    def claimed(self, name: str, wait_seconds: float = 0) -> Iterator[None]:
        """Lock the folder against other processes, and convert its files if they are of an older format."""
        try:
            held = self.lock().acquire(timeout=wait_seconds)
        except Timeout:
            raise InputError(
                f"This training ({name}) is already running in {self.workspace.root}. Wait for it, or change --seed."
            ) from None
        with held:
            self._split_format_1()
            yield

    def _format_1(self) -> dict[str, Any]:
        """Return the values in run.json if it has format 1, and otherwise an empty dict."""
        if not self.record_path.exists():
            return {}
        self.read()  # It explains a damaged record.
        values = json.loads(self.record_path.read_bytes())
        return values if values["format"] == 1 else {}

    def _split_format_1(self) -> None:
        """Format 1 kept the recipe and the summary in run.json. Write each to its own file."""
        old = self._format_1()
        if old.get("card"):
            # The run goes on with the loss that it began with.
            settings = old["settings"] | {"loss": "plain-dice-ce"}
            recipe = {"settings": settings, "card": old["card"], "inputs": old["data_digest"]}
            RecipeFile.loads(json.dumps(recipe), self.record_path).write(self.recipe_path)
        if old.get("result"):
            arm = ["", old["requested"]["labelled"], old["requested"]["method"]]
            curve = learning_curve([epoch["metrics"] for epoch in old["epochs"]])
            summary = {"arm": arm, "result": old["result"], "cost": old["cost"], "curve": curve}
            RunSummary.loads(json.dumps(summary), self.record_path).write(self.summary_path)


def _records(parent: Path) -> list[Path]:
    # Release 1014cda gave a registration the record of a comparison.
    return sorted([*parent.glob("*/run.json"), *parent.glob("*/comparison.json")])
