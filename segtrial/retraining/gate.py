"""Whether a challenger replaces the champion."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from segtrial.evaluation.lesions import Detection
from segtrial.settings import Retraining
from segtrial.settings.types import Frozen


class Decision(Frozen):
    promote: bool
    reason: str


@dataclass(frozen=True)
class Detections:
    """Both models' counts on the same cases, by label."""

    challenger: Mapping[int, Detection] = field(default_factory=dict)
    champion: Mapping[int, Detection] = field(default_factory=dict)
    lesion_labels: Collection[int] = ()

    def shared(self) -> list[tuple[int, Detection, Detection]]:
        """Each label with the challenger's and the champion's counts. A new label has nothing to be compared with."""
        return [(label, new, self.champion[label]) for label, new in self.challenger.items() if label in self.champion]


def decide(
    challenger: Mapping[int, float],
    champion: Mapping[int, float] | None,
    rules: Retraining,
    detections: Detections = Detections(),
) -> Decision:
    """Decide on promotion from each label's mean Dice and counts on the same cases.

    The challenger must be better in one way: in mean Dice, or by marking fewer scans that lack a label. It may be worse
    in none: in a label's Dice, in the lesions it finds, or in the scans it marks. A label that a model lacks scores 0.
    """
    if not challenger:
        return Decision(promote=False, reason="No held-out case with a label is new to both models.")
    labels = sorted({*challenger, *(champion or {})})
    new = np.array([challenger.get(label, 0.0) for label in labels])
    if champion is None:
        enough = bool(new.mean() >= rules.minimum_dice)
        relation = "reaches" if enough else "is below"
        reason = f"The first model's Dice of {new.mean():.4f} {relation} the minimum of {rules.minimum_dice:g}."
        return Decision(promote=enough, reason=reason)
    old = np.array([champion.get(label, 0.0) for label in labels])
    # Rounded, so that a gain of exactly the margin is not lost to binary fractions.
    gain, falls = round(new.mean() - old.mean(), 12), np.round(old - new, 12)
    scores = f"Dice {new.mean():.4f} against the champion's {old.mean():.4f}"
    if losses := list(_losses(detections, rules)):
        return Decision(promote=False, reason=f"{scores}. Refused, since {'; and '.join(losses)}.")
    cleaner = [
        _marks(label, ours, theirs)
        for label, ours, theirs in detections.shared()
        if theirs.marked_negative_scans - ours.marked_negative_scans > _allowed(ours.negative_scans, rules)
    ]
    if (gain < rules.margin or gain == 0) and not cleaner:
        return Decision(promote=False, reason=f"{scores}: not higher by the margin of {rules.margin:g}.")
    if falls.max() > rules.tolerance:
        fall = f"label {labels[falls.argmax()]} falls by {falls.max():.4f}"
        return Decision(promote=False, reason=f"{scores}, but {fall}, over the tolerance of {rules.tolerance:g}.")
    if new.mean() < rules.minimum_dice:
        return Decision(promote=False, reason=f"{scores}, but below the minimum of {rules.minimum_dice:g}.")
    reasons = [f"{scores}, and no label falls by more than {rules.tolerance:g}."]
    if cleaner:
        reasons.append(f"It marks fewer scans wrongly: {cleaner[0]}.")
    if detections.lesion_labels:
        reasons.append(
            "It neither finds fewer lesions nor marks more lesion-free scans, "
            f"beyond the lesion_tolerance of {rules.lesion_tolerance:g}."
        )
    return Decision(promote=True, reason=" ".join(reasons))


def _losses(detections: Detections, rules: Retraining) -> Iterator[str]:
    """Describe each count in which the challenger is worse than the rules allow."""
    for label, ours, theirs in detections.shared():
        allowed = _allowed(ours.negative_scans, rules)
        if ours.marked_negative_scans - theirs.marked_negative_scans > allowed:
            yield f"{_marks(label, ours, theirs)}, where lesion_tolerance allows {allowed} more"
        allowed = _allowed(ours.reference_lesions, rules)
        if label in detections.lesion_labels and theirs.found_lesions - ours.found_lesions > allowed:
            yield (
                f"it finds {ours.found_lesions} of the {ours.reference_lesions} lesions of label {label} and the "
                f"champion {theirs.found_lesions}, where lesion_tolerance allows {allowed} fewer"
            )


def _marks(label: int, ours: Detection, theirs: Detection) -> str:
    return (
        f"it marks {ours.marked_negative_scans} of the {ours.negative_scans} scans without label {label} and the "
        f"champion {theirs.marked_negative_scans}"
    )


def _allowed(count: int, rules: Retraining) -> int:
    """How many of `count` lesions or scans may differ by chance."""
    return math.floor(round(rules.lesion_tolerance * count, 9))
