"""The work that the runs of a comparison share: one plan for each fold, variant and box, and one preparation."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

from segtrial.data.cache import Cache
from segtrial.data.facts import CaseFacts
from segtrial.data.survey import Survey
from segtrial.planning.budget import expected_seconds
from segtrial.planning.plan import BoxSize, Plan
from segtrial.planning.stages import choose_stages
from segtrial.runs.folder import RunFolder, RunSpec
from segtrial.runs.identity import run_identity
from segtrial.storage.workspace import Workspace
from segtrial.training.preparation import plan_for, select_data
from segtrial.training.recipe import cases_to_prepare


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
    """Refuses the comparison if any of its runs could not start. `is_logged` tells whether MLflow has a run id."""
    plans: dict[tuple, Plan] = {}
    boxes: dict[tuple, BoxSize | None] = {}
    keys, finished, splits = {}, set(), []
    for spec in specs:
        data = select_data(survey, spec.settings, workspace)
        if (subset := (spec.variant, data.split.digest())) not in boxes:
            boxes[subset] = choose_stages(data.split, data.labels, spec.settings, workspace).box_mm
        splits.append(data.split.digest())
        keys[spec.name] = (spec.variant, spec.settings.fold, boxes[subset])
        run = RunFolder(workspace.runs / run_identity(spec.settings, data.digest, data.split, spec.read_ancestor()))
        if recipe := run.recipe():
            # New runs follow those that they are added to, even on a faster machine.
            plans.setdefault(keys[spec.name], recipe.card.plan)
        if run.finished and is_logged(run.read().run_id):
            finished.add(spec.name)
    planned, seconds = [], {}
    for spec in specs:
        if (key := keys[spec.name]) not in plans:
            plans[key] = plan_for(select_data(survey, spec.settings, workspace), spec.settings, workspace)
        planned.append(spec.model_copy(update={"plan": plans[key]}))
        if spec.name not in finished:
            seconds[spec.name] = expected_seconds(plans[key], survey.channels, spec.settings, workspace)
    return PlannedComparison(tuple(planned), seconds, tuple(splits))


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
        for case in cases_to_prepare(data.split, spec.settings):
            # A case that is labelled in any run is prepared with its mask.
            if case.name in own and (case.mask or case.name not in cases):
                cases[case.name] = case
    return {cache: list(cases.values()) for cache, cases in wanted.items()}
