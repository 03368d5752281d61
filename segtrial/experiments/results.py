"""What the commands return. `--json` prints these as they are."""

from pathlib import Path
from typing import Literal

from segtrial.config import Fold, Frozen, Retraining, Window
from segtrial.data.scans import Finding
from segtrial.errors import SegtrialError
from segtrial.evaluation.scores import ScoreResult
from segtrial.experiments.candidates import Candidate
from segtrial.experiments.statistics import Difference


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


class MethodResult(Frozen):
    """Means over the seeds and folds of one method, at one number of labelled scans and in one variant."""

    method: str
    labelled: int | None
    variant: str
    runs: int
    metrics: dict[str, float]
    steps: float
    train_seconds: float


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


class Failure(Frozen):
    run: str
    error: str


class CompareResult(Frozen):
    run_id: str
    run_url: str
    runs: tuple[TrainResult, ...]
    methods: tuple[MethodResult, ...]
    matched_by: Literal["steps", "wall time"]
    verdicts: tuple[Contrast, ...]
    warnings: tuple[str, ...]
    failures: tuple[Failure, ...]
    report: Path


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


class RetrainResult(Champion):
    decision: Literal["promoted", "rejected", "unchanged"]
    reason: str
    skipped: tuple[Finding, ...]
    challenger: TrainResult | None = None
    evidence: Evidence | None = None


class TuneResult(Frozen):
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
