"""Batches that NumPy draws, as a stream that runs ahead of the training."""

from collections.abc import Callable

from segtrial.networks.runtime import has_gpu, tf
from segtrial.system.machine import usable_cores


def stream(draw: Callable[[int], tuple], specs: tuple, first_step: int, count: int) -> tf.data.Dataset:
    """An endless, ordered stream of each step's `count` groups.

    `draw` gives the arrays of a group from its number, in named tuples. `specs` describes them, in the same form.
    """
    flat = tf.nest.flatten(specs)

    def read(index: tf.Tensor) -> tuple:
        types = [spec.dtype for spec in flat]
        arrays = tf.numpy_function(lambda number: tf.nest.flatten(draw(number)), [index], types, stateful=False)
        shaped = [tf.ensure_shape(array, spec.shape) for array, spec in zip(arrays, flat, strict=True)]
        return tf.nest.pack_sequence_as(specs, shaped)

    steps = tf.data.Dataset.range(first_step, 2**62).map(
        lambda step: tuple(read(step * count + group) for group in range(count)),
        num_parallel_calls=max(2, usable_cores() // 2),
        deterministic=True,
    )
    # Nothing here is tuned, and closing an iterator may wait a minute for the tuner's thread to wake.
    options = tf.data.Options()
    options.autotune.enabled = False
    steps = steps.with_options(options)
    if has_gpu() and count == 1:
        return steps.apply(tf.data.experimental.prefetch_to_device("/GPU:0", 2))
    return steps.prefetch(2)
