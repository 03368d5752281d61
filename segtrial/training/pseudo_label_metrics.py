"""Figures on a semi-supervised method's pseudo-labels, which show why it helps or fails."""

from collections.abc import Iterable, Mapping

from segtrial.data.labels import UNKNOWN_CLASS, Label
from segtrial.networks.runtime import fused, tf

_SUBSAMPLE = (slice(None), *[slice(None, None, 2)] * 3)
"""An eighth of the voxels tells as much as all."""


@fused
def pseudo_label_fractions(
    pseudo: tf.Tensor, logits: tf.Tensor, target: tf.Tensor, classes: tf.Tensor, undrawn: tf.Tensor | None = None
) -> dict[str, tf.Tensor]:
    """Measure pseudo-labels and true labels as fractions of the voxels, which can be averaged over steps.

    `pseudo` holds the teacher's probabilities for unlabelled patches, `logits` are the student's, and `target` is what
    the student should have given. `classes` are the labelled patches' true ones, and `undrawn` is as in `Group`.
    """
    pseudo, ours, theirs = pseudo[_SUBSAMPLE], tf.argmax(logits[_SUBSAMPLE], -1), tf.argmax(target[_SUBSAMPLE], -1)
    likeliest, true = tf.argmax(pseudo, -1), classes[_SUBSAMPLE]
    found = likeliest > 0
    voxels = {
        "found": found,
        "confidence": tf.where(found, tf.reduce_max(pseudo, -1), 0.0),
        "agreed": (ours == theirs) & (ours > 0),
        "disputed": ours != theirs,
        "true": (true > 0) & (true != UNKNOWN_CLASS),
    }
    for index in range(1, pseudo.shape[-1]):
        voxels |= {f"found {index}": likeliest == index, f"true {index}": true == index}
    if undrawn is not None and undrawn.shape[-1]:
        voxels["known"] = known = true != UNKNOWN_CLASS
        voxels |= {f"known {i}": known & ~undrawn[:, i, None, None, None] for i in range(1, pseudo.shape[-1])}
    return {name: tf.reduce_mean(tf.cast(values, tf.float32)) for name, values in voxels.items()}


def pseudo_label_metrics(means: Mapping[str, float], labels: Iterable[Label] = ()) -> dict[str, float]:
    """An epoch's metrics from its mean tallies. Those of the foreground are left out while there is none."""
    if not means:
        return {}
    metrics = {
        "foreground_share": means["found"],
        "labelled_foreground_share": means["true"] / (means.get("known") or 1),
    }
    if means["found"]:
        metrics["confidence"] = means["confidence"] / means["found"]
    if claimed := means["agreed"] + means["disputed"]:
        metrics["agreement"] = means["agreed"] / claimed
    for index, label in enumerate(labels, start=1):
        metrics[f"foreground_share/{label.value}"] = means[f"found {index}"]
        known = means.get(f"known {index}") or 1
        metrics[f"labelled_foreground_share/{label.value}"] = means[f"true {index}"] / known
    return {f"guess/{name}": value for name, value in metrics.items()}
