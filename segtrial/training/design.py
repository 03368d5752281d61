"""The trainings that a comparison is made of."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from segtrial.config import Comparison, Frozen, Settings
from segtrial.config_file import merge_settings, validated
from segtrial.data.plan import Plan
from segtrial.errors import InputError
from segtrial.evaluation.study import BASELINE, Arm, run_name

MAX_RUNS = 10_000
_CROSSED = ("method", "fold", "seed", "labelled", "labels", "experiment")


class Trial(Frozen):
    settings: Settings
    variant: str = ""
    plan: Plan | None = None
    """Made once for a fold and variant, so that workers of different speeds still train the same network."""
    finished: bool = False

    @property
    def arm(self) -> Arm:
        return Arm(self.variant, self.settings.labelled, self.settings.method)

    @property
    def name(self) -> str:
        return run_name(self.arm, self.settings.fold, self.settings.seed)


def expand(settings: Settings, compare: Comparison) -> list[Trial]:
    """Methods vary fastest and seeds slowest, so that an early stop leaves whole sets."""
    if settings.fold == "all" and not compare.folds:
        raise InputError("A comparison needs held-out cases, and --fold all leaves none. Give --folds.")
    variants = {name: _varied(settings, name, changes or {}) for name, changes in (compare.variants or {}).items()}
    crossed = itertools.product(compare.labelled or [settings.labelled], compare.methods)
    arms = list(dict.fromkeys([*crossed, *[(None, BASELINE)] * compare.ceiling]))
    seeds, folds = range(settings.seed, settings.seed + compare.seeds), dict.fromkeys(compare.folds or [settings.fold])
    if (count := len(seeds) * len(folds) * max(1, len(variants)) * len(arms)) > MAX_RUNS:
        raise InputError(f"This comparison has {count:,} runs; the limit is {MAX_RUNS:,}. Cross fewer things.")
    if len({bool(each.steps) for each in variants.values()}) > 1:
        raise InputError("Some variants have a budget of steps and some of minutes. Give all the same kind.")
    trials = []
    for seed, fold, (name, base), (labelled, method) in itertools.product(
        seeds, folds, (variants or {"": settings}).items(), arms
    ):
        values = dict(base) | {"seed": seed, "fold": fold, "labelled": labelled, "method": method}
        trials.append(Trial(settings=validated(Settings, values, "the comparison"), variant=name))
    return trials


def caveats(trials: Sequence[Trial]) -> Iterator[str]:
    """What makes a variant's verdict mean less than it seems to."""
    first = trials[0].settings
    for name, own in {trial.variant: trial.settings for trial in trials}.items():
        if (own.steps, own.minutes) != (first.steps, first.minutes):
            yield f"The variant '{name}' has a budget of its own, so only the methods within it are matched."
        if own.window != first.window:
            yield f"The variant '{name}' has scan windows of its own, which change the score and not the model."


def _varied(settings: Settings, name: str, changes: dict[str, Any]) -> Settings:
    if crossed := [key for key in _CROSSED if key in changes]:
        raise InputError(f"The variant '{name}' sets {crossed[0]}, which its runs must share with the other variants'.")
    return validated(Settings, merge_settings(settings.model_dump(mode="json"), changes), f"the variant '{name}'")
