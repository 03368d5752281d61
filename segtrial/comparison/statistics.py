"""Paired differences between repeats of training, and what may be concluded from them."""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
from scipy import special

from segtrial.settings.types import Frozen

LEVEL = 0.05
_POWER, MOST_SEEDS = 0.8, 100

Repeat = tuple[int | str, int]
"""A fold and a seed, which together also fix the labelled subset."""

ONE_SEED = "With one seed no verdict is possible. Add --seeds 3 to get one; the finished runs are reused."


class Difference(Frozen):
    """Mean Dice less that of a baseline, over the repeats that both have."""

    mean: float
    pairs: int
    seeds: int
    interval: tuple[float, float] | None = None
    """The 95% t-interval. There is none with one seed."""
    p: float | None = None
    p_holm: float | None = None
    """Corrected for the others that were set against the same baseline."""
    seeds_needed: int | None = None
    """Without a verdict: about how many seeds in all would give one, if this mean and spread were the true ones.

    None if that is over `MOST_SEEDS`.
    """

    @property
    def verdict(self) -> Literal["better", "worse", "not distinguishable", "no verdict"]:
        if self.p_holm is None:
            return "no verdict"
        if self.p_holm >= LEVEL:
            return "not distinguishable"
        return "better" if self.mean > 0 else "worse"

    def words(self) -> str:
        """Such as '+0.015 Dice (0.004 to 0.026), better'."""
        if self.interval is None or self.p is None:
            return f"{self.mean:+z.3f} Dice"
        verdict: str = self.verdict
        if verdict == "not distinguishable":
            verdict += f" with {self.seeds} seeds"
            if self.p < LEVEL:
                verdict += ", once corrected for several comparisons"
            needed = f"about {self.seeds_needed}" if self.seeds_needed else f"over {MOST_SEEDS}"
            verdict += f"; a difference like this needs {needed}"
        return f"{self.mean:+z.3f} Dice ({self.interval[0]:z.3f} to {self.interval[1]:z.3f}), {verdict}"


def differences(
    baseline: Mapping[Repeat, float], others: Mapping[str, Mapping[Repeat, float]]
) -> dict[str, Difference]:
    """Run a paired t-test of each of `others` against the baseline, with Holm's correction across them."""
    found = {
        name: _paired(baseline, scores, len(others))
        for name, scores in others.items()
        if scores.keys() & baseline.keys()
    }
    tested = {name: difference.p for name, difference in found.items() if difference.p is not None}
    corrected = dict(zip(tested, holm(list(tested.values())), strict=True))
    found = {name: each.model_copy(update={"p_holm": corrected.get(name)}) for name, each in found.items()}
    return {
        name: each if each.verdict == "not distinguishable" else each.model_copy(update={"seeds_needed": None})
        for name, each in found.items()
    }


def seeds_needed(mean: float, sd: float, seeds: int, pairs_per_seed: float, tests: int) -> int | None:
    """The least number over `seeds` with which four of five comparisons show a true difference of this mean and SD.

    The level is that of the first of Holm's steps among so many tests.
    """
    for count in range(seeds + 1, MOST_SEEDS + 1):
        pairs = count * pairs_per_seed
        quantiles = special.stdtrit(pairs - 1, 1 - LEVEL / tests / 2) + special.stdtrit(pairs - 1, _POWER)
        if abs(mean) > quantiles * sd / np.sqrt(pairs):
            return count
    return None


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's step-down adjustment: 0.01, 0.04 and 0.03 become 0.03, 0.06 and 0.06."""
    order = np.argsort(p_values)
    stepped = np.maximum.accumulate(np.asarray(p_values)[order] * np.arange(len(order), 0, -1))
    return np.minimum(stepped, 1.0)[np.argsort(order)].tolist()


def _paired(baseline: Mapping[Repeat, float], scores: Mapping[Repeat, float], tests: int) -> Difference:
    shared = [repeat for repeat in scores if repeat in baseline]
    gaps = np.array([scores[repeat] - baseline[repeat] for repeat in shared])
    mean, count, seeds = float(gaps.mean()), len(gaps), len({seed for _, seed in shared})
    if seeds < 2:
        return Difference(mean=mean, pairs=count, seeds=seeds)
    error = gaps.std(ddof=1) / np.sqrt(count)
    # Student's t from scipy.special, since importing scipy.stats would add half a second to each command.
    reach = special.stdtrit(count - 1, 1 - LEVEL / 2) * error
    p = 2 * special.stdtr(count - 1, -abs(mean) / error) if error else float(mean == 0)
    needed = seeds_needed(mean, gaps.std(ddof=1), seeds, count / seeds, tests)
    return Difference(
        mean=mean, pairs=count, seeds=seeds, interval=(mean - reach, mean + reach), p=p, seeds_needed=needed
    )
