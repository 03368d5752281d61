"""One training's folder in the workspace: what was asked, what was planned, and how far it has come."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from segtrial.config import Settings
from segtrial.data.cache import Cache, Prepared
from segtrial.data.facts import CaseFacts
from segtrial.data.labels import Labels
from segtrial.data.plan import Plan
from segtrial.data.splits import Split
from segtrial.errors import InputError
from segtrial.evaluation.results import TrainResult
from segtrial.evaluation.scores import Scores
from segtrial.evaluation.study import Arm, Cost, Entry
from segtrial.inference.model import ModelCard
from segtrial.training.checkpoint import Epoch
from segtrial.workspace import Stored, Workspace


class RunRecord(Stored):
    data: Path
    data_digest: str
    requested: Settings
    split: Split
    labels: Labels
    modalities: tuple[str, ...] | None
    plan: Plan
    run_id: str
    run_url: str
    started: float
    """Unix time in seconds."""
    attempt: int = 0
    settings: Settings | None = None
    """Resolved, once the run is prepared; so is `card`."""
    card: ModelCard | None = None
    steps: int = 0
    train_seconds: float = 0.0
    epochs: tuple[Epoch, ...] = ()
    seconds: dict[str, float] = {}  # noqa: RUF012 - pydantic copies defaults
    """Of each stage of the latest attempt."""
    cost: Cost | None = None
    scores: Scores | None = None
    result: TrainResult | None = None

    def entry(self, arm: Arm) -> Entry:
        """The finished run as a comparison shows it."""
        assert self.result and self.cost
        elapsed = itertools.accumulate(epoch.metrics["epoch/seconds"] for epoch in self.epochs)
        dice = [epoch.metrics.get("validation/dice") for epoch in self.epochs]
        curve = tuple((seconds, value) for seconds, value in zip(elapsed, dice, strict=True) if value is not None)
        return Entry(
            arm=arm, result=self.result.model_copy(update={"variant": arm.variant}), cost=self.cost, curve=curve
        )


@dataclass(frozen=True)
class Run:
    folder: Path

    @classmethod
    def find(cls, workspace: Workspace, run_id: str) -> "Run":
        for path in workspace.runs.glob("*/run.json"):
            if run_id.encode() in path.read_bytes() and RunRecord.read(path).run_id == run_id:
                return cls(path.parent)
        raise InputError(f"{workspace.root} holds no training with the run id {run_id}. Check it, and --workspace.")

    @property
    def workspace(self) -> Workspace:
        return Workspace(self.folder.parents[1])

    @property
    def record_path(self) -> Path:
        return self.folder / "run.json"

    @property
    def checkpoint(self) -> Path:
        return self.folder / "checkpoint.npz"

    @property
    def model(self) -> Path:
        return self.folder / "model"

    @property
    def ancestor(self) -> Path:
        """The model whose weights this run starts from, if that folder exists."""
        return self.folder / "ancestor"

    def read(self) -> RunRecord:
        return RunRecord.read(self.record_path)

    def update(self, **changes: Any) -> RunRecord:
        record = self.read().model_copy(update=changes)
        record.write(self.record_path)
        return record

    def prepared(self, card: ModelCard, cases: tuple[CaseFacts, ...]) -> list[Prepared]:
        cache = Cache(self.workspace, card.plan.resampling, card.labels)
        return [cache.locate(case) for case in cases]
