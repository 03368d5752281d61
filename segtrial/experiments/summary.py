"""What a report needs to know of a run and of a comparison."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from segtrial.config import Frozen
from segtrial.evaluation.scores import mean_metrics
from segtrial.experiments.results import CompareResult, Contrast, Failure, MethodResult, TrainResult
from segtrial.experiments.statistics import Repeat, differences
from segtrial.storage import Stored

SUMMARY_FILE = "study.json"
"""Where a `ComparisonSummary` is kept, in its folder and in MLflow."""


class Arm(NamedTuple):
    """What runs share when they differ only in fold and seed."""

    variant: str
    labelled: int | None
    method: str

    def setting(self, labelled_scans: int = 0) -> str:
        """If the number of labelled scans is given, it is shown where all were used."""
        count = self.labelled or (f"all {labelled_scans}" if labelled_scans else "all")
        return ", ".join(filter(None, [self.variant, f"{count} labelled"]))


class Cost(Frozen):
    epoch_seconds: float
    """The median."""
    cpu_percent: float
    """The mean; 100 is one core."""
    memory_mb: float
    """The peak of the run's process."""
    hardware: str


class RunSummary(Stored):
    """A finished run."""

    VERSION = 1

    arm: Arm
    result: TrainResult
    cost: Cost
    curve: tuple[tuple[float, float], ...]
    """The learning curve: training seconds, and Dice on a few held-out cases."""
    curve_cases: int = 0
    """How many those are. It is 0 if unknown."""

    def in_variant(self, variant: str) -> Self:
        """A run may be reused by a comparison that has another name for its settings."""
        result = self.result.model_copy(update={"variant": variant})
        return self.model_copy(update={"arm": self.arm._replace(variant=variant), "result": result})


class Picture(Frozen):
    caption: str
    png_base64: str


def _with_methods_described(old: dict[str, Any]) -> dict[str, Any]:
    titles = {"mean-teacher": "Mean Teacher", "mixmatch": "MixMatch"}
    runs = old.pop("entries")
    titles = {method: titles.get(method, method.capitalize()) for *_, method in (run["arm"] for run in runs)}
    return old | {"runs": runs, "baseline": "supervised", "titles": titles}


