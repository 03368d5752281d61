"""Prepare the scans of a whole comparison once, and refuse any of its runs that could not start."""

from collections import defaultdict
from pathlib import Path

from segtrial.config import Settings
from segtrial.data.cache import Cache
from segtrial.data.labels import choose_labels
from segtrial.data.splits import split_cases
from segtrial.data.survey import Survey
from segtrial.tasks.stage import progress, uncached_task
from segtrial.training.budget import plan_run, with_budget
from segtrial.training.recipe import cases_to_prepare
from segtrial.workspace import Workspace


@uncached_task
def prepare_all(survey: Path, trials: list[Settings], workspace: Path) -> None:
    surveyed, space = Survey.read(survey), Workspace(workspace)
    wanted: dict[Cache, dict] = defaultdict(dict)
    for settings in map(with_budget, trials):
        split = split_cases(surveyed, settings, space)
        labels = choose_labels(surveyed.label_names(), settings.labels)
        cases = wanted[Cache(space, plan_run(split, settings, space).resampling, labels)]
        for case in cases_to_prepare(split, settings):
            if case.mask or case.name not in cases:
                cases[case.name] = case
    for cache, cases in wanted.items():
        with progress("Preparing") as update:
            cache.prepare(list(cases.values()), update)
