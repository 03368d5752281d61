"""What the commands return. `--json` prints these as they are."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from segtrial.config import Fold, Frozen, Retraining, Window
from segtrial.data.scans import Finding
from segtrial.evaluation.scores import METRICS, CaseScore, Scores


class LabelResult(Frozen):
    label: int
    name: str
    metrics: dict[str, float]


class ScoreResult(Frozen):
    metrics: dict[str, float | None]
    """Means over labels of means over cases, with the counts `missed` and `both_empty`."""
    labels: tuple[LabelResult, ...]
    cases: tuple[CaseScore, ...]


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


class MethodResult(Frozen):
    """Means over the seeds and folds of one method at one label budget."""

    method: str
    labelled: int | None
    runs: int
    metrics: dict[str, float]
    steps: float
    train_seconds: float


class CompareResult(Frozen):
    run_id: str
    run_url: str
    runs: tuple[TrainResult, ...]
    methods: tuple[MethodResult, ...]
    report: Path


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


def score_fields(scores: Scores) -> dict:
    """The fields of a `ScoreResult`. Without a scored case, the metrics are None."""
    labels = [
        LabelResult(label=value, name=scores.label_names[value], metrics=means)
        for value, means in scores.by_label().items()
    ]
    return {"metrics": dict.fromkeys(METRICS) | scores.summary(), "labels": labels, "cases": scores.cases}


def summarise_methods(runs: Sequence[TrainResult], budgets: Sequence[int | None]) -> tuple[MethodResult, ...]:
    """`budgets` holds each run's requested label budget."""
    groups = defaultdict(list)
    for run, budget in zip(runs, budgets, strict=True):
        groups[budget, run.method].append(run)
    return tuple(
        MethodResult(
            method=method,
            labelled=budget,
            runs=len(group),
            metrics={
                name: float(np.mean(values))
                for name in METRICS
                if (values := [value for run in group if (value := run.metrics[name]) is not None])
            },
            steps=float(np.mean([run.steps for run in group])),
            train_seconds=float(np.mean([run.train_seconds for run in group])),
        )
        for (budget, method), group in groups.items()
    )
