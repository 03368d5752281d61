"""The softmax over a handful of classes."""

from segtrial.networks.runtime import fused, tf


def classes_first(scores: tf.Tensor) -> tf.Tensor:
    """Rearrange scores as (classes, voxels). With a short class axis last, the processor's vector units sit idle."""
    return tf.transpose(tf.reshape(scores, [-1, scores.shape[-1]]))


def log_softmax(logits: tf.Tensor) -> tf.Tensor:
    """The logarithm of the softmax, for (classes, voxels) logits."""
    return logits - tf.reduce_logsumexp(logits, axis=0, keepdims=True)


@fused
def softmax(logits: tf.Tensor) -> tf.Tensor:
    """The softmax over the last axis."""
    return tf.reshape(tf.transpose(tf.exp(log_softmax(classes_first(logits)))), logits.shape)
