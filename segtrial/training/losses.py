"""Losses on (batch, x, y, z, classes) logits. Each is fused by XLA, as it works at full resolution."""

from segtrial.networks.runtime import tf

_SMOOTHING_VOXELS = 1.0


@tf.function(jit_compile=True, autograph=False)
def segmentation_losses(logits: tf.Tensor, targets: tf.Tensor) -> dict[str, tf.Tensor]:
    """Cross-entropy, and soft Dice without background. Targets are probabilities, hard or soft."""
    logits, targets = _classes_first(logits), _classes_first(targets)
    log_probabilities = logits - tf.reduce_logsumexp(logits, axis=0, keepdims=True)
    probabilities = tf.exp(log_probabilities)
    # Dice over the whole batch, because a single patch often lacks a label altogether.
    overlap = tf.reduce_sum(probabilities * targets, axis=1)[1:]
    total = tf.reduce_sum(probabilities + targets, axis=1)[1:]
    return {
        "cross_entropy": -tf.reduce_mean(tf.reduce_sum(targets * log_probabilities, axis=0)),
        "dice": 1 - tf.reduce_mean((2 * overlap + _SMOOTHING_VOXELS) / (total + _SMOOTHING_VOXELS)),
    }


@tf.function(jit_compile=True, autograph=False)
def squared_error(logits: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """The mean squared difference between the softmax and target probabilities."""
    logits = _classes_first(logits)
    probabilities = tf.exp(logits - tf.reduce_logsumexp(logits, axis=0, keepdims=True))
    return tf.reduce_mean(tf.square(probabilities - _classes_first(targets)))


def one_hot(classes: tf.Tensor, count: int) -> tf.Tensor:
    return tf.one_hot(classes, count, dtype=tf.float32)


def _classes_first(scores: tf.Tensor) -> tf.Tensor:
    """(classes, voxels): with a handful of classes last, the processor's vector units would sit idle."""
    return tf.transpose(tf.reshape(scores, [-1, scores.shape[-1]]))
