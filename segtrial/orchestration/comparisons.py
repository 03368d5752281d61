"""Start a comparison in MLflow, and run its trainings."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import cast

from prefect import Task

from segtrial.comparison.design import comparison_identity, comparison_title, matched_by
from segtrial.comparison.results import Failure
from segtrial.comparison.shared_plans import PlannedComparison
from segtrial.data.splits import split_cases
from segtrial.data.survey import Survey
from segtrial.errors import InputError, SegtrialError, is_disk_full
from segtrial.orchestration.fan_out import fan_out, has_workers
from segtrial.orchestration.runs import tracked_run
from segtrial.settings import SettingsFile
from segtrial.text import without_passwords
from segtrial.tracking.comparisons import parent_run
from segtrial.tracking.live import reconcile
from segtrial.tracking.outbox import RunLog
from segtrial.tracking.params import as_params
from segtrial.tracking.resources import Meter
from segtrial.tracking.store import Store
from segtrial.training.records import Recipe

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class OpenComparison:
    folder: Path
    log: RunLog
    url: str


@contextmanager
def open_comparison(
    store: Store, survey: Survey, requested: SettingsFile, planned: PlannedComparison, meter: Meter
) -> Iterator[OpenComparison]:
    """Find or create the comparison's folder and its parent run in MLflow. That run ends when the block does."""
    folder = store.workspace.comparisons / comparison_identity(requested, planned.specs, survey, planned.splits)
    with _open_parent(store, survey, folder, requested.experiment, comparison_title(survey), meter) as parent:
        params = as_params(requested)
        # With a method, this run would count as one of that method's when runs are grouped.
        del params["method"]
        parent.log.params(params)
        yield parent


@contextmanager
def open_crossval(
    store: Store, survey: Survey, folder: Path, planned: PlannedComparison, meter: Meter
) -> Iterator[OpenComparison]:
    """The same for a cross-validation, whose parent run will hold the ensemble."""
    shared, title = cast(Recipe, planned.specs[0].shared), f"Cross-validation on {survey.dataset.source.name}"
    with _open_parent(store, survey, folder, shared.request.experiment, title, meter) as parent:
        splits = [split_cases(survey, spec.settings, store.workspace) for spec in planned.specs]
        labelled = {case.name for split in splits for case in split.labelled + split.tuning}
        folds = ",".join(str(spec.settings.fold) for spec in planned.specs)
        parent.log.params(as_params(shared.as_settings()) | {"fold": folds, "cases.labelled": str(len(labelled))})
        yield parent


@contextmanager
def _open_parent(
    store: Store, survey: Survey, folder: Path, experiment: str, title: str, meter: Meter
) -> Iterator[OpenComparison]:
    workspace = store.workspace
    parent = parent_run(store, folder, experiment, f"{title} ({folder.name[:4]})", meter.started)
    if workspace.is_locked(f"run-{parent.run_id}"):
        kind = title.split()[0].lower()
        raise InputError(f"This {kind} is already running in {workspace.root}. Wait for it, or change --seed.")
    log, url = RunLog(workspace, parent.run_id, parent.attempt), store.run_url(parent.run_id)
    with tracked_run(store, log, survey, meter, parent.started, url):
        log.params({"data.digest": survey.digest()})
        yield OpenComparison(folder, log, url)


def log_time_estimate(planned: PlannedComparison) -> None:
    count, seconds = len(planned.specs), timedelta(seconds=round(sum(planned.seconds.values())))
    left = f"They should take about {seconds}" if planned.seconds else "Nothing is left to train"
    if has_workers():
        left += ", shared among the workers"
    finished = count - len(planned.seconds)
    logger.info("%d run(s), matched by %s; %d finished already. %s.", count, matched_by(planned.specs), finished, left)


def run_all(store: Store, task: Task, calls: Mapping[str, tuple]) -> tuple[dict[str, Path], list[Failure]]:
    """Call a task for each named run. Returns the finished runs' folders by name, and the failures."""
    folders, failures = {}, []
    for number, (name, outcome) in enumerate(fan_out(task, calls), start=1):
        if isinstance(outcome, Exception):
            if is_disk_full(outcome):
                raise outcome
            error = str(outcome) if isinstance(outcome, SegtrialError) else f"{type(outcome).__name__}: {outcome}"
            failures.append(Failure(run=name, error=without_passwords(error)))
            logger.warning("Run %d of %d failed (%s). %s", number, len(calls), name, failures[-1].error)
        else:
            folders[name] = outcome
            logger.info("Run %d of %d is done (%s).", number, len(calls), name)
    if failures:
        # A process that died has left its run RUNNING.
        reconcile(store)
    return folders, failures
