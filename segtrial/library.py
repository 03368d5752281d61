"""Prepare, train, score and predict in your own script, with neither Prefect nor MLflow.

    from segtrial import library

    prepared = library.prepare("Task04_Hippocampus", library.Settings(minutes=2))
    trained = library.train_model(prepared, "first-run")
    print(library.score(trained).metrics["dice"])
    library.predict(trained.model, "new_scans", "masks")

Each function takes the frozen record that the one before returned. The flows run the same code, and also log it.
"""

import logging
from collections.abc import Sequence
from pathlib import Path

from segtrial.errors import FileError, InputError, SegtrialError
from segtrial.evaluation.scores import ScoreResult, score_fields
from segtrial.inference.segmenter import load_segmenter
from segtrial.prediction.predict import Predictions, predict_and_review
from segtrial.runs.inputs import survey_of, with_plugins_loaded, workspace_for
from segtrial.settings import Settings, WindowChange
from segtrial.storage.workspace import Workspace
from segtrial.system.machine import Progress
from segtrial.system.progress import show_messages, show_progress
from segtrial.training import train
from segtrial.training.ancestry import keep_ancestor, read_ancestor
from segtrial.training.loop import Listener
from segtrial.training.preparation import prepare_run
from segtrial.training.recipe import point_out_unused_scans, resolve, select_data
from segtrial.training.records import Epoch, PreparedRun, TrainedRun
from segtrial.training.scoring import score_run

__all__ = [
    "Epoch", "InputError", "Listener", "PreparedRun", "SegtrialError", "Settings", "TrainedRun", "WindowChange",
    "predict", "prepare", "score", "train_model",
]  # fmt: skip

logger = logging.getLogger(__name__)


def prepare(data: Path | str, settings: Settings = Settings(), *, workspace: Path | str | None = None) -> PreparedRun:
    """Check, split, plan and resample a data folder or a CSV case list.

    The workspace holds the folds and the cache, and is chosen as on the command line.
    """
    show_messages()
    settings, space = with_plugins_loaded(settings), workspace_for(data, workspace)
    ancestor = read_ancestor(Path(settings.start_from).expanduser()) if settings.start_from else None
    survey = survey_of(data, space, settings, ancestor.card.channel_names if ancestor else ())
    survey.raise_errors()
    survey.log_warnings()
    recipe, selected = resolve(settings, survey, space, ancestor=ancestor), select_data(survey, settings, space)
    point_out_unused_scans(recipe, selected.split)
    with show_progress("Preparing") as update:
        kept = keep_ancestor(ancestor, space) if ancestor else None
        return prepare_run(recipe, selected, space, ancestor=kept, progress=update)


def train_model(prepared: PreparedRun, folder: Path | str, listener: Listener | None = None) -> TrainedRun:
    """Train until the budget is spent.

    Args:
        prepared: What `prepare` returned.
        folder: Where the checkpoint and the model are written. If it holds this run's checkpoint, training resumes.
        listener: Is told of each step and each epoch. Without one, progress is shown.
    """
    if listener:
        return train.train_model(prepared, folder, listener)
    with show_progress("Training") as update:
        return train.train_model(prepared, folder, _ProgressListener(update))


class _ProgressListener(Listener):
    def __init__(self, update: Progress) -> None:
        self.update = update

    def on_step(self, progress: float) -> None:
        self.update(progress)


def score(trained: TrainedRun) -> ScoreResult:
    """Dice, HD95, ASSD and NSD on the held-out cases: overall, for each label, and for each case."""
    with show_progress("Validating") as update:
        scores = score_run(trained, update)
    for warning in scores.warnings:
        logger.warning("%s", warning)
    return ScoreResult(**score_fields(scores))


def predict(
    model: Path | str,
    scans: Path | str,
    out: Path | str,
    window: WindowChange = WindowChange(),
    *,
    keep_largest: Sequence[int] | None = None,
    workspace: Path | str | None = None,
) -> Predictions:
    """Write masks for a file or a folder, with a model on disk. Bad scans are listed in `errors`."""
    if not (scans := Path(scans).expanduser()).exists():
        raise FileError(scans, "does not exist. Give a scan or a folder of scans.")
    show_messages()
    segmenter = load_segmenter(Path(model).expanduser(), window, keep_largest)
    with show_progress("Predicting") as update:
        out = Path(out).expanduser().absolute()
        return predict_and_review([segmenter], scans, out, Workspace.locate(workspace), update)
