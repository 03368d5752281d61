"""What a report needs to know of a run and of a comparison."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from segtrial.comparison.results import CompareResult, Contrast, Failure, MethodResult
from segtrial.comparison.statistics import Repeat, differences
from segtrial.evaluation.lesions import Detection, rates_over_labels
from segtrial.evaluation.methods_text import MethodsText
from segtrial.evaluation.scores import CaseScore, intervals, mean_by_case_and_label, mean_metrics
from segtrial.evaluation.suspicions import few_cases_warning
from segtrial.runs.results import Arm, RunSummary, run_name
from segtrial.settings.types import Frozen
from segtrial.storage.records import Stored, same_values

SUMMARY_FILE = "study.json"
"""Where a `ComparisonSummary` is kept, in its folder and in MLflow."""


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

    VERSION = 3
    MIGRATIONS = {1: _with_methods_described, 2: same_values}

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
    overview: Picture | None = None
    methods_text: MethodsText | None = None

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
        lesions = {name for run in self.runs for name in run.result.lesions()}
        return [
            MethodResult(
                **arm._asdict(),
                runs=len(runs),
                metrics={**mean_metrics([run.result.metrics for run in runs]), **_lesion_rates(runs, lesions)},
                lesions={name: counts for name, counts in _detections(runs).items() if name in lesions},
                steps=float(np.mean([run.result.steps for run in runs])),
                train_seconds=float(np.mean([run.result.train_seconds for run in runs])),
                labelled_scans=labelled_scans(runs),
                cases=len(by_case := mean_by_case(case_dice(runs))),
                dice_sd_runs=deviation(list(_dice_by_repeat(runs).values())),
                dice_sd_cases=deviation(by_case),
                unlabelled_scans=round(np.mean([run.result.unlabelled for run in runs])),
                intervals=intervals(case_means(runs)),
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

    def leading_contrasts(self) -> list[Contrast]:
        """Those of the methods in the first variant, with the fewest labelled scans."""
        methods = [each for each in self.contrasts() if each.varies == "method"]
        return [each for each in methods if (each.variant, each.labelled) == (methods[0].variant, methods[0].labelled)]

    def warnings(self) -> list[str]:
        """List each warning once, with the runs that it concerns."""
        concerned = defaultdict(list)
        for run in self.runs:
            # With several folds, the cases of all of them count.
            too_few = few_cases_warning(len(run.result.validation_cases))
            for warning in (each for each in run.result.warnings if each not in too_few):
                concerned[warning].append(run_name(run.arm, run.result.fold, run.result.seed))
        named = {
            text: "All runs" if len(names) == len(self.runs) else "; ".join(names) for text, names in concerned.items()
        }
        scored = {case for run in self.runs for case in run.result.validation_cases}
        warnings = [*self.caveats, *few_cases_warning(len(scored))]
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
        """Compare `baseline` with each arm that differs from it only in `field`."""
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


def case_dice(runs: Sequence[RunSummary]) -> dict[tuple[str, int], float]:
    """The mean over labels, by case and seed."""
    found = defaultdict(list)
    for run in runs:
        for row in run.result.cases:
            if row.dice is not None:
                found[row.case, run.result.seed].append(row.dice)
    return {key: float(np.mean(values)) for key, values in found.items()}


def case_means(runs: Sequence[RunSummary]) -> list[CaseScore]:
    """A row for each case and label, with its means over the seeds."""
    return mean_by_case_and_label(row for run in runs for row in run.result.cases)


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


def _detections(runs: Sequence[RunSummary]) -> dict[str, Detection]:
    """By each label's name, the counts of the runs that have them, together."""
    found = defaultdict(list)
    for label in (label for run in runs for label in run.result.labels):
        if label.detection:
            found[label.name].append(label.detection)
    return {name: Detection.pooled(parts) for name, parts in found.items()}


def _lesion_rates(runs: Sequence[RunSummary], lesions: set[str]) -> dict[str, float | None]:
    """The lesion figures of the labels named in `lesions`, or of all labels if it is empty."""
    pooled = [counts for name, counts in _detections(runs).items() if name in lesions or not lesions]
    return rates_over_labels(pooled, max((counts.scans for counts in pooled), default=0))


def _dice_by_repeat(runs: Sequence[RunSummary]) -> dict[Repeat, float]:
    results = [run.result for run in runs]
    return {(run.fold, run.seed): dice for run in results if (dice := run.metrics["dice"]) is not None}
