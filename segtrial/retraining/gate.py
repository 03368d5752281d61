"""Whether a challenger replaces the champion."""

from collections.abc import Mapping

import numpy as np

from segtrial.settings import Retraining
from segtrial.settings.types import Frozen


class Decision(Frozen):
    promote: bool
    reason: str


def decide(challenger: Mapping[int, float], champion: Mapping[int, float] | None, rules: Retraining) -> Decision:
    """Decide on promotion from each label's mean Dice on the same cases. A label that a model lacks scores 0."""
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
    if gain < rules.margin or gain == 0:
        return Decision(promote=False, reason=f"{scores}: not higher by the margin of {rules.margin:g}.")
    if falls.max() > rules.tolerance:
        fall = f"label {labels[falls.argmax()]} falls by {falls.max():.4f}"
        return Decision(promote=False, reason=f"{scores}, but {fall}, over the tolerance of {rules.tolerance:g}.")
    if new.mean() < rules.minimum_dice:
        return Decision(promote=False, reason=f"{scores}, but below the minimum of {rules.minimum_dice:g}.")
    return Decision(promote=True, reason=f"{scores}, and no label falls by more than {rules.tolerance:g}.")
