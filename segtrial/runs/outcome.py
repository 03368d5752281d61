"""A run's result and where its time went, from what its stages returned."""

from collections.abc import Mapping, Sequence

import numpy as np

from segtrial.evaluation.scores import Scores, score_fields
from segtrial.runs.results import Arm, Cost, RunSummary, TrainResult, learning_curve
from segtrial.settings import Settings
from segtrial.system.machine import usable_cores
from segtrial.training.cases import unlabelled_pool
from segtrial.training.records import Epoch, TrainedRun

_REMEDIES = {
    "reading": "The result is cached, so the next run skips this. A coarser spacing shortens it.",
    "waiting": "Patches arrive too slowly. Add cores, lower augment.spatial_share, or use a local disk.",
    "computing": "This is the training itself, whose length --steps or --minutes sets.",
    "validating": "Lower window.overlap, or let `segtrial tune` find faster windows.",
    "logging": "Raise epoch_steps, or put the workspace on a faster disk.",
    "starting": "This is the time to build and compile the network, which is the same for any budget.",
}


def train_result(
    trained: TrainedRun, scores: Scores, stage_seconds: Mapping[str, float], run_id: str, run_url: str, model_uri: str
) -> TrainResult:
    recipe, split = trained.prepared.recipe, trained.prepared.data.split
    return TrainResult(
        **score_fields(scores),
        run_id=run_id,
        run_url=run_url,
        model_uri=model_uri,
        method=recipe.method,
        seed=recipe.request.seed,
        fold=recipe.request.fold,
        labelled=len(split.labelled + split.tuning),
        unlabelled=len(unlabelled_pool(split, recipe.method)),
        steps=trained.steps,
        train_seconds=trained.train_seconds,
        validation_cases=scores.scored_cases,
        seconds=seconds_by_activity(stage_seconds, trained.epochs, trained.locating_seconds),
        stages=len(trained.prepared.card.stages),
    )


def run_summary(
    arm: Arm, trained: TrainedRun, result: TrainResult, cpu_percent: float, memory_mb: float, hardware: str
) -> RunSummary:
    epochs = [epoch.metrics for epoch in trained.epochs]
    cost = Cost(
        epoch_seconds=_epoch_seconds(trained.epochs, trained.prepared.recipe.request),
        cpu_percent=cpu_percent,
        memory_mb=memory_mb,
        hardware=hardware,
        threads=usable_cores(),
    )
    curve = learning_curve(epochs, trained.locating_seconds - trained.refining_seconds)
    cases = int(max(metrics.get("validation/cases", 0) for metrics in epochs))
    return RunSummary(arm=arm, result=result, cost=cost, curve=curve, curve_cases=cases)


def _epoch_seconds(epochs: Sequence[Epoch], request: Settings) -> float:
    """The time of a whole epoch at the median step's pace. The budget and some methods cut epochs short."""
    steps = np.diff([0, *(epoch.step for epoch in epochs)])
    paces = np.divide([epoch.metrics["epoch/seconds"] for epoch in epochs], steps)
    return float(np.median(np.repeat(paces, steps))) * min(request.epoch_steps, request.steps or request.epoch_steps)


def seconds_by_activity(
    stages: Mapping[str, float], epochs: Sequence[Epoch], locating_seconds: float = 0.0
) -> dict[str, float]:
    """Seconds by kind of work, from the seconds of each stage and the metrics of each epoch."""

    def total(key: str) -> float:
        return sum(epoch.metrics.get(key, 0.0) for epoch in epochs)

    trained, curve = locating_seconds + total("epoch/seconds"), total("validation/seconds")
    waited, saved = total("epoch/input_wait_seconds"), total("epoch/logging_seconds")
    return {
        "reading": stages.get("check", 0.0) + stages.get("prepare", 0.0),
        "starting": max(0.0, stages.get("train", 0.0) - trained - curve),
        "waiting": waited,
        "computing": trained - waited - saved,
        "validating": curve + stages.get("validate", 0.0),
        "logging": saved + stages.get("register", 0.0),
    }


def bottleneck(seconds: Mapping[str, float]) -> str:
    most = max(seconds, key=seconds.__getitem__)
    parts = ", ".join(f"{name} {value:.1f}" for name, value in seconds.items())
    return f"Seconds: {parts}. Most went on {most}. {_REMEDIES[most]}"
