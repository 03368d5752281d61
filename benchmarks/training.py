"""Training through the library alone, with neither Prefect nor MLflow."""

from pathlib import Path

from segtrial.config import Settings
from segtrial.data.cache import Cache
from segtrial.data.folders import find_cases
from segtrial.data.labels import choose_labels
from segtrial.data.splits import split_cases
from segtrial.data.survey import survey_data
from segtrial.training.budget import plan_run
from segtrial.training.checkpoint import Checkpoint, Epoch
from segtrial.training.learner import Learner
from segtrial.training.loop import fit
from segtrial.training.patches import Patches
from segtrial.training.recipe import make_card
from segtrial.workspace import Workspace


class Silent:
    def on_step(self, progress: float) -> None:
        pass

    def on_epoch(self, epoch: Epoch) -> None:
        pass


def train_directly(data: Path, settings: Settings, folder: Path) -> Checkpoint:
    workspace = Workspace.open(folder)
    survey = survey_data(find_cases(data), workspace)
    survey.raise_errors()
    split = split_cases(survey, settings, workspace)
    plan = plan_run(split, settings, workspace)
    cache = Cache(workspace, plan.resampling, choose_labels(survey.label_names(), settings.labels))
    labelled = cache.prepare(split.labelled)
    card = make_card(split, plan, cache, settings)
    return fit(Learner(card, settings), Patches(labelled, [], card, settings), folder / "checkpoint.npz", Silent())
