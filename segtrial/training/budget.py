"""A run's budget, and the plan that fits it."""

from segtrial.config import Settings
from segtrial.data.plan import Plan, make_plan
from segtrial.data.splits import Split
from segtrial.networks.runtime import has_gpu
from segtrial.workspace import Workspace

_DEFAULT_MINUTES = {"cpu": 10.0, "gpu": 120.0}


def with_budget(settings: Settings) -> Settings:
    if settings.steps or settings.minutes:
        return settings
    return settings.model_copy(update={"minutes": _DEFAULT_MINUTES["gpu" if has_gpu() else "cpu"]})


def plan_run(split: Split, settings: Settings, workspace: Workspace) -> Plan:
    """The same for every method, seed and label budget of a fold."""
    return make_plan([case.image for case in split.labelled + split.unlabelled + split.tuning], settings)
