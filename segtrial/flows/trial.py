"""One training from split to registry, shared by the flows that train."""

import logging
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import Timeout

from segtrial.data.splits import split_cases
from segtrial.data.survey import Survey
from segtrial.errors import InputError, SegtrialError
from segtrial.evaluation.results import TrainResult, score_fields
from segtrial.evaluation.study import Cost
from segtrial.flows.isolation import ProcessDied, in_own_process
from segtrial.inference.model import SavedModel
from segtrial.tasks.artifacts import link_runs
from segtrial.tasks.prepare import prepare
from segtrial.tasks.register import register
from segtrial.tasks.stage import uncached_task
from segtrial.tasks.train import train
from segtrial.tasks.validate import validate
from segtrial.tracking.live import live_run
from segtrial.tracking.outbox import RunLog
from segtrial.tracking.provenance import hardware, run_identity, source_digest
from segtrial.tracking.resources import Meter
from segtrial.tracking.store import Store
from segtrial.training.breakdown import bottleneck, breakdown
from segtrial.training.budget import plan_run, with_budget
from segtrial.training.design import Trial
from segtrial.training.recipe import checked_labels, unlabelled_pool
from segtrial.training.run import Run, RunRecord
from segtrial.workspace import Workspace

logger = logging.getLogger(__name__)

_PARENT = "mlflow.parentRunId"
_HANDOVER_SECONDS = 120
"""Dask hands a closing worker's task to another while the first still holds the lock."""


def run_trial(
    store: Store,
    survey: Survey,
    trial: Trial,
    meter: Meter,
    *,
    resume: Run | None = None,
    ancestor: SavedModel | None = None,
    parent_run_id: str | None = None,
    check_seconds: float | None = None,
) -> tuple[Run, TrainResult]:
    """Train, resume or reuse the run with these settings, data and code."""
    with _claimed(store, survey, trial, meter, resume, ancestor, _HANDOVER_SECONDS if parent_run_id else 0) as run:
        record = run.read()
        # A reused run stays under the comparison that trained it; later ones list it in their reports.
        if parent_run_id and _PARENT not in store.client.get_run(record.run_id).data.tags:
            store.client.set_tag(record.run_id, _PARENT, parent_run_id)
        if record.result:
            logger.info("Reusing the finished run %s (%s).", record.run_id, trial.name)
            for warning in () if parent_run_id else record.result.warnings:
                logger.warning("%s", warning)
            return run, record.result.model_copy(update={"run_url": record.run_url})
        log = RunLog(store.workspace, record.run_id, record.attempt)
        with live_run(store, log, meter, record.started):
            link_runs(log, record.run_url)
            log.tags({"data.path": record.data} | ({"segtrial.variant": trial.variant} if trial.variant else {}))
            log.metrics({} if check_seconds is None else {"stage/check_seconds": check_seconds})
            prepare(run.folder)
            train(run.folder)
            validate(run.folder)
            model_uri = register(run.folder)
            record = run.read()
            seconds = breakdown(record.seconds | {"check": check_seconds or 0.0}, record.epochs)
            log.metrics({f"time/{name}": value for name, value in seconds.items()})
            log.tags({"segtrial.bottleneck": bottleneck(seconds)})
            logger.info("%s", bottleneck(seconds))
        epoch_seconds = statistics.median(epoch.metrics["epoch/seconds"] for epoch in record.epochs)
        cost = Cost(
            epoch_seconds=epoch_seconds, cpu_percent=meter.cpu_percent(), memory_mb=meter.peak_mb, hardware=hardware()
        )
        result = _result(record, model_uri, seconds)
        run.update(result=result, cost=cost)
        return run, result


@uncached_task
def child_trial(survey: Path, trial: Trial, workspace: Path, parent_run_id: str) -> Path:
    """One training of a comparison. Returns its folder."""
    arguments = survey, trial, workspace, parent_run_id, source_digest()
    if trial.finished:
        return _run_child(*arguments)
    try:
        return in_own_process(_run_child, *arguments)
    except ProcessDied:
        logger.warning("The process of a run died (%s), so it is started once more.", trial.name)
        return in_own_process(_run_child, *arguments)


def _run_child(survey: Path, trial: Trial, workspace: Path, parent_run_id: str, source: str) -> Path:
    if source != source_digest():
        raise SegtrialError(
            "segtrial's source changed during the comparison, so this run would not match the others. "
            "Restore it to keep the finished runs, and run the command again."
        )
    store = Store.open(Workspace(workspace))
    store.wait_until_back()
    with Meter() as meter:
        return run_trial(store, Survey.read(survey), trial, meter, parent_run_id=parent_run_id)[0].folder


@contextmanager
def _claimed(
    store: Store,
    survey: Survey,
    trial: Trial,
    meter: Meter,
    resume: Run | None,
    ancestor: SavedModel | None,
    wait: float,
) -> Iterator[Run]:
    """The run's folder, locked, with a record whose MLflow run exists."""
    workspace, settings = store.workspace, trial.settings
    split = split_cases(survey, settings, workspace)
    labels = checked_labels(survey, settings)
    plan = resume.read().plan if resume else trial.plan or plan_run(split, with_budget(settings), workspace)
    run = resume or Run(workspace.runs / run_identity(settings, survey.digest(), split, ancestor))
    try:
        held = workspace.lock(f"trial-{run.folder.name}").acquire(timeout=wait)
    except Timeout:
        raise InputError(
            f"This training ({trial.name}) is already running in {workspace.root}. Wait for it, or change --seed."
        ) from None
    with held:
        known = run.read() if run.record_path.exists() else None
        if known and (known.data_digest, known.split.digest()) != (survey.digest(), split.digest()):
            raise InputError(f"{survey.dataset.source} has changed since run {known.run_id} began. Train anew.")
        if known and store.has_run(known.run_id):
            # The files may have moved, and the addresses of the servers changed.
            url = store.run_url(known.run_id)
            run.update(data=survey.dataset.source, split=split, run_url=url, attempt=known.attempt + 1)
        elif resume:
            raise InputError("That run is not in MLflow. Restore it, or name the store that holds it.")
        else:
            # A run that this store lacks goes on from its checkpoint, whose epochs are logged again.
            if ancestor:
                ancestor.write(run.ancestor)
            run_id = store.create_run(settings.experiment, trial.name, meter.started)
            RunRecord(
                data=survey.dataset.source,
                data_digest=survey.digest(),
                requested=settings,
                split=split,
                labels=labels,
                modalities=survey.dataset.modalities,
                plan=known.plan if known else plan,
                run_id=run_id,
                run_url=store.run_url(run_id),
                started=meter.started,
                settings=known.settings if known else None,
                card=known.card if known else None,
            ).write(run.record_path)
        yield run


def _result(record: RunRecord, model_uri: str, seconds: dict[str, float]) -> TrainResult:
    assert record.scores is not None
    settings, split = record.requested, record.split
    return TrainResult(
        **score_fields(record.scores),
        run_id=record.run_id,
        run_url=record.run_url,
        model_uri=model_uri,
        method=settings.method,
        seed=settings.seed,
        fold=settings.fold,
        labelled=len(split.labelled + split.tuning),
        unlabelled=len(unlabelled_pool(split, settings)),
        steps=record.steps,
        train_seconds=record.train_seconds,
        validation_cases=record.scores.scored_cases,
        seconds=seconds,
    )
