"""Prepare the scans of a whole comparison once."""

from collections import defaultdict
from pathlib import Path

from segtrial.data.cache import Cache
from segtrial.data.labels import choose_labels
from segtrial.data.splits import split_cases
from segtrial.data.survey import Survey
from segtrial.tasks.stage import progress, uncached_task
from segtrial.training.design import Trial
from segtrial.training.recipe import cases_to_prepare
from segtrial.workspace import Workspace


@uncached_task
def prepare_all(survey: Path, trials: list[Trial], workspace: Path, share: slice) -> None:
    """`share` picks this task's part of the survey's cases."""
    surveyed, space = Survey.read(survey), Workspace(workspace)
    own = {case.name for case in surveyed.cases[share]}
    wanted: dict[Cache, dict] = defaultdict(dict)
    for trial in trials:
        assert trial.plan is not None
        labels = choose_labels(surveyed.label_names(), trial.settings.labels)
        cases = wanted[Cache(space, trial.plan.resampling, labels)]
        for case in cases_to_prepare(split_cases(surveyed, trial.settings, space), trial.settings):
            if case.name in own and (case.mask or case.name not in cases):
                cases[case.name] = case
    for cache, cases in wanted.items():
        with progress("Preparing") as update:
            cache.prepare(list(cases.values()), update)
