"""One training from split to registry, shared by the flows that train."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from filelock import Timeout

from segtrial.config import Settings
from segtrial.data.labels import choose_labels
from segtrial.data.splits import split_cases
from segtrial.data.survey import Survey
from segtrial.errors import InputError
from segtrial.evaluation.results import TrainResult, score_fields
from segtrial.inference.model import SavedModel
from segtrial.inference.segmenter import require_flips
from segtrial.tasks.artifacts import link_runs
from segtrial.tasks.prepare import prepare
from segtrial.tasks.register import register
from segtrial.tasks.train import train
from segtrial.tasks.validate import validate
from segtrial.tracking.live import live_run
from segtrial.tracking.outbox import RunLog
from segtrial.tracking.provenance import source_digest
from segtrial.tracking.resources import Meter
from segtrial.tracking.store import Store
from segtrial.training.budget import plan_run, with_budget
from segtrial.training.recipe import unlabelled_pool
from segtrial.training.run import Run, RunRecord
from segtrial.workspace import digest

logger = logging.getLogger(__name__)


def run_trial(
    store: Store,
    survey: Survey,
    settings: Settings,
    meter: Meter,
    *,
    resume: Run | None = None,
    ancestor: SavedModel | None = None,
    parent_run_id: str | None = None,
    metrics: Mapping[str, float] | None = None,
) -> TrainResult:
    """Train, resume or reuse the run with these settings, data and code. `metrics` are of earlier stages."""
    with _claimed(store, survey, settings, meter, resume, ancestor) as run:
        record = run.read()
        log = RunLog(store.workspace, record.run_id, record.attempt)
        if parent_run_id:
            store.client.set_tag(record.run_id, "mlflow.parentRunId", parent_run_id)
        if record.result:
            logger.info("Reusing the finished run %s (%s).", record.run_id, trial_name(settings))
            return record.result.model_copy(update={"run_url": record.run_url})
        with live_run(store, log, meter, record.started):
            link_runs(log, record.run_url)
            log.tags({"data.path": record.data})
            log.metrics(metrics or {})
            prepare(run.folder)
            train(run.folder)
            validate(run.folder)
            model_uri = register(run.folder)
        result = _result(run.read(), model_uri)
        run.update(result=result)
        return result


def trial_name(settings: Settings) -> str:
    labels = f", {settings.labelled} labelled" if settings.labelled else ""
    return f"{settings.method}{labels}, fold {settings.fold}, seed {settings.seed}"


@contextmanager
def _claimed(
    store: Store, survey: Survey, settings: Settings, meter: Meter, resume: Run | None, ancestor: SavedModel | None
) -> Iterator[Run]:
    """The run's folder, locked, with a record whose MLflow run exists."""
    workspace = store.workspace
    split = split_cases(survey, settings, workspace)
    labels = choose_labels(survey.label_names(), settings.labels)
    # Settings that cannot work are refused before they leave a failed run behind.
    if not resume:
        plan_run(split, with_budget(settings), workspace)
    if settings.window.flip_average:
        require_flips(settings.augment.flips)
    identity = digest(settings, survey.digest(), split.digest(), source_digest(), ancestor and ancestor.digest())
    run = resume or Run(workspace.runs / identity)
    try:
        held = workspace.lock(f"trial-{run.folder.name}").acquire(timeout=0)
    except Timeout:
        raise InputError(
            f"This training ({trial_name(settings)}) is already running in {workspace.root}. "
            "Wait for it, or change --seed."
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
            run_id = store.create_run(settings.experiment, trial_name(settings), meter.started)
            RunRecord(
                data=survey.dataset.source,
                data_digest=survey.digest(),
                requested=settings,
                split=split,
                labels=labels,
                modalities=survey.dataset.modalities,
                run_id=run_id,
                run_url=store.run_url(run_id),
                started=meter.started,
                settings=known and known.settings,
                card=known and known.card,
            ).write(run.record_path)
        yield run


def _result(record: RunRecord, model_uri: str) -> TrainResult:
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
    )
