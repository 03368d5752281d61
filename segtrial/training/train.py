"""Train a prepared run, and save the averaged weights."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from filelock import Timeout

from segtrial.data.learned import without_ids
from segtrial.errors import FileError
from segtrial.inference.segmenter import Segmenter
from segtrial.inference.validation import Validator
from segtrial.models.network import as_predictor, with_sample_logits
from segtrial.models.saved import SavedModel
from segtrial.storage.records import digest
from segtrial.training.learner import Learner
from segtrial.training.learning_curve import LearningCurve
from segtrial.training.listeners import CollapseWarner, StageListener
from segtrial.training.locator import train_locator_stage
from segtrial.training.loop import Listener, fit
from segtrial.training.patches.foreground_search import ForegroundSearch
from segtrial.training.patches.sampler import PatchSampler
from segtrial.training.plugins_used import require_unchanged
from segtrial.training.post_processing import finished_card
from segtrial.training.profiling import tracing
from segtrial.training.records import (
    CHECKPOINT_FILE,
    LOCATOR_FOLDER,
    MODEL_FOLDER,
    PROFILE_FOLDER,
    RECIPE_FILE,
    PreparedRun,
    RecipeFile,
    TrainedRun,
)
from segtrial.training.refining import refine_locator

logger = logging.getLogger(__name__)


def train_model(prepared: PreparedRun, folder: Path | str, listener: Listener | None = None) -> TrainedRun:
    """Train until the budget is spent, from the checkpoint in `folder` if there is one. The model is written there."""
    folder = Path(folder).expanduser().absolute()
    require_unchanged(prepared.recipe.as_settings(), prepared.plugin_digest)
    with _claimed(folder, prepared) as stored:
        return _train(
            replace(prepared, recipe=stored.recipe, card=stored.card or prepared.card), folder, listener or Listener()
        )


def _train(prepared: PreparedRun, folder: Path, listener: Listener) -> TrainedRun:
    card, settings, split = prepared.card, prepared.recipe.request, prepared.data.split
    ancestor = prepared.starting_model()
    if (checkpoint := folder / CHECKPOINT_FILE).exists() or (folder / LOCATOR_FOLDER).exists():
        logger.info("Resuming from the last checkpoint.")
    first = train_locator_stage(prepared, ancestor.locator if ancestor else None, folder / LOCATOR_FOLDER, listener)
    recipe = prepared.recipe.model_copy(update={"budget": first.budget})
    learner = Learner(card, recipe, ancestor=ancestor)
    predictor = as_predictor(learner.teacher)
    segmenter = Segmenter(card, predictor, locator=first.locator)
    curve = LearningCurve(Validator(segmenter, prepared.workspace), prepared.cached(split.validation), recipe)
    own = CollapseWarner(StageListener(listener, first.progress, first.second_ends), card.labels, settings.epoch_steps)
    with tracing(folder / PROFILE_FOLDER, own) if settings.profile else nullcontext(own) as listening:
        patches = PatchSampler(first.labelled, first.unlabelled, card, recipe)
        done = fit(
            learner, patches, checkpoint, listening, curve, len(curve.cases), ForegroundSearch(patches, learner.teacher)
        )
    before = first.seconds
    first = refine_locator(prepared, first, segmenter, folder / LOCATOR_FOLDER, listener)
    steps, seconds = first.steps + done.step, first.seconds + done.train_seconds
    logger.info("Trained %s for %d steps in %.0f seconds.", recipe.method, steps, seconds)
    card = finished_card(prepared, predictor, first.locator)
    model = with_sample_logits(SavedModel.of_stages(card, learner.weights(), first.model))
    without_ids(model, prepared.workspace).write(folder / MODEL_FOLDER)
    return TrainedRun(
        prepared, folder / MODEL_FOLDER, card.keep_largest, steps, seconds, done.epochs, first.seconds - before
    )


@contextmanager
def _claimed(folder: Path, prepared: PreparedRun) -> Iterator[RecipeFile]:
    """Hold the folder, and give the recipe to follow: that of the run's first start, even on another machine."""
    with ExitStack() as held:
        try:
            held.enter_context(prepared.workspace.in_use(f"training-{digest(folder.resolve())}"))
        except Timeout:
            raise FileError(folder, "is in use by another training. Wait for it, or give another folder.") from None
        if not (path := folder / RECIPE_FILE).exists():
            if taken := [name for name in (CHECKPOINT_FILE, LOCATOR_FOLDER, MODEL_FOLDER) if (folder / name).exists()]:
                raise FileError(folder, f"already holds '{taken[0]}', which is not this run's. Give another folder.")
            RecipeFile(recipe=prepared.recipe, card=prepared.card).write(path)
        if (stored := RecipeFile.read(path)).recipe.inputs != prepared.recipe.inputs:
            raise FileError(folder, "holds a run with other data, settings or plug-ins. Give another folder.")
        yield stored
