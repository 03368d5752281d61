"""Losses on (batch, x, y, z, classes) logits. Each is fused by XLA, as it works at full resolution."""

from segtrial.networks.runtime import tf
from segtrial.networks.softmax import classes_first, log_softmax, softmax
from segtrial.training.sampling import UNKNOWN

_SMOOTHING_VOXELS = 1.0
_LEAST_FOREGROUND = 0.002


@tf.function(jit_compile=True, autograph=False)
def segmentation_losses(logits: tf.Tensor, targets: tf.Tensor) -> dict[str, tf.Tensor]:
    """Cross-entropy, and soft Dice without background. Targets are probabilities, hard or soft."""
    logits, targets = classes_first(logits), classes_first(targets)
    log_probabilities = log_softmax(logits)
    probabilities = tf.exp(log_probabilities)
    # Dice over the whole batch, because a single patch often lacks a label altogether.
    overlap = tf.reduce_sum(probabilities * targets, axis=1)[1:]
    total = tf.reduce_sum(probabilities + targets, axis=1)[1:]
    return {
        "cross_entropy": -tf.reduce_mean(tf.reduce_sum(targets * log_probabilities, axis=0)),
        "dice": 1 - tf.reduce_mean((2 * overlap + _SMOOTHING_VOXELS) / (total + _SMOOTHING_VOXELS)),
    }


@tf.function(jit_compile=True, autograph=False)
def squared_error(logits: tf.Tensor, targets: tf.Tensor, weights: tf.Tensor | None = None) -> tf.Tensor:
    """The squared difference between the softmax and target probabilities, for each voxel of foreground.

    A plain mean would fade as the organ's share of the patch shrinks, so that no one weight would suit both a
    tight crop and a whole CT scan. `weights` are (batch, x, y, z), and 1 if not given.
    """
    probabilities, targets = tf.exp(log_softmax(classes_first(logits))), classes_first(targets)
    foreground = tf.stop_gradient(tf.reduce_mean(1 - (probabilities[0] + targets[0]) / 2))
    weights = 1.0 if weights is None else tf.reshape(weights, [-1])
    errors = weights * tf.reduce_sum(tf.square(probabilities - targets), 0)
    return tf.reduce_mean(errors) / (foreground + _LEAST_FOREGROUND)


def guess_from(logits: tf.Tensor, temperature: float = 1.0) -> tf.Tensor:
    """Probabilities that pass no gradient back. A temperature below 1 sharpens them."""
    return softmax(tf.stop_gradient(logits) / temperature)


def on_augmented(guess: tf.Tensor, lookup: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """A guess for the plain views, moved to the augmented ones, and (batch, x, y, z) weights of 0 beyond its reach."""
    voxels = tf.reshape(guess, [guess.shape[0], -1, guess.shape[-1]])
    # An extra voxel of plain background, in front.
    voxels = tf.concat([one_hot(tf.zeros([guess.shape[0], 1], tf.int32), guess.shape[-1]), voxels], 1)
    return tf.gather(voxels, tf.maximum(lookup + 1, 0), batch_dims=1), tf.cast(lookup != UNKNOWN, tf.float32)


def one_hot(classes: tf.Tensor, count: int) -> tf.Tensor:
    return tf.one_hot(classes, count, dtype=tf.float32)
