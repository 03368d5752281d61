"""The second stage of a run: train it, and save the averaged weights."""

import logging
from contextlib import nullcontext
from pathlib import Path

from segtrial.errors import FileError
from segtrial.inference.model import SavedModel
from segtrial.inference.predictor import as_predictor
from segtrial.inference.segmenter import Segmenter
from segtrial.inference.validation import Validator
from segtrial.training.learner import Learner
from segtrial.training.learning_curve import LearningCurve
from segtrial.training.loop import Listener, fit
from segtrial.training.patches import Patches
from segtrial.training.post_processing import choose_post_processing
from segtrial.training.recipe import unlabelled_pool
from segtrial.training.records import (
    CHECKPOINT_FILE,
    MODEL_FOLDER,
    PROFILE_FOLDER,
    RECIPE_FILE,
    PreparedRun,
    Recipe,
    TrainedRun,
)
from segtrial.training.tracing import tracing

logger = logging.getLogger(__name__)


def train_model(prepared: PreparedRun, folder: Path | str, listener: Listener | None = None) -> TrainedRun:
    """Train until the budget is spent.

    Args:
        prepared: What `prepare` returned.
        folder: Where the checkpoint and the model are written. If it holds this run's checkpoint, training resumes.
        listener: Is told of each step and each epoch.
    """
    folder, listener = Path(folder).expanduser().absolute(), listener or Listener()
    _claim(folder, prepared.recipe)
    card, settings, split = prepared.recipe.card, prepared.recipe.settings, prepared.data.split
    labelled, unlabelled = prepared.cached(split.labelled), prepared.cached(unlabelled_pool(split, settings))
    learner = Learner(card, settings, SavedModel.read(prepared.ancestor).weights if prepared.ancestor else None)
    validator = Validator(Segmenter(card, as_predictor(learner.teacher)), prepared.workspace)
    curve = LearningCurve(validator, prepared.cached(split.validation), settings)
    if (checkpoint := folder / CHECKPOINT_FILE).exists():
        logger.info("Resuming from the last checkpoint.")
    with tracing(folder / PROFILE_FOLDER, listener) if settings.profile else nullcontext(listener) as listening:
        done = fit(learner, Patches(labelled, unlabelled, card, settings), checkpoint, listening, curve)
    if split.tuning and settings.keep_largest is None:
        card = choose_post_processing(card, learner.teacher, prepared.cached(split.tuning), prepared.workspace)
    SavedModel(card, learner.weights()).write(folder / MODEL_FOLDER)
    logger.info("Trained %s for %d steps in %.0f seconds.", settings.method, done.step, done.train_seconds)
    return TrainedRun(prepared, folder / MODEL_FOLDER, card.keep_largest, done.step, done.train_seconds, done.epochs)


def _claim(folder: Path, recipe: Recipe) -> None:
    """Another run's checkpoint must not be resumed, nor its model overwritten."""
    if (path := folder / RECIPE_FILE).exists():
        if Recipe.read(path) != Recipe.loads(recipe.dumps(), path):
            raise FileError(folder, "holds a run with other data, settings or plug-ins. Give another folder.")
    elif taken := [name for name in (CHECKPOINT_FILE, MODEL_FOLDER) if (folder / name).exists()]:
        raise FileError(folder, f"already holds '{taken[0]}', which is not this run's. Give another folder.")
    else:
        recipe.write(path)
