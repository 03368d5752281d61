"""Displacement fields as (batch, x, y, z, 3) tensors, in voxels. Voxel `p` of a warped volume is read at `p + u(p)`.

Nothing here uses a matrix product or a convolution, whose inputs a GPU may round to 10 bits. The functions that work
on indices are compiled with XLA, without which TensorFlow would do their int32 arithmetic on the host.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from segtrial.networks.runtime import fused, tf

SQUARINGS = 7


@fused
def warp(volume: tf.Tensor, field: tf.Tensor) -> tf.Tensor:
    """Read a (batch, x, y, z, channels) volume trilinearly through a field. Its edges continue outwards."""
    batch, *shape, channels = volume.shape
    sides, index = [], tf.reshape(tf.range(batch), [-1, 1, 1, 1])
    for axis, size in enumerate(shape):
        own = tf.reshape(tf.range(size, dtype=tf.float32), [-1 if each == axis else 1 for each in range(3)])
        position = tf.clip_by_value(own + field[..., axis], 0.0, size - 1.0)
        below = tf.minimum(tf.floor(position), max(size - 2.0, 0.0))
        index = index * size + tf.cast(below, tf.int32)
        fraction, step = (position - below)[..., None], math.prod(shape[axis + 1 :]) if size > 1 else 0
        sides.append([(0, 1 - fraction), (step, fraction)])
    voxels = tf.reshape(volume, [-1, channels])
    corners = itertools.product(*sides)
    return tf.add_n([tf.gather(voxels, index + i + j + k) * (u * v * w) for (i, u), (j, v), (k, w) in corners])


def compose(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """The field that moves a point by `first`, and then by `second` at the place that it has reached."""
    return first + warp(second, first)


def integrate(velocity: tf.Tensor) -> tf.Tensor:
    """The displacement of a stationary velocity, by scaling and squaring. That of `-velocity` is its inverse."""
    field = velocity / 2**SQUARINGS
    for _ in range(SQUARINGS):
        field = compose(field, field)
    return field


@fused
def enlarged(field: tf.Tensor, factors: Sequence[int]) -> tf.Tensor:
    """The same displacement on a grid that is finer by these factors, in that grid's voxels."""
    field = field * np.array(factors, np.float32)
    # The last axis goes first, while the field is small, since its rows are the shortest to copy.
    for axis in (3, 2, 1):
        field = _upsampled(field, axis, factors[axis - 1])
    return field


def _upsampled(volume: tf.Tensor, axis: int, factor: int) -> tf.Tensor:
    """Split each voxel into `factor` voxels along one axis, by linear interpolation. The edges continue outwards."""
    if factor == 1:
        return volume
    shape = list(volume.shape)
    rows = tf.reshape(volume, [math.prod(shape[:axis]), shape[axis], -1])
    before = tf.concat([rows[:, :1], rows[:, :-1]], 1)
    after = tf.concat([rows[:, 1:], rows[:, -1:]], 1)
    # From the centre of a voxel to the centres of its parts.
    offsets = [(part + 0.5) / factor - 0.5 for part in range(factor)]
    parts = [(1 - abs(offset)) * rows + abs(offset) * (before if offset < 0 else after) for offset in offsets]
    shape[axis] *= factor
    return tf.reshape(tf.concat(parts, 2), shape)


@fused
def jacobian_determinants(field: tf.Tensor) -> tf.Tensor:
    """(batch, x, y, z): by how much the field stretches each voxel. Space folds where that is not positive."""
    rows = []
    for axis, size in enumerate(field.shape[1:4]):
        # Forward differences, since central ones cannot see a fold between neighbours.
        first = np.minimum(np.arange(size), max(size - 2, 0))
        second = np.minimum(first + 1, size - 1)
        change = tf.gather(field, second, axis=axis + 1) - tf.gather(field, first, axis=axis + 1)
        rows.append(tf.unstack(change + np.eye(3, dtype=np.float32)[axis], axis=-1))
    (a, b, c), (d, e, f), (g, h, i) = rows
    return a * (e * i - f * h) - b * (d * i - f * g) + c * (d * h - e * g)
