"""Normalisation and activation. The forward pass and the gradient are each fused into one small XLA function."""

from collections.abc import Callable

from segtrial.networks.runtime import fused, tf
from segtrial.networks.spec import LEAK, NORM_EPSILON

AXES = {"instance": (1,), "channel": (2,)}
"""The axes of (batch, voxels, channels) that each norm averages over."""


def normalise_and_activate(x: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor, norm: str) -> tf.Tensor:
    """Leaky ReLU of the normalised (batch, ..., channels) tensor, with a scale and offset for each channel."""
    axes = AXES[norm]

    @tf.custom_gradient
    def with_gradient(x: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        y, mean, inverse = _forward(x, scale, offset, axes)
        return y, lambda dy: _backward(dy, x, mean, inverse, scale, offset, axes)

    return tf.reshape(with_gradient(tf.reshape(x, [x.shape[0], -1, x.shape[-1]]), scale, offset), x.shape)


@fused
def _forward(x: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor, axes: tuple[int]) -> tuple[tf.Tensor, ...]:
    # Sums over many voxels lose too much precision in 16 bits.
    dtype, x = x.dtype, tf.cast(x, tf.float32)
    mean = tf.reduce_mean(x, axes, keepdims=True)
    inverse = tf.math.rsqrt(tf.reduce_mean(tf.square(x - mean), axes, keepdims=True) + NORM_EPSILON)
    y = (x - mean) * inverse * scale + offset
    return tf.cast(tf.maximum(y, LEAK * y), dtype), mean, inverse


@fused
def _backward(
    dy: tf.Tensor,
    x: tf.Tensor,
    mean: tf.Tensor,
    inverse: tf.Tensor,
    scale: tf.Tensor,
    offset: tf.Tensor,
    axes: tuple[int],
) -> tuple[tf.Tensor, ...]:
    dy, unit = tf.cast(dy, tf.float32), (tf.cast(x, tf.float32) - mean) * inverse
    dy = tf.where(unit * scale + offset > 0, dy, LEAK * dy)
    d_unit = dy * scale
    centred = d_unit - tf.reduce_mean(d_unit, axes, keepdims=True)
    dx = inverse * (centred - unit * tf.reduce_mean(d_unit * unit, axes, keepdims=True))
    return tf.cast(dx, x.dtype), tf.reduce_sum(dy * unit, (0, 1)), tf.reduce_sum(dy, (0, 1))
