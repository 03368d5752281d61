"""What a training or a validation returns, of either kind of model, and what a report needs to know of a run."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from segtrial.evaluation.scores import ScoreResult
from segtrial.registration.results import PairScores
from segtrial.settings.types import Fold, Frozen
from segtrial.storage.records import Stored, same_values
from segtrial.training.records import spent_seconds


class ValidationFacts(Frozen):
    """What a validation returns besides its scores."""

    run_id: str
    run_url: str
    left_out: int
    """Cases that were not scored because the model learned from them or from their subjects."""


class TrainingFacts(Frozen):
    """What a training returns besides its scores."""

    run_id: str
    run_url: str
    model_uri: str
    seed: int
    fold: Fold
    steps: int
    train_seconds: float


class ValidateResult(ValidationFacts, ScoreResult):
    """The scores of a segmentation model on cases that it never learned from."""

    report: Path


class RegistrationValidateResult(ValidationFacts, PairScores):
    """The scores of a registration model on pairs of scans that it never learned from."""


class TrainResult(TrainingFacts, ScoreResult):
    method: str
    labelled: int
    unlabelled: int
    validation_cases: tuple[str, ...]
    seconds: dict[str, float] = {}
    """Where the time went."""
    stages: int = 1
    variant: str = ""

    def headline(self) -> str:
        return f"{super().headline()}, after {self.steps} steps of {self.method}. The model is {self.model_uri}"


class RegistrationTrainResult(TrainingFacts, PairScores):
    scans: int
    """How many scans the model learned from."""


class Arm(NamedTuple):
    """What runs share when they differ only in fold and seed."""

    variant: str
    labelled: int | None
    method: str

    def setting(self, labelled_scans: int = 0) -> str:
        """Name the variant and the label count, such as 'all 20 labelled' if `labelled_scans` is 20."""
        count = self.labelled or (f"all {labelled_scans}" if labelled_scans else "all")
        return ", ".join(filter(None, [self.variant, f"{count} labelled"]))


class Cost(Frozen):
    epoch_seconds: float
    """The median for a whole epoch, without start-up."""
    cpu_percent: float
    """The mean during the training; 100 is one core."""
    memory_mb: float
    """The most that the training added to its process. Up to version 0.2.0, the peak of the whole process."""
    hardware: str
    threads: int | None = None
    """None in runs that were stored without it."""


class RunSummary(Stored):
    """A finished training of a segmentation model."""

    VERSION = 2
    MIGRATIONS = {1: same_values}

    arm: Arm
    result: TrainResult
    cost: Cost
    curve: tuple[tuple[float, float], ...]
    """The learning curve: training seconds, and Dice on a few held-out cases."""
    curve_cases: int = 0
    """How many those are. It is 0 if unknown."""

    def in_variant(self, variant: str) -> Self:
        """Return a copy under this variant's name, since another comparison may have trained the run.

        That may have been before negative scans were scored apart, and all runs of a comparison must be scored alike.
        """
        result = self.result.with_negative_scans_apart().model_copy(update={"variant": variant})
        return self.model_copy(update={"arm": self.arm._replace(variant=variant), "result": result})


class RegistrationSummary(Stored):
    """A finished training of a registration model."""

    VERSION = 1

    result: RegistrationTrainResult


def learning_curve(epochs: Sequence[Mapping[str, float]], start: float = 0.0) -> tuple[tuple[float, float], ...]:
    """Training seconds and Dice, from the metrics of each epoch. The first epoch began after `start` seconds."""
    elapsed = (start + seconds for seconds in itertools.accumulate(map(spent_seconds, epochs)))
    pairs = zip(elapsed, epochs, strict=True)
    return tuple((seconds, metrics["validation/dice"]) for seconds, metrics in pairs if "validation/dice" in metrics)


def run_name(arm: Arm, fold: int | str, seed: int) -> str:
    labelled = f"{arm.labelled} labelled" if arm.labelled else ""
    return ", ".join(filter(None, [arm.method, arm.variant, labelled, f"fold {fold}", f"seed {seed}"]))
