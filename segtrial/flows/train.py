"""The `train` flow, and the chain of one run, which `compare` and `retrain` use too."""

import time
from pathlib import Path

from segtrial.data.survey import Survey
from segtrial.orchestration.artifacts import show_summary, show_table
from segtrial.orchestration.flow_states import flow_workspace
from segtrial.orchestration.forms import flow_with_form
from segtrial.orchestration.runs import log_run_summary, open_run, reuse_finished_run, tracked_run
from segtrial.orchestration.task_support import TaskTimer
from segtrial.plugins.loading import require_loaded
from segtrial.reporting.tables import label_rows
from segtrial.runs.folder import RunFolder
from segtrial.runs.results import TrainResult
from segtrial.runs.starting import StartOptions, recipe_to_resume
from segtrial.settings import Settings
from segtrial.tasks.check import check
from segtrial.tasks.train import log_model, prepare, train, validate
from segtrial.tracking.models import fetch_ancestor
from segtrial.tracking.pages import training_page
from segtrial.tracking.registry import model_name
from segtrial.tracking.resources import Meter, Usage
from segtrial.tracking.store import Store
from segtrial.training.recipe import point_out_unused_scans, resolve
from segtrial.training.records import Recipe


@flow_with_form("train")
def train_flow(data: str, settings: Settings = Settings(), resume: str = "") -> TrainResult:
    """Check the data, then prepare, train, validate and log one model.

    Args:
        data: A data folder or a CSV case list, as this machine sees it.
        settings: How to train. What is left empty is planned from the data.
        resume: The MLflow run id of a training to continue, with its own settings.
    """
    require_loaded(settings.plugins)
    with flow_workspace() as workspace, Meter() as meter:
        earlier = RunFolder.find(workspace, resume) if resume else None
        settings, ancestor = (earlier.read().requested, None) if earlier else fetch_ancestor(settings, workspace)
        # The scans are read in the order of channels that the weights know.
        known = earlier.stored_recipe() if earlier else ancestor
        channels = known.card.channel_names if known and known.card else ()
        survey = Survey.read(check(Path(data), workspace.root, settings.reading, settings.labels, channels=channels))
        checked = time.time() - meter.started
        recipe = (
            recipe_to_resume(earlier, survey) if earlier else resolve(settings, survey, workspace, ancestor=ancestor)
        )
        _, result = train_run(Store.open(workspace), survey, recipe, StartOptions(ancestor, earlier), meter, checked)
        show_summary(training_page(result, survey.dataset.source.name, settings), result.run_url)
    return result


def train_run(
    store: Store, survey: Survey, recipe: Recipe, start: StartOptions, meter: Meter, check_seconds: float | None = None
) -> tuple[RunFolder, TrainResult]:
    """Train, resume or reuse the run with these settings, data and code."""
    with open_run(store, survey, recipe, start, meter.started) as run:
        if not (start.resume or start.parent_run_id):
            point_out_unused_scans(recipe, run.data.split)
        name = model_name(recipe.request, run.data.source) if start.registers else None
        if run.folder.finished:
            result = reuse_finished_run(store, run.log, run.folder, run.folder.summary(), name).result
            show_table("scores", label_rows(result))
            return run.folder, result
        with tracked_run(store, run.log, survey, meter, run.record.started, run.url):
            timer = TaskTimer(run.log, check_seconds)
            prepared = timer.run(prepare, run)
            with Usage() as usage:
                trained = timer.run(train, prepared, run.folder.path, run.log)
            scores = timer.run(validate, trained, run.log)
            model_uri = timer.run(log_model, trained, name, run.log)
            summary = log_run_summary(run, trained, scores, model_uri, timer, usage)
        # From here on, the same request reuses the run.
        summary.write(run.folder.summary_path)
    return run.folder, summary.result
