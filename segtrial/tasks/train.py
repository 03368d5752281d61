"""The tasks of one training: prepare, train, validate, and log the model."""

import logging
import shutil
from dataclasses import dataclass
from pathlib import Path

from prefect import task
from prefect.cache_policies import NO_CACHE

from segtrial.evaluation.scores import Scores
from segtrial.orchestration.artifacts import show_scores
from segtrial.orchestration.runs import OpenRun
from segtrial.orchestration.task_support import progress, uncached_task
from segtrial.system.machine import Progress
from segtrial.text import format_size
from segtrial.tracking.models import log_model_folder
from segtrial.tracking.outbox import RunLog
from segtrial.tracking.params import log_preparation
from segtrial.training.cases import case_counts
from segtrial.training.loop import Listener
from segtrial.training.records import PROFILE_FOLDER, Epoch, PreparedRun, TrainedRun
from segtrial.training.scoring import score_run
from segtrial.training.train import train_model

logger = logging.getLogger(__name__)
_SHOWN = {"loss/total": "loss", "validation/dice": "held-out Dice"}


@uncached_task
def prepare(run: OpenRun) -> PreparedRun:
    method, plan = run.recipe.method, run.recipe.plan
    if run.variant:
        run.log.tags({"segtrial.variant": run.variant})
    with progress("Preparing") as update:
        prepared = run.prepare(update)
    log_preparation(run.log, prepared)
    counts = ", ".join(f"{count} {part}" for part, count in case_counts(run.data.split, method).items() if count)
    spacing, patch = format_size(plan.resampling.spacing), format_size(plan.patch)
    logger.info("Plan: %s mm, %d patches of %s a step; %s.", spacing, plan.batch, patch, counts)
    if locator := prepared.card.locator:
        coarse = format_size(locator.plan.resampling.spacing)
        logger.info(
            "That is inside a box of %s mm, which a locator at %s mm places.", format_size(plan.box_mm or ()), coarse
        )
    return prepared


@dataclass(frozen=True)
class LoggingListener(Listener):
    log: RunLog
    update: Progress
    latest: dict[str, str]
    """The newest loss and Dice, which the progress shows."""

    def on_step(self, progress: float) -> None:
        self.update(progress)

    def on_epoch(self, epoch: Epoch) -> None:
        # A resumed run logs its epochs again. With each one's own time, MLflow takes that for the same point.
        self.log.metrics(epoch.metrics, step=epoch.step, when=epoch.ended)
        for key, value in epoch.metrics.items():
            for ending, name in _SHOWN.items():
                if key.endswith(ending):
                    self.latest[name] = f"{value:.3f}"


@uncached_task
def train(prepared: PreparedRun, folder: Path, log: RunLog) -> TrainedRun:
    latest: dict[str, str] = {}
    with progress(f"Training {prepared.recipe.method}", latest) as update:
        trained = train_model(prepared, folder, LoggingListener(log, update, latest))
    if (trace := folder / PROFILE_FOLDER).exists():
        log.files({str(path.relative_to(folder)): path.read_bytes() for path in trace.rglob("*.pb")})
        shutil.rmtree(trace)
    log.metrics({"steps": trained.steps, "train_seconds": trained.train_seconds})
    log.tags({"model.keep_largest": list(trained.keep_largest)})
    return trained


@uncached_task
def validate(trained: TrainedRun, log: RunLog) -> Scores:
    with progress("Validating") as update:
        scores = score_run(trained, update, pictures=True)
    show_scores(log, scores)
    return scores


# The task keeps its released name, which is also in the MLflow key `stage/register_seconds`.
@task(name="register", cache_policy=NO_CACHE, persist_result=False)
def log_model(trained: TrainedRun, name: str | None, log: RunLog) -> str:
    """Returns the model's URI. Without a name, it is not registered."""
    return log_model_folder(trained.model, name, log)
