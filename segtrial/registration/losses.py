"""How unlike two (batch, x, y, z, channels) volumes are, and how rough a field is.

`inside` is (batch, x, y, z, 1), with 1 for the voxels that count.
"""

from collections.abc import Callable

import numpy as np

from segtrial.networks.runtime import fused, tf

WINDOW = 9
"""The side of the correlation's window in voxels. `_shifted_sums` adds three sums of three."""
_NOISE = 1e-3
"""A variance in normalised units, below which a window has no structure to match."""


def correlation_loss(warped: tf.Tensor, fixed: tf.Tensor, inside: tf.Tensor) -> tf.Tensor:
    """1 less the squared correlation in a window round each voxel."""
    # In two parts, since no gradient has to pass through the second.
    of_warped = window_means(tf.concat([warped, warped * warped, warped * fixed], -1))
    of_fixed = window_means(tf.concat([fixed, fixed * fixed], -1))
    return _shortfall_of_correlation(of_warped, of_fixed, inside)


@fused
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


@fused
def dice_loss(warped: tf.Tensor, fixed: tf.Tensor) -> tf.Tensor:
    """1 less soft Dice, over the labels that both volumes of a pair hold. The channels are the labels."""
    overlap, ours, theirs = (tf.reduce_sum(each, [1, 2, 3]) for each in (warped * fixed, warped, fixed))
    shared = tf.cast((ours > 0) & (theirs > 0), tf.float32)
    shortfall = 1 - 2 * overlap / (ours + theirs + 1e-6)
    return tf.reduce_sum(shared * shortfall) / tf.maximum(tf.reduce_sum(shared), 1.0)


def _mean_inside(values: tf.Tensor, inside: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(values * inside) / (tf.reduce_mean(inside) + 1e-6)


def window_means(volume: tf.Tensor) -> tf.Tensor:
    """The mean of the `WINDOW` cubed voxels round each voxel, or near an edge of those that the volume has.

    It only adds shifted copies. A GPU may round the inputs of a matrix product or a convolution to 10 bits, and a
    variance, which is the small difference of two such means, would then be mostly rounding error.
    """
    x, y, z = (np.convolve(np.ones(size), np.ones(WINDOW))[WINDOW // 2 :][:size] for size in volume.shape[1:4])
    counts = x[:, None, None] * y[:, None] * z
    return _window_sums(volume) / counts[..., None].astype(np.float32)


@tf.custom_gradient
def _window_sums(volume: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
    # A voxel is in another's window just when the other is in its own, so the gradient is the same sum.
    return _shifted_sums(volume), _shifted_sums


@fused
def _shifted_sums(volume: tf.Tensor) -> tf.Tensor:
    shape = volume.shape
    for axis in (1, 2, 3):
        # In these rows, neighbours along the axis are `step` apart. Long rows are much faster to add on a CPU.
        rows, step = tf.reshape(volume, [shape[:axis].num_elements(), -1]), shape[axis + 1 :].num_elements()
        rows = tf.pad(rows, [(0, 0), (WINDOW // 2 * step, WINDOW // 2 * step)])
        for shift in (step, 3 * step):
            rows = rows[:, : -2 * shift] + rows[:, shift:-shift] + rows[:, 2 * shift :]
        volume = tf.reshape(rows, shape)
    return volume
