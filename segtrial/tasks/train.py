"""Train a prepared run, and log each epoch."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from segtrial.machine import Progress
from segtrial.orchestration.stage import progress, uncached_task
from segtrial.tracking.outbox import RunLog
from segtrial.training.loop import Listener
from segtrial.training.records import PROFILE_FOLDER, Epoch, PreparedRun, TrainedRun
from segtrial.training.train import train_model


@dataclass(frozen=True)
class Reporter(Listener):
    log: RunLog
    update: Progress

    def on_step(self, progress: float) -> None:
        self.update(progress)

    def on_epoch(self, epoch: Epoch) -> None:
        # A resumed run logs its epochs again. With each one's own time, MLflow takes that for the same point.
        self.log.metrics(epoch.metrics, step=epoch.step, when=epoch.ended)


@uncached_task
def train(prepared: PreparedRun, folder: Path, log: RunLog) -> TrainedRun:
    with progress(f"Training {prepared.recipe.settings.method}") as update:
        trained = train_model(prepared, folder, Reporter(log, update))
    if (trace := folder / PROFILE_FOLDER).exists():
        log.files({str(path.relative_to(folder)): path.read_bytes() for path in trace.rglob("*.pb")})
        shutil.rmtree(trace)
    log.metrics({"steps": trained.steps, "train_seconds": trained.train_seconds})
    log.tags({"model.keep_largest": list(trained.keep_largest)})
    return trained
