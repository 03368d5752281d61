"""Plan a whole comparison, and refuse it if any of its runs could not start."""

from pathlib import Path

from segtrial.data.survey import Survey
from segtrial.experiments.runs import RunSpec
from segtrial.experiments.shared_plans import PlannedComparison, plan_comparison
from segtrial.orchestration.stage import uncached_task
from segtrial.tracking.store import Store
from segtrial.workspace import Workspace


@uncached_task
def plan_all(survey: Path, specs: list[RunSpec], workspace: Path) -> PlannedComparison:
    store = Store.open(Workspace(workspace))
    return plan_comparison(Survey.read(survey), specs, store.workspace, store.has_run)
