"""What a semi-supervised method guessed for its unlabelled patches, which shows why it helps or fails."""

from collections.abc import Mapping

from segtrial.networks.runtime import tf

_EVERY = (slice(None), *[slice(None, None, 2)] * 3)
"""An eighth of the voxels tells as much as all."""


@tf.function(jit_compile=True, autograph=False)
def tally(guess: tf.Tensor, logits: tf.Tensor, target: tf.Tensor, classes: tf.Tensor) -> dict[str, tf.Tensor]:
    """Shares of the voxels, which add up over steps.

    `guess` holds probabilities for unlabelled patches, `logits` are the student's where `target` was guessed,
    and `classes` are the labelled patches' true ones.
    """
    guess, ours, theirs = guess[_EVERY], tf.argmax(logits[_EVERY], -1), tf.argmax(target[_EVERY], -1)
    found = tf.argmax(guess, -1) > 0
    voxels = {
        "found": found,
        "confidence": tf.where(found, tf.reduce_max(guess, -1), 0.0),
        "agreed": (ours == theirs) & (ours > 0),
        "disputed": ours != theirs,
        "true": classes[_EVERY] > 0,
    }
    return {name: tf.reduce_mean(tf.cast(values, tf.float32)) for name, values in voxels.items()}


def guess_metrics(totals: Mapping[str, float], steps: int) -> dict[str, float]:
    """An epoch's metrics from its summed tallies. Those of the foreground are left out while there is none."""
    if not totals:
        return {}
    metrics = {"foreground_share": totals["found"] / steps, "labelled_foreground_share": totals["true"] / steps}
    if totals["found"]:
        metrics["confidence"] = totals["confidence"] / totals["found"]
    if claimed := totals["agreed"] + totals["disputed"]:
        metrics["agreement"] = totals["agreed"] / claimed
    return {f"guess/{name}": value for name, value in metrics.items()}
