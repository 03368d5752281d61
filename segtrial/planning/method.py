"""The method that suits a data set and a budget."""

from collections.abc import Sequence

from segtrial.data.organs import LabelKind
from segtrial.data.splits import Split
from segtrial.planning.budget import SHORT_MINUTES, SHORT_STEPS, Budget
from segtrial.settings import BASELINE

_WITH_A_GOOD_TEACHER, _OTHERWISE = "self-training", "mean-teacher"
_MANY_LABELLED = 20
"""With more masks than this, a run's time is better spent on them alone."""


def recommended_method(
    split: Split, budget: Budget, kinds: Sequence[LabelKind], two_stages: bool, pretrained: bool
) -> tuple[str, str]:
    """Choose the method for `--method auto`. Return its name and the reason for it."""
    labelled, unlabelled = len(split.labelled), len(split.unlabelled)
    if not unlabelled:
        return BASELINE, "no scan is unlabelled"
    if labelled > _MANY_LABELLED or unlabelled < labelled:
        return BASELINE, f"with {labelled} labelled scans, {unlabelled} unlabelled ones are not worth their time"
    if budget.is_short:
        return BASELINE, f"unlabelled scans seldom help in under {SHORT_STEPS} steps or {SHORT_MINUTES} minutes"
    counts = f"{labelled} scans are labelled, {unlabelled} are not"
    if two_stages:
        return _WITH_A_GOOD_TEACHER, f"{counts}, and the model has two stages"
    if pretrained and any(each.undecided for each in kinds):
        # Self-training's masks of such a label get no post-processing, so the student would learn their look-alikes.
        return _OTHERWISE, f"{counts}, and the masks are too few to show which labels are organs"
    if pretrained:
        return _WITH_A_GOOD_TEACHER, f"{counts}, and the network is pretrained"
    return _OTHERWISE, f"{counts}, and the model has one stage"
