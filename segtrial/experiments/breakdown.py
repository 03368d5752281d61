"""Where a run's time went, and the setting that would save most."""

from collections.abc import Mapping, Sequence

from segtrial.training.records import Epoch

_REMEDIES = {
    "reading": "The result is cached, so the next run skips this. A coarser spacing shortens it.",
    "waiting": "Patches arrive too slowly. Add cores, lower augment.spatial_share, or use a local disk.",
    "computing": "This is the training itself, whose length --steps or --minutes sets.",
    "validating": "Lower window.overlap, or let `segtrial tune` find faster windows.",
    "logging": "Raise epoch_steps, or put the workspace on a faster disk.",
    "starting": "This is the time to build the network, which is the same for any budget.",
}


def breakdown(stages: Mapping[str, float], epochs: Sequence[Epoch], locating_seconds: float = 0.0) -> dict[str, float]:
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
