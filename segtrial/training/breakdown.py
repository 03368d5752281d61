"""Where a run's time went, and the setting that would save most."""

from collections.abc import Mapping, Sequence

from segtrial.training.checkpoint import Epoch

_REMEDIES = {
    "reading": "It is cached, so the next run skips it; a coarser spacing shortens it.",
    "waiting": "Input is late. Add cores, lower augment.spatial_share, or put the workspace on a local disk.",
    "computing": "That is as it should be; steps or minutes set it.",
    "validating": "Lower window.overlap, or let `segtrial tune` find faster windows.",
    "logging": "Raise epoch_steps, or put the workspace on a faster disk.",
    "starting": "That is the cost of building the network, and the same for any budget.",
}


def breakdown(stages: Mapping[str, float], epochs: Sequence[Epoch]) -> dict[str, float]:
    """Seconds by kind of work, from those of the stages and the epochs' own."""

    def total(key: str) -> float:
        return sum(epoch.metrics.get(key, 0.0) for epoch in epochs)

    trained, watched = total("epoch/seconds"), total("validation/seconds")
    waited, saved = total("epoch/input_wait_seconds"), total("epoch/logging_seconds")
    return {
        "reading": stages.get("check", 0.0) + stages.get("prepare", 0.0),
        "starting": max(0.0, stages.get("train", 0.0) - trained - watched),
        "waiting": waited,
        "computing": trained - waited - saved,
        "validating": watched + stages.get("validate", 0.0),
        "logging": saved + stages.get("register", 0.0),
    }


def bottleneck(seconds: Mapping[str, float]) -> str:
    most = max(seconds, key=seconds.__getitem__)
    parts = ", ".join(f"{name} {value:.1f}" for name, value in seconds.items())
    return f"Seconds: {parts}. Most went on {most}. {_REMEDIES[most]}"
