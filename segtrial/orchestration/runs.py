"""The start and the end of a run, in its folder, in MLflow and in Prefect."""

import logging
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from segtrial.data.survey import Survey
from segtrial.errors import InputError
from segtrial.evaluation.scores import Scores
from segtrial.experiments.breakdown import bottleneck
from segtrial.experiments.identity import run_identity
from segtrial.experiments.outcome import train_result
from segtrial.experiments.results import TrainResult
from segtrial.experiments.runs import RunFolder, RunRecord, RunSpec
from segtrial.experiments.summary import Cost, RunSummary, learning_curve
from segtrial.inference.model import SavedModel
from segtrial.orchestration.artifacts import link_runs
from segtrial.orchestration.stage import Stages
from segtrial.planning.plan import Plan
from segtrial.tracking.live import live_run
from segtrial.tracking.outbox import RunLog
from segtrial.tracking.provenance import hardware
from segtrial.tracking.resources import Meter
from segtrial.tracking.store import Store
from segtrial.training.plugins_used import plugin_digest
from segtrial.training.preparation import plan_for, select_data
from segtrial.training.records import RunData, TrainedRun

logger = logging.getLogger(__name__)

_PARENT = "mlflow.parentRunId"
_HANDOVER_SECONDS = 120
"""Dask hands a closing worker's task to another while the first still holds the lock."""


@dataclass(frozen=True)
class OpenRun:
    """A run whose folder this process holds, and that exists in MLflow."""

    spec: RunSpec
    data: RunData
    plan: Plan
    folder: RunFolder
    log: RunLog
    url: str
    started: float
    """Unix time in seconds, of its first attempt."""


@contextmanager
def open_run(
    store: Store,
    survey: Survey,
    spec: RunSpec,
    started: float,
    resume: RunFolder | None,
    ancestor: SavedModel | None,
    parent_run_id: str | None,
) -> Iterator[OpenRun]:
    """Find the run with these settings, data and code, or create it. A bad request is refused before that."""
    workspace, settings = store.workspace, spec.settings
    data = select_data(survey, settings, workspace)
    folder = resume or RunFolder(workspace.runs / run_identity(settings, data.digest, data.split, ancestor))
    with folder.claimed(spec.name, _HANDOVER_SECONDS if parent_run_id else 0):
        known = folder.read() if folder.record_path.exists() else None
        if known:
            known.require_same(data, settings)
        recipe = folder.recipe()
        plan = recipe.card.plan if recipe else spec.plan or plan_for(data, settings, workspace)
        if known and store.has_run(known.run_id):
            # The files may have moved.
            record = known.model_copy(update={"data": data.source, "attempt": known.attempt + 1})
        elif resume:
            raise InputError("That run is not in MLflow. Restore it, or name the store that holds it.")
        else:
            # A run that this store lacks goes on from its checkpoint, whose epochs are logged again.
            folder.summary_path.unlink(missing_ok=True)
            if ancestor:
                ancestor.write(folder.ancestor)
            record = RunRecord(
                data=data.source,
                data_digest=data.digest,
                split_digest=data.split.digest(),
                plugin_digest=plugin_digest(settings),
                requested=settings,
                run_id=store.create_run(settings.experiment, spec.name, started),
                started=started,
                attempt=0,
            )
        record.write(folder.record_path)
        # A reused run stays under the comparison that trained it; later ones list it in their reports.
        if parent_run_id and _PARENT not in store.client.get_run(record.run_id).data.tags:
            store.client.set_tag(record.run_id, _PARENT, parent_run_id)
        log = RunLog(workspace, record.run_id, record.attempt)
        yield OpenRun(spec, data, plan, folder, log, store.run_url(record.run_id), record.started)


def reuse(run: OpenRun, warn: bool) -> TrainResult:
    """The result of a finished run, with today's address of MLflow."""
    summary = run.folder.summary()
    result = summary.result.model_copy(update={"run_url": run.url})
    summary.model_copy(update={"result": result}).write(run.folder.summary_path)
    logger.info("Reusing the finished run %s (%s).", result.run_id, run.spec.name)
    if warn:
        for warning in result.warnings:
            logger.warning("%s", warning)
    return result


@contextmanager
def tracked(store: Store, log: RunLog, meter: Meter, started: float, url: str) -> Iterator[None]:
    """Keep an MLflow run alive for the length of the block, linked with the current flow run."""
    with live_run(store, log, meter, started):
        link_runs(log, url)
        yield


def conclude(run: OpenRun, trained: TrainedRun, scores: Scores, model_uri: str, stages: Stages) -> TrainResult:
    """The run's result. Where its time went is logged too."""
    result = train_result(trained, scores, stages.seconds, run.log.run_id, run.url, model_uri)
    run.log.metrics({f"time/{name}": value for name, value in result.seconds.items()})
    run.log.tags({"segtrial.bottleneck": bottleneck(result.seconds)})
    logger.info("%s", bottleneck(result.seconds))
    return result


def mark_finished(run: OpenRun, trained: TrainedRun, result: TrainResult, meter: Meter) -> None:
    """From here on, the same request reuses the run."""
    epochs = [epoch.metrics for epoch in trained.epochs]
    cost = Cost(
        epoch_seconds=statistics.median(metrics["epoch/seconds"] for metrics in epochs),
        cpu_percent=meter.cpu_percent(),
        memory_mb=meter.peak_mb,
        hardware=hardware(),
    )
    summary = RunSummary(arm=run.spec.arm, result=result, cost=cost, curve=learning_curve(epochs))
    summary.write(run.folder.summary_path)
