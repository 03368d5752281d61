"""A cross-validation: one run for each fold, all with the first fold's plan, and what is kept of it."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from segtrial.comparison.design import RunSpec
from segtrial.comparison.shared_plans import PlannedComparison
from segtrial.data.organs import describe_kinds, organ_values
from segtrial.data.splits import folds_of, split_cases
from segtrial.data.survey import Survey
from segtrial.errors import FileError
from segtrial.evaluation.scores import ScoreResult
from segtrial.planning.sizing import expected_seconds
from segtrial.plugins.loading import require_sendable
from segtrial.runs.folder import RunFolder
from segtrial.runs.identity import code_digest, run_identity
from segtrial.runs.results import TrainResult
from segtrial.settings import Settings
from segtrial.storage.records import Stored, digest
from segtrial.storage.tables import Records
from segtrial.storage.workspace import Workspace
from segtrial.training.methods import find_method
from segtrial.training.plugins_used import plugins_used
from segtrial.training.recipe import resolve
from segtrial.training.records import RECIPE_FILE, Recipe, RecipeFile

logger = logging.getLogger(__name__)
CROSSVAL_FILE = "summary.json"
"""Where a `CrossvalSummary` is kept in its folder."""


def fold_runs(settings: Settings, survey: Survey, workspace: Workspace, ancestor: Path | None) -> list[RunSpec]:
    """A run for each fold that has a labelled case."""
    require_sendable(plugins_used(settings))
    folds = sorted(int(fold) for fold in folds_of(survey, workspace) if fold != "test")
    if len(folds) < 2:
        raise FileError(
            survey.dataset.source,
            f"has labelled cases in {len(folds)} fold(s), and a cross-validation needs at least 2. "
            "Label more subjects, or use `segtrial train`.",
        )
    specs = [RunSpec(settings=settings.model_copy(update={"fold": fold}), ancestor=ancestor) for fold in folds]
    held_out = Counter(case.name for spec in specs for case in split_cases(survey, spec.settings, workspace).validation)
    if twice := next((name for name, count in held_out.items() if count > 1), None):
        raise FileError(
            survey.dataset.source,
            f"has a split of its own that holds out {twice} more than once, so that case has no single out-of-fold "
            "mask. Correct that split, or use `segtrial compare --folds`.",
        )
    return specs


def crossval_folder(specs: Sequence[RunSpec], survey: Survey, workspace: Workspace) -> Path:
    """Equal cross-validations share a folder, a model and an MLflow run."""
    first = specs[0]
    splits = [split_cases(survey, spec.settings, workspace).digest() for spec in specs]
    values, ancestor = (
        first.settings.model_dump(mode="json", exclude={"plugins"}),
        first.ancestor and first.ancestor.name,
    )
    return workspace.crossvals / digest(values, survey.digest(), splits, code_digest(first.settings), ancestor)


def plan_folds(
    survey: Survey, specs: Sequence[RunSpec], folder: Path, workspace: Workspace, is_logged: Callable[[str], bool]
) -> PlannedComparison:
    """Plan the first fold, and give every run that plan. `is_logged` tells whether MLflow has a run id."""
    shared = _shared_recipe(survey, specs[0], folder, workspace)
    network = shared.request.with_network(shared.plan.network.name).network
    decided = {"method": shared.method, "organs": organ_values(shared.kinds), "network": network}
    planned, seconds = [], {}
    for spec in specs:
        own = {"plan": shared.plan, "budget": shared.budget, "shared": shared}
        planned.append(spec := spec.model_copy(update=own | {"settings": spec.settings.model_copy(update=decided)}))
        run = RunFolder(workspace.runs / run_identity(spec.recipe(survey, workspace)))
        if not (run.finished and is_logged(run.read().run_id)):
            cost = find_method(shared.method).cost
            seconds[spec.name] = expected_seconds(shared.plan, survey.channels, shared.budget, cost, workspace)
    return PlannedComparison(tuple(planned), seconds, ())


def _shared_recipe(survey: Survey, first: RunSpec, folder: Path, workspace: Workspace) -> Recipe:
    """The first fold's recipe. It is stored, so that the folds keep it when they resume on a faster machine."""
    if not (path := folder / RECIPE_FILE).exists():
        recipe = resolve(first.settings, survey, workspace, ancestor=first.read_ancestor())
        for line in describe_kinds(recipe.kinds):
            logger.info("%s", line)
        RecipeFile(recipe=recipe).write(path)
    return RecipeFile.read(path).recipe


class CrossvalResult(ScoreResult):
    """The scores of every labelled case, each from the one network that did not learn from it."""

    run_id: str
    run_url: str
    model_uri: str
    """The ensemble of the folds' networks."""
    out_of_fold: Path
    """The folder of the masks that were scored."""
    report: Path
    folds: tuple[TrainResult, ...]

    def headline(self) -> str:
        return f"{super().headline()} in {len(self.folds)} folds. The model is {self.model_uri}"

    def tables(self) -> dict[str, Records]:
        shown = {"fold", "seed", "steps", "train_seconds", "run_id"}
        return super().tables() | {"folds": [run.model_dump(include=shown) | run.metrics for run in self.folds]}


class CrossvalSummary(Stored):
    """A finished cross-validation."""

    VERSION = 1

    result: CrossvalResult
