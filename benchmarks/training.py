"""Training through the library alone, with neither Prefect nor MLflow."""

import statistics
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from segtrial.config import Settings, Window
from segtrial.data.cache import Cache
from segtrial.data.folders import find_cases
from segtrial.data.labels import choose_labels
from segtrial.data.splits import split_cases
from segtrial.data.survey import survey_data
from segtrial.inference.model import SavedModel
from segtrial.inference.segmenter import Segmenter
from segtrial.training.budget import plan_run
from segtrial.training.checkpoint import Checkpoint, Epoch
from segtrial.training.learner import Learner
from segtrial.training.loop import fit
from segtrial.training.patches import Patches
from segtrial.training.recipe import make_card
from segtrial.training.validation import Validator
from segtrial.workspace import Workspace


class Silent:
    def on_step(self, progress: float) -> None:
        pass

    def on_epoch(self, epoch: Epoch) -> None:
        pass


@dataclass(frozen=True)
class Trained:
    checkpoint: Checkpoint
    model: SavedModel
    dice: Callable[[], float]


def train_directly(data: Path, settings: Settings, folder: Path) -> Trained:
    """Supervised, with `folder` as the workspace."""
    workspace = Workspace.open(folder)
    survey = survey_data(find_cases(data), workspace)
    survey.raise_errors()
    split = split_cases(survey, settings, workspace)
    plan = plan_run(split, settings, workspace)
    cache = Cache(workspace, plan.resampling, choose_labels(survey.label_names(), settings.labels))
    labelled = cache.prepare(split.labelled)
    learner = Learner(card := make_card(split, plan, cache, settings), settings)
    with tempfile.TemporaryDirectory() as scratch:
        done = fit(learner, Patches(labelled, [], card, settings), Path(scratch, "checkpoint.npz"), Silent())
    model = SavedModel(card, learner.teacher.get_weights())
    return Trained(done, model, lambda: held_out_dice(data, settings, folder, model))


def held_out_dice(
    data: Path, settings: Settings, folder: Path, model: SavedModel, window: Window | None = None
) -> float:
    workspace = Workspace.open(folder)
    split = split_cases(survey_data(find_cases(data), workspace), settings, workspace)
    cases = Cache(workspace, model.card.plan.resampling, model.card.labels).prepare(split.validation)
    return statistics.mean(Validator(Segmenter.load(model, window), workspace).dice_by_label(cases).values())
