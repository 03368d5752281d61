"""Plan a whole comparison, and refuse it if any of its runs could not start."""

from pathlib import Path

from segtrial.data.plan import Plan
from segtrial.data.splits import split_cases
from segtrial.data.survey import Survey
from segtrial.tasks.stage import uncached_task
from segtrial.tracking.provenance import run_identity
from segtrial.tracking.store import Store
from segtrial.training.budget import expected_seconds, plan_run, with_budget
from segtrial.training.design import Trial
from segtrial.training.recipe import checked_labels
from segtrial.training.run import Run
from segtrial.workspace import Workspace


@uncached_task
def plan_all(survey: Path, trials: list[Trial], workspace: Path) -> tuple[list[Trial], list[float]]:
    """The trials with their plans, and the training seconds expected of each that is not finished."""
    surveyed, space = Survey.read(survey), Workspace(workspace)
    data_digest, channels = surveyed.digest(), len(surveyed.cases[0].image.channels)
    plans: dict[tuple, Plan] = {}
    store, finished = Store.open(space), set()
    for trial in trials:
        checked_labels(surveyed, trial.settings)
        run = Run(space.runs / run_identity(trial.settings, data_digest, split_cases(surveyed, trial.settings, space)))
        if run.record_path.exists():
            # New runs follow those that they are added to, even on a faster machine.
            plans.setdefault((trial.variant, trial.settings.fold), (known := run.read()).plan)
            if known.result and store.has_run(known.run_id):
                finished.add(trial.name)
    planned, seconds = [], []
    for trial in trials:
        settings = trial.settings
        if (shared := (trial.variant, settings.fold)) not in plans:
            plans[shared] = plan_run(split_cases(surveyed, settings, space), with_budget(settings), space)
        planned.append(trial.model_copy(update={"plan": plans[shared], "finished": trial.name in finished}))
        if trial.name not in finished:
            seconds.append(expected_seconds(plans[shared], channels, settings, space))
    return planned, seconds
