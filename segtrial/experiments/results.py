"""What the commands return. `--json` prints these as they are."""

from pathlib import Path
from typing import Literal

from segtrial.config import Fold, Frozen, Retraining, Window
from segtrial.data.findings import Finding
from segtrial.errors import SegtrialError
from segtrial.evaluation.scores import ScoreResult
from segtrial.experiments.candidates import Candidate
from segtrial.experiments.statistics import Difference
from segtrial.inference.predictions import Predictions
from segtrial.tabular import Records, Tabular


class ValidateResult(ScoreResult):
    run_id: str
    run_url: str
    left_out: int
    """Labelled cases that were not scored because the model learned from them or from their subjects."""


class TrainResult(ScoreResult):
    run_id: str
    run_url: str
    model_uri: str
    method: str
    seed: int
    fold: Fold
    labelled: int
    unlabelled: int
    steps: int
    train_seconds: float
    validation_cases: tuple[str, ...]
    seconds: dict[str, float] = {}
    """Where the time went."""
    stages: int = 1
    variant: str = ""

    def headline(self) -> str:
        return f"{super().headline()}, after {self.steps} steps of {self.method}. The model is {self.model_uri}"


class MethodResult(Frozen):
    """Means over the seeds and folds of one method, at one number of labelled scans and in one variant."""

    method: str
    labelled: int | None
    variant: str
    runs: int
    metrics: dict[str, float]
    steps: float
    train_seconds: float
    labelled_scans: int = 0
    """Their number, also when `labelled` is empty because all were used. Over folds, the rounded mean."""
    cases: int = 0
    """The held-out cases of all folds."""
    dice_sd_runs: float | None = None
    dice_sd_cases: float | None = None
    """Standard deviations: of the runs' Dice, and of the cases' Dice after averaging over labels and seeds."""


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
            "methods": [each.model_dump(exclude={"metrics"}) | each.metrics for each in self.methods],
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


class Evidence(Frozen):
    """What the retraining gate saw and decided."""

    decision: Literal["promoted", "rejected"]
    reason: str
    version: str
    cases: tuple[str, ...]
    left_out: int
    """Held-out cases that one of the models, or an ancestor, had learned from."""
    window: Window
    challenger_dice: dict[int, float]
    champion_dice: dict[int, float] | None
    rules: Retraining


class Champion(Frozen):
    champion_uri: str | None
    champion_version: str | None


class RetrainResult(Champion, Tabular):
    decision: Literal["promoted", "rejected", "unchanged"]
    reason: str
    skipped: tuple[Finding, ...]
    challenger: TrainResult | None = None
    evidence: Evidence | None = None
    incoming: Predictions | None = None
    """The masks that the champion drew for new scans in `retrain.incoming`."""

    def headline(self) -> str:
        return f"{self.decision}. {self.reason}"

    def tables(self) -> dict[str, Records]:
        new = self.evidence.challenger_dice if self.evidence else {}
        old = (self.evidence and self.evidence.champion_dice) or {}
        return {"labels": [{"label": value, "challenger": new[value], "champion": old.get(value)} for value in new]}


class TuneResult(Tabular):
    run_id: str
    run_url: str
    validation_cases: tuple[str, ...]
    left_out: int
    candidates: tuple[Candidate, ...]
    """The first is the model's own."""
    recommended: Candidate
    settings: Path
    """The recommendation as a file that `-c` accepts."""
    warnings: tuple[str, ...]

    def headline(self) -> str:
        return f"Recommended: {self.recommended.name}, saved as {self.settings}"

    def tables(self) -> dict[str, Records]:
        return {"candidates": [each.model_dump() for each in self.candidates]}
