"""What `compare` returns. `--json` prints it as it is."""

from pathlib import Path
from typing import Literal

from segtrial.comparison.statistics import Difference
from segtrial.errors import SegtrialError
from segtrial.evaluation.intervals import Interval
from segtrial.evaluation.lesions import Detection
from segtrial.runs.results import TrainResult
from segtrial.settings.types import Frozen
from segtrial.storage.tables import Records, Tabular


class MethodResult(Frozen):
    """Means over the seeds and folds of one method, at one number of labelled scans and in one variant."""

    method: str
    labelled: int | None
    variant: str
    runs: int
    metrics: dict[str, float | None]
    """The lesion figures are no means, but come from the counts of all runs together."""
    steps: float
    train_seconds: float
    labelled_scans: int = 0
    """Their number, also when `labelled` is empty because all were used. Over folds, the rounded mean."""
    cases: int = 0
    """The held-out cases of all folds."""
    dice_sd_runs: float | None = None
    dice_sd_cases: float | None = None
    """Standard deviations: of the runs' Dice, and of the cases' Dice after averaging over labels and seeds."""
    lesions: dict[str, Detection] = {}
    """By the name of each label that is a lesion in any run of the comparison, the counts of all runs together."""
    unlabelled_scans: int = 0
    intervals: dict[str, Interval | None] = {}
    """For each metric, the 95% interval over subjects of its mean over the cases of all folds."""


class Contrast(Frozen):
    """A method against supervised training, or a variant against the first variant."""

    method: str
    labelled: int | None
    variant: str
    against: str
    varies: Literal["method", "variant"] = "method"
    """Whether `against` names a method or a variant."""
    difference: Difference
    verdict: str
    text: str
    labelled_scans: int = 0


class Failure(Frozen):
    run: str
    error: str


class CompareResult(Tabular):
    run_id: str
    run_url: str
    runs: tuple[TrainResult, ...]
    methods: tuple[MethodResult, ...]
    matched_by: Literal["steps", "wall time"]
    verdicts: tuple[Contrast, ...]
    warnings: tuple[str, ...]
    failures: tuple[Failure, ...]
    report: Path

    def headline(self) -> str:
        return "\n".join([f"{len(self.runs)} run(s), reported in {self.report}", *(v.text for v in self.verdicts)])

    def tables(self) -> dict[str, Records]:
        arm = {"method", "variant", "labelled", "fold", "seed"}
        return {
            "methods": [
                each.model_dump(exclude={"metrics", "lesions", "intervals"}) | each.metrics for each in self.methods
            ],
            "runs": [
                run.model_dump(include=arm | {"steps", "train_seconds", "model_uri", "run_id"}) | run.metrics
                for run in self.runs
            ],
            "cases": [run.model_dump(include=arm) | dict(row) for run in self.runs for row in run.tables()["cases"]],
            "verdicts": [each.model_dump(exclude={"difference"}) | dict(each.difference) for each in self.verdicts],
        }


class RunsFailed(SegtrialError):
    """Some runs of a comparison failed. `result` holds the others, and the report."""

    def __init__(self, result: CompareResult) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        lines = [f"{failure.run}: {failure.error}" for failure in self.result.failures]
        return "\n  ".join([f"{len(lines)} run(s) failed; the same command tries them again.", *lines])
