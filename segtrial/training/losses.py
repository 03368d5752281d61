"""Losses on (batch, x, y, z, classes) logits. Each is fused by XLA, as it works at full resolution."""

from segtrial.networks.runtime import tf

_SMOOTHING_VOXELS = 1.0
_LEAST_FOREGROUND = 0.002


@tf.function(jit_compile=True, autograph=False)
def segmentation_losses(
    logits: tf.Tensor, targets: tf.Tensor, weights: tf.Tensor | None = None
) -> dict[str, tf.Tensor]:
    """Cross-entropy, and soft Dice without background.

    Targets are probabilities, hard or soft. `weights` are (batch, x, y, z), and 1 if not given.
    """
    logits, targets = _classes_first(logits), _classes_first(targets)
    weights = 1.0 if weights is None else tf.reshape(weights, [-1])
    log_probabilities = logits - tf.reduce_logsumexp(logits, axis=0, keepdims=True)
    probabilities = tf.exp(log_probabilities)
    # Dice over the whole batch, because a single patch often lacks a label altogether.
    overlap = tf.reduce_sum(weights * probabilities * targets, axis=1)[1:]
    total = tf.reduce_sum(weights * (probabilities + targets), axis=1)[1:]
    return {
        "cross_entropy": -tf.reduce_mean(weights * tf.reduce_sum(targets * log_probabilities, axis=0)),
        "dice": 1 - tf.reduce_mean((2 * overlap + _SMOOTHING_VOXELS) / (total + _SMOOTHING_VOXELS)),
    }


@tf.function(jit_compile=True, autograph=False)
def squared_error(logits: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """The squared difference between the softmax and target probabilities, for each voxel of foreground.

    A plain mean would fade as the organ's share of the patch shrinks, so that no one weight would suit both a
    tight crop and a whole CT scan.
    """
    probabilities, targets = _softmax(_classes_first(logits)), _classes_first(targets)
    foreground = tf.stop_gradient(tf.reduce_mean(1 - (probabilities[0] + targets[0]) / 2))
    return tf.reduce_mean(tf.reduce_sum(tf.square(probabilities - targets), 0)) / (foreground + _LEAST_FOREGROUND)


@tf.function(jit_compile=True, autograph=False)
def guess_from(logits: tf.Tensor, temperature: float = 1.0) -> tf.Tensor:
    """Probabilities that pass no gradient back. A temperature below 1 sharpens them."""
    probabilities = _softmax(_classes_first(logits) / temperature)
    return tf.stop_gradient(tf.reshape(tf.transpose(probabilities), logits.shape))


def one_hot(classes: tf.Tensor, count: int) -> tf.Tensor:
    return tf.one_hot(classes, count, dtype=tf.float32)


def _softmax(logits: tf.Tensor) -> tf.Tensor:
    return tf.exp(logits - tf.reduce_logsumexp(logits, axis=0, keepdims=True))


def _classes_first(scores: tf.Tensor) -> tf.Tensor:
    """(classes, voxels): with a handful of classes last, the processor's vector units would sit idle."""
    return tf.transpose(tf.reshape(scores, [-1, scores.shape[-1]]))
