"""Prepare the scans of a whole comparison once."""

from collections.abc import Sequence
from pathlib import Path

from segtrial.data.survey import Survey
from segtrial.experiments.runs import RunSpec
from segtrial.experiments.shared_plans import cases_by_cache
from segtrial.orchestration.stage import progress, uncached_task
from segtrial.workspace import Workspace


@uncached_task
def prepare_all(survey: Path, specs: Sequence[RunSpec], workspace: Path, part: slice) -> None:
    """`part` picks this task's cases from the survey."""
    for cache, cases in cases_by_cache(Survey.read(survey), specs, Workspace(workspace), part).items():
        with progress("Preparing") as update:
            cache.prepare(cases, update)
