"""Dice on a few held-out cases while a run trains. It is only shown, and chooses nothing."""

import math
from collections.abc import Sequence

import numpy as np

from segtrial.data.cache import PreparedCase
from segtrial.inference.validation import Validator
from segtrial.inference.windows import count_windows
from segtrial.training.records import Recipe

_COST_FRACTION = 0.06
_LEAST_CASES, _MOST_CASES = 3, 8
"""One case can lie far from the mean, so several are scored, and less often if they are large."""


class LearningCurve:
    """Scores a fixed subset of the held-out cases, seldom enough to add under a tenth to the training time."""

    def __init__(self, validator: Validator, cases: Sequence[PreparedCase], recipe: Recipe) -> None:
        self.validator = validator
        segmenter, plan = validator.segmenter, validator.segmenter.card.plan
        # A scan without any label has no Dice.
        values = {value for label in validator.labels for value in label.values}
        cases = [case for case in cases if case.facts.mask and not values.isdisjoint(case.facts.mask.counts)]
        # Costs are in voxels through the network. A training step passes each of its voxels three times.
        steps = min(recipe.request.epoch_steps, recipe.budget.steps or math.inf)
        allowance = _COST_FRACTION * 3 * steps * plan.batch * math.prod(plan.patch)
        passes = 2 ** len(segmenter.card.flips) if segmenter.window.flip_average else 1
        shapes = [segmenter.searched_shape(case.facts.image) for case in cases[:_MOST_CASES]]
        windows = [count_windows(shape, segmenter.roi, segmenter.window.overlap) for shape in shapes]
        if segmenter.locator:
            # Placing the box costs about as much as outlining in it.
            passes += 1
        costs = np.cumsum([passes * math.prod(segmenter.roi) * count for count in windows])
        # Score as many cases as two epochs' allowance pays for, since more cases give a steadier curve.
        self.cases = cases[: max(_LEAST_CASES, int(np.sum(costs <= 2 * allowance)))]
        self.every = math.ceil(costs[len(self.cases) - 1] / allowance) if cases else 0

    def __call__(self, epoch: int) -> float | None:
        if not self.cases or epoch % self.every:
            return None
        return self.validator.overlap_scores(self.cases).mean_dice()
