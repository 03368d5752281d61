"""The work that the runs of a comparison share: their plans, and one preparation."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

from segtrial.comparison.design import RunSpec
from segtrial.data.cache import Cache
from segtrial.data.facts import CaseFacts
from segtrial.data.organs import describe_kinds, organ_values
from segtrial.data.splits import split_cases
from segtrial.data.survey import Survey
from segtrial.planning.plan import Plan
from segtrial.planning.sizing import expected_seconds
from segtrial.runs.folder import RunFolder
from segtrial.runs.identity import run_identity
from segtrial.storage.workspace import Workspace
from segtrial.training.cases import cases_to_prepare
from segtrial.training.methods import find_method
from segtrial.training.recipe import resolve, select_data

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PlannedComparison:
    specs: tuple[RunSpec, ...]
    """Each has its plan."""
    seconds: dict[str, float]
    """The expected time of each run that is not finished, by its name."""
    splits: tuple[str, ...]
    """The digest of each run's split."""

    def is_finished(self, spec: RunSpec) -> bool:
        return spec.name not in self.seconds


def plan_comparison(
    survey: Survey, specs: Sequence[RunSpec], workspace: Workspace, is_logged: Callable[[str], bool]
) -> PlannedComparison:
    """Plan every run, and raise if any could not start. `is_logged` tells whether MLflow has a run id."""
    own_plans: dict[tuple, Plan] = {}
    shared: dict[tuple, Plan] = {}
    hints: dict[str, None] = {}
    resolved, finished, splits = [], set(), []
    for spec in specs:
        splits.append(split_cases(survey, spec.settings, workspace).digest())
        # Planning reads masks, so it is done once for each set of labelled scans.
        subset = (spec.variant, splits[-1])
        recipe = resolve(spec.settings, survey, workspace, ancestor=spec.read_ancestor(), plan=own_plans.get(subset))
        if any(each.undecided for each in recipe.kinds):
            # Each run would settle them by its own predictions, and the methods must share their post-processing.
            settings = spec.settings.model_copy(update={"organs": organ_values(recipe.kinds)})
            spec = spec.model_copy(update={"settings": settings})
            hints.update(dict.fromkeys(describe_kinds(recipe.kinds)))
            recipe = resolve(settings, survey, workspace, ancestor=spec.read_ancestor(), plan=recipe.plan)
        own_plans[subset] = recipe.plan
        resolved.append((spec, recipe))
        run = RunFolder(workspace.runs / run_identity(recipe))
        if stored := run.stored_recipe():
            # New runs follow those that they are added to, even on a faster machine.
            shared.setdefault(_sharing(spec, recipe.plan), stored.recipe.plan)
        if run.finished and is_logged(run.read().run_id):
            finished.add(spec.name)
    for hint in hints:
        logger.info("%s", hint)
    planned, seconds = [], {}
    for spec, recipe in resolved:
        plan = shared.setdefault(_sharing(spec, recipe.plan), recipe.plan)
        planned.append(spec.model_copy(update={"plan": plan, "budget": recipe.budget}))
        if spec.name not in finished:
            cost = find_method(recipe.method).cost
            seconds[spec.name] = expected_seconds(plan, survey.channels, recipe.budget, cost, workspace)
    return PlannedComparison(tuple(planned), seconds, tuple(splits))


def _sharing(spec: RunSpec, plan: Plan) -> tuple:
    """What the runs of one plan have in common. The box and the network follow from a run's labelled scans."""
    return spec.variant, spec.settings.fold, plan.box_mm, plan.network.name


def cases_by_cache(
    survey: Survey, specs: Sequence[RunSpec], workspace: Workspace, part: slice
) -> dict[Cache, list[CaseFacts]]:
    """What the planned runs need prepared, each case once for each grid. `part` picks some of the survey's cases."""
    own = {case.name for case in survey.cases[part]}
    wanted: dict[Cache, dict[str, CaseFacts]] = defaultdict(dict)
    for spec in specs:
        data = select_data(survey, spec.settings, workspace)
        plan = cast(Plan, spec.plan)
        cases = wanted[Cache(workspace, plan.resampling, data.labels)]
        for case in cases_to_prepare(data.split, spec.settings.method):
            # A case that is labelled in any run is prepared with its mask.
            if case.name in own and (case.mask or case.name not in cases):
                cases[case.name] = case
    return {cache: list(cases.values()) for cache, cases in wanted.items()}
