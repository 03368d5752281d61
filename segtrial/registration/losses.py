"""How unlike two (batch, x, y, z, channels) volumes are, and how rough a field is.

`inside` is (batch, x, y, z, 1), with 1 for the voxels that count.
"""

import numpy as np

from segtrial.networks.runtime import tf
from segtrial.registration.fields import along_axes

WINDOW = 9
_NOISE = 1e-3
"""A variance in normalised units, below which a window has no structure to match."""


def correlation_loss(warped: tf.Tensor, fixed: tf.Tensor, inside: tf.Tensor) -> tf.Tensor:
    """1 less the squared correlation in a window round each voxel."""
    windows = [_mean_of_window(size) for size in fixed.shape[1:4]]
    # In two parts, since no gradient has to pass through the second.
    of_warped = along_axes(tf.concat([warped, warped * warped, warped * fixed], -1), windows)
    of_fixed = along_axes(tf.concat([fixed, fixed * fixed], -1), windows)
    return _shortfall_of_correlation(of_warped, of_fixed, inside)


@tf.function(jit_compile=True, autograph=False)
def _shortfall_of_correlation(of_warped: tf.Tensor, of_fixed: tf.Tensor, inside: tf.Tensor) -> tf.Tensor:
    (warped, warped_squared, product), (fixed, fixed_squared) = tf.split(of_warped, 3, -1), tf.split(of_fixed, 2, -1)
    variances = (tf.nn.relu(warped_squared - warped**2) + _NOISE) * (tf.nn.relu(fixed_squared - fixed**2) + _NOISE)
    return 1 - _mean_inside((product - warped * fixed) ** 2 / variances, inside)


def squared_error(warped: tf.Tensor, fixed: tf.Tensor, inside: tf.Tensor) -> tf.Tensor:
    """Half the mean squared difference, which for z-scored scans is 1 less their correlation."""
    return _mean_inside((warped - fixed) ** 2, inside) / 2


def roughness(field: tf.Tensor) -> tf.Tensor:
    """The mean squared difference between neighbours."""
    steps = (field[:, 1:] - field[:, :-1], field[:, :, 1:] - field[:, :, :-1], field[:, :, :, 1:] - field[:, :, :, :-1])
    return tf.reduce_mean([tf.reduce_mean(step**2) for step in steps if step.shape.num_elements()])


@tf.function(jit_compile=True, autograph=False)
def dice_loss(warped: tf.Tensor, fixed: tf.Tensor) -> tf.Tensor:
    """1 less soft Dice, over the labels that both volumes of a pair hold. The channels are the labels."""
    overlap, ours, theirs = (tf.reduce_sum(each, [1, 2, 3]) for each in (warped * fixed, warped, fixed))
    shared = tf.cast((ours > 0) & (theirs > 0), tf.float32)
    shortfall = 1 - 2 * overlap / (ours + theirs + 1e-6)
    return tf.reduce_sum(shared * shortfall) / tf.maximum(tf.reduce_sum(shared), 1.0)


def _mean_inside(values: tf.Tensor, inside: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(values * inside) / (tf.reduce_mean(inside) + 1e-6)


def _mean_of_window(size: int) -> np.ndarray:
    near = np.abs(np.arange(size)[:, None] - np.arange(size)) <= WINDOW // 2
    return (near / near.sum(axis=1, keepdims=True)).astype(np.float32)
