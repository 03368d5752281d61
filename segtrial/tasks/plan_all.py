"""Plan a whole comparison, and refuse it if any of its runs could not start."""

from pathlib import Path

from segtrial.data.labels import choose_labels
from segtrial.data.plan import Plan
from segtrial.data.splits import split_cases
from segtrial.data.survey import Survey
from segtrial.inference.segmenter import require_flips
from segtrial.tasks.stage import uncached_task
from segtrial.tracking.provenance import run_identity
from segtrial.training.budget import expected_seconds, plan_run, with_budget
from segtrial.training.design import Trial
from segtrial.training.run import Run
from segtrial.workspace import Workspace


@uncached_task
def plan_all(survey: Path, trials: list[Trial], workspace: Path) -> tuple[list[Trial], list[float]]:
    """The trials with their plans, and the training seconds expected of each that is not finished."""
    surveyed, space = Survey.read(survey), Workspace(workspace)
    data_digest, channels = surveyed.digest(), len(surveyed.cases[0].image.channels)
    plans: dict[tuple, Plan] = {}
    planned, seconds = [], []
    for trial in trials:
        settings = trial.settings
        split = split_cases(surveyed, settings, space)
        choose_labels(surveyed.label_names(), settings.labels)
        if settings.window.flip_average:
            require_flips(settings.augment.flips)
        run = Run(space.runs / run_identity(settings, data_digest, split))
        known = run.read() if run.record_path.exists() else None
        if (shared := (trial.variant, settings.fold)) not in plans:
            # New seeds follow the runs that they are added to, even on a faster machine.
            plans[shared] = known.plan if known else plan_run(split, with_budget(settings), space)
        planned.append(trial.model_copy(update={"plan": plans[shared]}))
        if not (known and known.result):
            seconds.append(expected_seconds(plans[shared], channels, settings, space))
    return planned, seconds
