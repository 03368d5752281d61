"""The method that suits a data set and a budget. docs/methods.md has the measurements behind the rule."""

import logging

from segtrial.data.labels import choose_labels
from segtrial.data.splits import Split, split_cases
from segtrial.data.survey import Survey
from segtrial.planning.stages import choose_stages
from segtrial.plugins.catalogue import find_method
from segtrial.settings import AUTO, BASELINE, Settings
from segtrial.storage.workspace import Workspace

logger = logging.getLogger(__name__)

_IN_A_BOX, _IN_WHOLE_SCANS = "self-training", "mean-teacher"
_MANY_LABELLED = 20
"""With more masks than this, a run's time is better spent on them alone."""
_LEAST_STEPS, _LEAST_MINUTES = 600, 3
"""In a shorter run the teacher learns too late to be of use."""


def recommended_method(survey: Survey, split: Split, settings: Settings, workspace: Workspace) -> tuple[str, str]:
    """Its name, and the reason for it."""
    labelled, unlabelled = len(split.labelled), len(split.unlabelled)
    if not unlabelled:
        return BASELINE, "no scan is unlabelled"
    if labelled > _MANY_LABELLED or unlabelled < labelled:
        return BASELINE, f"with {labelled} labelled scans, {unlabelled} unlabelled ones are not worth their time"
    if (settings.steps or _LEAST_STEPS) < _LEAST_STEPS or (settings.minutes or _LEAST_MINUTES) < _LEAST_MINUTES:
        return BASELINE, f"unlabelled scans seldom help in under {_LEAST_STEPS} steps or {_LEAST_MINUTES} minutes"
    labels = choose_labels(survey.label_names(), settings.labels)
    counts = f"{labelled} scans are labelled, {unlabelled} are not"
    if choose_stages(split, labels, settings, workspace).box_mm:
        return _IN_A_BOX, f"{counts}, and the model has two stages"
    return _IN_WHOLE_SCANS, f"{counts}, and the model has one stage"


def with_method(survey: Survey, settings: Settings, workspace: Workspace) -> Settings:
    """The settings with `auto` replaced. A method that leaves useful unlabelled scans unused is pointed out."""
    split = split_cases(survey, settings, workspace)
    name, reason = recommended_method(survey, split, settings, workspace)
    if settings.method == AUTO:
        logger.info("The method is %s, because %s.", name, reason)
        return settings.model_copy(update={"method": name})
    if find_method(name).unlabelled and not find_method(settings.method).unlabelled:
        logger.info(
            "This run leaves %d unlabelled scans unused. `--method auto` would learn from them, with %s.",
            len(split.unlabelled),
            name,
        )
    return settings
