"""A run's result, from what its stages returned."""

import statistics
from collections.abc import Mapping

from segtrial.evaluation.scores import Scores, score_fields
from segtrial.experiments.breakdown import breakdown
from segtrial.experiments.results import TrainResult
from segtrial.experiments.summary import Arm, Cost, RunSummary, learning_curve
from segtrial.training.recipe import unlabelled_pool
from segtrial.training.records import TrainedRun


def train_result(
    trained: TrainedRun, scores: Scores, stage_seconds: Mapping[str, float], run_id: str, run_url: str, model_uri: str
) -> TrainResult:
    settings, split = trained.prepared.recipe.settings, trained.prepared.data.split
    return TrainResult(
        **score_fields(scores),
        run_id=run_id,
        run_url=run_url,
        model_uri=model_uri,
        method=settings.method,
        seed=settings.seed,
        fold=settings.fold,
        labelled=len(split.labelled + split.tuning),
        unlabelled=len(unlabelled_pool(split, settings)),
        steps=trained.steps,
        train_seconds=trained.train_seconds,
        validation_cases=scores.scored_cases,
        seconds=breakdown(stage_seconds, trained.epochs, trained.locating_seconds),
        stages=len(trained.prepared.recipe.card.stages),
    )


def run_summary(
    arm: Arm, trained: TrainedRun, result: TrainResult, cpu_percent: float, memory_mb: float, hardware: str
) -> RunSummary:
    epochs = [epoch.metrics for epoch in trained.epochs]
    epoch_seconds = statistics.median(metrics["epoch/seconds"] for metrics in epochs)
    cost = Cost(epoch_seconds=epoch_seconds, cpu_percent=cpu_percent, memory_mb=memory_mb, hardware=hardware)
    curve = learning_curve(epochs, trained.locating_seconds)
    cases = int(max(metrics.get("validation/cases", 0) for metrics in epochs))
    return RunSummary(arm=arm, result=result, cost=cost, curve=curve, curve_cases=cases)
