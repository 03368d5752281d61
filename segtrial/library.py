"""Prepare, train, score and predict in your own script, with neither Prefect nor MLflow.

    from segtrial import library

    prepared = library.prepare("Task04_Hippocampus", library.Settings(minutes=2))
    trained = library.train_model(prepared, "first-run")
    print(library.score(trained).metrics["dice"])
    library.predict(trained.model, "new_scans", "masks")

Each function takes the frozen record that the one before returned. The flows run the same code, and also log it.
"""

import logging
from pathlib import Path

from segtrial.config import Settings, WindowChange
from segtrial.errors import FileError, InputError, SegtrialError
from segtrial.evaluation.scores import ScoreResult, score_fields
from segtrial.inference.loading import read_model
from segtrial.inference.predict import Predictions, predict_files
from segtrial.inference.segmenter import Segmenter
from segtrial.inputs import survey_of, with_plugins_loaded, workspace_for
from segtrial.planning.method import with_method
from segtrial.progress import show_progress
from segtrial.training.loop import Listener
from segtrial.training.preparation import plan_for, prepare_run, select_data
from segtrial.training.records import Epoch, PreparedRun, TrainedRun
from segtrial.training.scoring import score_run
from segtrial.training.train import train_model

__all__ = [
    "Epoch", "InputError", "Listener", "PreparedRun", "SegtrialError", "Settings", "TrainedRun", "WindowChange",
    "predict", "prepare", "score", "train_model",
]  # fmt: skip

logger = logging.getLogger(__name__)


def prepare(data: Path | str, settings: Settings = Settings(), *, workspace: Path | str | None = None) -> PreparedRun:
    """Check, split, plan and resample a data folder or a CSV case list.

    The workspace holds the folds and the cache, and is chosen as on the command line.
    """
    settings, space = with_plugins_loaded(settings), workspace_for(data, workspace)
    survey = survey_of(data, space)
    survey.raise_errors()
    survey.log_warnings()
    settings = with_method(survey, settings, space)
    selected = select_data(survey, settings, space)
    plan = plan_for(selected, settings, space)
    with show_progress("Preparing") as update:
        return prepare_run(selected, settings, plan, space, progress=update)


def score(trained: TrainedRun) -> ScoreResult:
    """Dice, HD95, ASSD and NSD on the held-out cases: overall, for each label, and for each case."""
    with show_progress("Validating") as update:
        scores = score_run(trained, update)
    for warning in scores.warnings:
        logger.warning("%s", warning)
    return ScoreResult(**score_fields(scores))


def predict(
    model: Path | str, scans: Path | str, out: Path | str, window: WindowChange = WindowChange()
) -> Predictions:
    """Write masks for a file or a folder, with a model on disk. Bad scans are listed in `errors`."""
    if not (scans := Path(scans).expanduser()).exists():
        raise FileError(scans, "does not exist. Give a scan or a folder of scans.")
    saved = read_model(Path(model).expanduser())
    segmenter = Segmenter.load(saved, window.on(saved.card.window))
    with show_progress("Predicting") as update:
        return predict_files([segmenter], scans, Path(out).expanduser().absolute(), progress=update)
