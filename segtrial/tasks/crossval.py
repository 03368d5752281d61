"""The tasks that a cross-validation adds to a comparison's: plan, score each fold, join the models, and report."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from segtrial.comparison.design import RunSpec
from segtrial.comparison.folds import plan_folds
from segtrial.comparison.shared_plans import PlannedComparison
from segtrial.data.survey import Survey
from segtrial.evaluation.metrics import tolerance_for
from segtrial.evaluation.scores import Scores
from segtrial.inference.segmenter import Segmenter
from segtrial.inference.validation import Validator, prepare_cases
from segtrial.models.ensemble import ensemble_of
from segtrial.models.saved import SavedModel
from segtrial.orchestration.task_support import progress, uncached_task
from segtrial.prediction.of_cases import write_case_mask
from segtrial.runs.folder import RunFolder
from segtrial.storage.workspace import Workspace
from segtrial.tracking.models import log_model_folder
from segtrial.tracking.outbox import RunLog
from segtrial.tracking.store import Store


@uncached_task
def plan(survey: Path, specs: list[RunSpec], folder: Path, workspace: Path) -> PlannedComparison:
    store = Store.open(Workspace(workspace))
    return plan_folds(Survey.read(survey), specs, folder, store.workspace, store.has_run)


@uncached_task
def out_of_fold(survey: Path, fold: Path, masks: Path) -> Scores:
    """Write and score the masks of the cases that the run in the folder `fold` held out."""
    run = RunFolder(fold)
    segmenter, result = Segmenter.load(SavedModel.read(run.model)), run.summary().result
    cases = prepare_cases(segmenter, Survey.read(survey).named(result.validation_cases), run.workspace)
    with progress(f"Writing the masks of fold {result.fold}") as update:
        write = partial(write_case_mask, masks, segmenter, run.workspace)
        tolerance_mm = tolerance_for(run.read().requested.tolerance_mm, segmenter.card.usual_spacing)
        return Validator(segmenter, run.workspace).score(cases, tolerance_mm, update, pictures=True, on_mask=write)


@uncached_task
def log_ensemble(folds: Sequence[Path], folder: Path, name: str, log: RunLog) -> str:
    """Join the folds' models in `folder`, log that as a version of `name`, and return its URI."""
    ensemble_of([SavedModel.read(RunFolder(fold).model) for fold in folds]).write(folder)
    return log_model_folder(folder, name, log)
