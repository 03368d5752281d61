"""The start and the end of a run, in its folder, in MLflow and in Prefect."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from prefect.runtime import flow_run

from segtrial.data.survey import Survey
from segtrial.evaluation.scores import Scores
from segtrial.orchestration.artifacts import describe_run, link_runs, show_median
from segtrial.orchestration.task_support import TaskTimer, comparison_run_name
from segtrial.runs.folder import RunFolder
from segtrial.runs.outcome import bottleneck, run_summary, train_result
from segtrial.runs.results import Arm, RegistrationSummary, RunSummary
from segtrial.runs.starting import StartedRun, StartOptions, start_run
from segtrial.tracking.comparisons import PARENT_TAG
from segtrial.tracking.live import live_run
from segtrial.tracking.models import current_uri
from segtrial.tracking.outbox import RunLog
from segtrial.tracking.pages import training_page
from segtrial.tracking.provenance import hardware, log_origin
from segtrial.tracking.registry import add_input, short_name
from segtrial.tracking.resources import Meter, Usage
from segtrial.tracking.scores import logged_median
from segtrial.tracking.store import Store
from segtrial.training.records import Recipe, TrainedRun

logger = logging.getLogger(__name__)

Summary = TypeVar("Summary", RunSummary, RegistrationSummary)


@dataclass(frozen=True)
class OpenRun(StartedRun):
    """A started run, with its log and its address in MLflow."""

    log: RunLog
    url: str


@contextmanager
def open_run(store: Store, survey: Survey, recipe: Recipe, start: StartOptions, started: float) -> Iterator[OpenRun]:
    """Start the run, and place it under its comparison if it has one."""
    with start_run(store, survey, recipe, start, started) as run:
        record = run.record
        # A reused run stays under the comparison that trained it; later ones list it in their reports.
        if start.parent_run_id and PARENT_TAG not in store.client.get_run(record.run_id).data.tags:
            store.client.set_tag(record.run_id, PARENT_TAG, start.parent_run_id)
        log = RunLog(store.workspace, record.run_id, record.attempt)
        yield OpenRun(**vars(run), log=log, url=store.run_url(record.run_id))


def reuse_finished_run(store: Store, log: RunLog, folder: RunFolder, summary: Summary, name: str | None) -> Summary:
    """Update a finished run's summary with today's address of MLflow and today's URI of its model, and store it.

    If the registry has lost the model, it is logged again as `name`. Without a name it was never registered.
    """
    logger.info("Reusing the finished run %s.", log.run_id)
    uri = summary.result.model_uri
    if name:
        uri = current_uri(store, log, uri, name, folder.model)
    result = summary.result.model_copy(update={"run_url": store.run_url(log.run_id), "model_uri": uri})
    summary = summary.model_copy(update={"result": result})
    summary.write(folder.summary_path)
    show_median(logged_median(store, log.run_id), of_pairs=isinstance(summary, RegistrationSummary))
    # A comparison gives all its runs' warnings at its end.
    if not comparison_run_name():
        for warning in result.warnings:
            logger.warning("%s", warning)
    return summary


@contextmanager
def tracked_run(store: Store, log: RunLog, survey: Survey, meter: Meter, started: float, url: str) -> Iterator[None]:
    """Keep an MLflow run alive for the length of the block, linked with its data and the current flow run."""
    with live_run(store, log, meter, started):
        link_runs(log, url)
        log_origin(store, log, survey, str(flow_run.flow_name))
        yield


@contextmanager
def model_run(
    store: Store, experiment: str, action: str, model: str, survey: Survey, left_out: int, meter: Meter
) -> Iterator[tuple[RunLog, str]]:
    """A new MLflow run that tries a trained model on the survey's cases. Yields its log and its address."""
    title = f"{action} {short_name(model)} on {survey.dataset.source.name}"
    run_id = store.create_run(experiment, title, meter.started)
    log, url = RunLog(store.workspace, run_id), store.run_url(run_id)
    with tracked_run(store, log, survey, meter, meter.started, url):
        add_input(store, run_id, model)
        log.params({"model": model, "data.digest": survey.digest(), "cases.left_out": left_out})
        yield log, url


def log_run_summary(
    run: OpenRun, trained: TrainedRun, scores: Scores, model_uri: str, timer: TaskTimer, usage: Usage
) -> RunSummary:
    """Log where the run's time went, what it cost and its description. The report shows the same figures."""
    result = train_result(trained, scores, timer.seconds, run.log.run_id, run.url, model_uri)
    arm = Arm(run.variant, run.recipe.request.labelled, run.recipe.method)
    summary = run_summary(arm, trained, result, usage.cpu_percent, usage.peak_mb, hardware())
    cost = summary.cost
    run.log.metrics(
        {f"time/{name}": value for name, value in result.seconds.items()}
        | {"cost/epoch_seconds": cost.epoch_seconds, "cost/cpu_percent": cost.cpu_percent}
        | {"cost/peak_memory_mb": cost.memory_mb, "cost/start_up_seconds": result.seconds["starting"]}
    )
    run.log.tags({"segtrial.bottleneck": bottleneck(result.seconds)})
    describe_run(run.log, training_page(result, run.data.source.name, run.recipe.request))
    logger.info("%s", bottleneck(result.seconds))
    return summary