class ComparisonSummary(Stored):
    """All that the report shows. MLflow keeps it, so the report can be rebuilt without the data or any plug-in."""

    VERSION = 2
    MIGRATIONS = {1: _with_methods_described}

    title: str
    command: str
    settings: str
    """YAML that `-c` accepts."""
    matched_by: Literal["steps", "wall time"]
    variants: tuple[str, ...]
    """In the user's order, failed ones too. The first is what the others are measured by."""
    caveats: tuple[str, ...]
    baseline: str
    """The method that the others are measured against."""
    titles: dict[str, str]
    """Each method's name in the report."""
    runs: tuple[RunSummary, ...]
    failures: tuple[Failure, ...] = ()
    pictures: tuple[Picture, ...] = ()

    def result(self, run_id: str, run_url: str, report: Path) -> CompareResult:
        return CompareResult(
            run_id=run_id,
            run_url=run_url,
            runs=tuple(run.result for run in self.runs),
            methods=tuple(self.methods()),
            matched_by=self.matched_by,
            verdicts=tuple(self.contrasts()),
            warnings=tuple(self.warnings()),
            failures=self.failures,
            report=report,
        )

    def arms(self) -> dict[Arm, list[RunSummary]]:
        grouped = defaultdict(list)
        for run in self.runs:
            grouped[run.arm].append(run)
        order = sorted(grouped, key=lambda arm: (self.variants.index(arm.variant), arm.labelled or np.inf))
        return {arm: grouped[arm] for arm in order}

    def methods(self) -> list[MethodResult]:
        return [
            MethodResult(
                **arm._asdict(),
                runs=len(runs),
                metrics=mean_metrics([run.result.metrics for run in runs]),
                steps=float(np.mean([run.result.steps for run in runs])),
                train_seconds=float(np.mean([run.result.train_seconds for run in runs])),
                labelled_scans=labelled_scans(runs),
                cases=len(by_case := mean_by_case(case_dice(runs))),
                dice_sd_runs=deviation(list(_dice_by_repeat(runs).values())),
                dice_sd_cases=deviation(by_case),
            )
            for arm, runs in self.arms().items()
        ]

    def contrasts(self) -> list[Contrast]:
        """Methods against the baseline, then variants against the first. Holm's correction spans each such set."""
        dice = {arm: _dice_by_repeat(runs) for arm, runs in self.arms().items()}
        return [
            *(found for arm in dice if arm.method == self.baseline for found in self._against(arm, "method", dice)),
            *(
                found
                for arm in dice
                if arm.variant == self.variants[0]
                for found in self._against(arm, "variant", dice)
            ),
        ]

    def warnings(self) -> list[str]:
        """Each once, with the runs that it concerns."""
        concerned = defaultdict(list)
        for run in self.runs:
            for warning in run.result.warnings:
                concerned[warning].append(run_name(run.arm, run.result.fold, run.result.seed))
        named = {
            text: "All runs" if len(names) == len(self.runs) else "; ".join(names) for text, names in concerned.items()
        }
        warnings = list(self.caveats)
        machines = sorted({run.cost.hardware for run in self.runs})
        if self.matched_by == "wall time" and len(machines) > 1:
            warnings.append(
                f"The runs had equal minutes, but unequal hardware: {'; '.join(machines)}. "
                "Use a new workspace, or --steps."
            )
        return warnings + [f"{who}: {text}" for text, who in named.items()]

    def _against(
        self, baseline: Arm, field: Literal["method", "variant"], dice: dict[Arm, dict[Repeat, float]]
    ) -> Iterator[Contrast]:
        """The arms that differ from `baseline` in `field` alone."""
        own = getattr(baseline, field)
        rivals = {
            getattr(arm, field): arm for arm in dice if arm != baseline and arm._replace(**{field: own}) == baseline
        }
        for name, difference in differences(dice[baseline], {name: dice[arm] for name, arm in rivals.items()}).items():
            arm = rivals[name]
            subject = self.titles[arm.method] if field == "method" else f"{name} against {own}, {arm.method}"
            yield Contrast(
                **arm._asdict(),
                against=own,
                varies=field,
                difference=difference,
                verdict=difference.verdict,
                text=f"{subject}: {difference.words()}",
                labelled_scans=labelled_scans(self.arms()[arm]),
            )


def learning_curve(epochs: Sequence[Mapping[str, float]], start: float = 0.0) -> tuple[tuple[float, float], ...]:
    """Training seconds and Dice, from the metrics of each epoch. The first epoch began after `start` seconds."""
    elapsed = (start + seconds for seconds in itertools.accumulate(metrics["epoch/seconds"] for metrics in epochs))
    pairs = zip(elapsed, epochs, strict=True)
    return tuple((seconds, metrics["validation/dice"]) for seconds, metrics in pairs if "validation/dice" in metrics)


def case_dice(runs: Sequence[RunSummary]) -> dict[tuple[str, int], float]:
    """The mean over labels, by case and seed."""
    found = defaultdict(list)
    for run in runs:
        for row in run.result.cases:
            found[row.case, run.result.seed].append(row.dice)
    return {key: float(np.mean(values)) for key, values in found.items()}


def mean_by_case(values: Mapping[tuple[str, int], float]) -> list[float]:
    """From values by case and seed, each case's mean over its seeds."""
    found = defaultdict(list)
    for (case, _), value in sorted(values.items()):
        found[case].append(value)
    return [float(np.mean(each)) for each in found.values()]


def labelled_scans(runs: Sequence[RunSummary]) -> int:
    return round(np.mean([run.result.labelled for run in runs]))


def deviation(values: Sequence[float]) -> float | None:
    """The sample's standard deviation, which one value does not have."""
    return float(np.std(values, ddof=1)) if len(values) > 1 else None


def run_name(arm: Arm, fold: int | str, seed: int) -> str:
    labelled = f"{arm.labelled} labelled" if arm.labelled else ""
    return ", ".join(filter(None, [arm.method, arm.variant, labelled, f"fold {fold}", f"seed {seed}"]))


def _dice_by_repeat(runs: Sequence[RunSummary]) -> dict[Repeat, float]:
    results = [run.result for run in runs]
    return {(run.fold, run.seed): dice for run in results if (dice := run.metrics["dice"]) is not None}
