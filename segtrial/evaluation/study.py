"""All that a comparison's report shows, as one record that MLflow keeps."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from segtrial.config import Frozen
from segtrial.evaluation.results import CompareResult, Contrast, Failure, MethodResult, TrainResult
from segtrial.evaluation.scores import METRICS
from segtrial.evaluation.statistics import Repeat, differences
from segtrial.workspace import Stored

BASELINE = "supervised"
_TITLES = {"mean-teacher": "Mean Teacher", "mixmatch": "MixMatch"}


class Arm(NamedTuple):
    """What runs share when they differ only in fold and seed."""

    variant: str
    labelled: int | None
    method: str

    def setting(self) -> str:
        return ", ".join(filter(None, [self.variant, f"{self.labelled or 'all'} labelled"]))


class Cost(Frozen):
    epoch_seconds: float
    """The median."""
    cpu_percent: float
    """The mean; 100 is one core."""
    memory_mb: float
    """The peak of the run's process."""
    hardware: str


class Entry(Frozen):
    arm: Arm
    result: TrainResult
    cost: Cost
    curve: tuple[tuple[float, float], ...]
    """Training seconds, and Dice on the periodic validation's cases."""


class Picture(Frozen):
    caption: str
    png_base64: str


class Study(Stored):
    title: str
    command: str
    settings: str
    """YAML that `-c` accepts."""
    matched_by: Literal["steps", "wall time"]
    variants: tuple[str, ...]
    """In the user's order, failed ones too. The first is what the others are measured by."""
    caveats: tuple[str, ...]
    entries: tuple[Entry, ...]
    failures: tuple[Failure, ...] = ()
    pictures: tuple[Picture, ...] = ()

    def result(self, run_id: str, run_url: str, report: Path) -> CompareResult:
        return CompareResult(
            run_id=run_id,
            run_url=run_url,
            runs=tuple(entry.result for entry in self.entries),
            methods=tuple(self.methods()),
            matched_by=self.matched_by,
            verdicts=tuple(self.contrasts()),
            warnings=tuple(self.warnings()),
            failures=self.failures,
            report=report,
        )

    def arms(self) -> dict[Arm, list[Entry]]:
        grouped = defaultdict(list)
        for entry in self.entries:
            grouped[entry.arm].append(entry)
        order = sorted(grouped, key=lambda arm: (self.variants.index(arm.variant), arm.labelled or np.inf))
        return {arm: grouped[arm] for arm in order}

    def methods(self) -> list[MethodResult]:
        return [
            MethodResult(
                **arm._asdict(),
                runs=len(entries),
                metrics=mean_metrics([entry.result.metrics for entry in entries]),
                steps=float(np.mean([entry.result.steps for entry in entries])),
                train_seconds=float(np.mean([entry.result.train_seconds for entry in entries])),
            )
            for arm, entries in self.arms().items()
        ]

    def contrasts(self) -> list[Contrast]:
        """Methods against supervised, then variants against the first. Holm's families share a baseline."""
        dice = {arm: _dice_by_repeat(entries) for arm, entries in self.arms().items()}
        return [
            *(found for arm in dice if arm.method == BASELINE for found in _against(arm, "method", dice)),
            *(found for arm in dice if arm.variant == self.variants[0] for found in _against(arm, "variant", dice)),
        ]

    def warnings(self) -> list[str]:
        """Each once, with the runs that it concerns."""
        runs = defaultdict(list)
        for entry in self.entries:
            for warning in entry.result.warnings:
                runs[warning].append(run_name(entry.arm, entry.result.fold, entry.result.seed))
        named = {
            text: "All runs" if len(names) == len(self.entries) else "; ".join(names) for text, names in runs.items()
        }
        machines = sorted({entry.cost.hardware for entry in self.entries}) if self.matched_by == "wall time" else []
        unequal = (
            f"The runs had equal minutes, but unequal hardware: {'; '.join(machines)}. Use a new workspace, or --steps."
        )
        return [*self.caveats, *[unequal] * (len(machines) > 1), *(f"{who}: {text}" for text, who in named.items())]


def method_title(method: str) -> str:
    return _TITLES.get(method, method.capitalize())


def run_name(arm: Arm, fold: int | str, seed: int) -> str:
    labelled = f"{arm.labelled} labelled" if arm.labelled else ""
    return ", ".join(filter(None, [arm.method, arm.variant, labelled, f"fold {fold}", f"seed {seed}"]))


def mean_metrics(rows: Sequence[dict]) -> dict[str, float]:
    known = {name: [row[name] for row in rows if row.get(name) is not None] for name in METRICS}
    return {name: float(np.mean(values)) for name, values in known.items() if values}


def _dice_by_repeat(entries: Sequence[Entry]) -> dict[Repeat, float]:
    results = [entry.result for entry in entries]
    return {(run.fold, run.seed): dice for run in results if (dice := run.metrics["dice"]) is not None}


def _against(baseline: Arm, field: str, dice: dict[Arm, dict[Repeat, float]]) -> Iterator[Contrast]:
    """The arms that differ from `baseline` in `field` alone."""
    own = getattr(baseline, field)
    rivals = {getattr(arm, field): arm for arm in dice if arm != baseline and arm._replace(**{field: own}) == baseline}
    for name, difference in differences(dice[baseline], {name: dice[arm] for name, arm in rivals.items()}).items():
        arm = rivals[name]
        subject = method_title(arm.method) if field == "method" else f"{name} against {own}, {arm.method}"
        yield Contrast(
            **arm._asdict(),
            against=own,
            difference=difference,
            verdict=difference.verdict,
            text=f"{subject}: {difference.words()}",
        )
