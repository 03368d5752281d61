"""Several networks as one."""

from collections.abc import Sequence

import numpy as np

from segtrial.networks.runtime import keras, tf
from segtrial.networks.softmax import softmax


class Ensemble(keras.Layer):
    """Gives the logarithm of its members' mean probabilities, which serves as logits."""

    def __init__(self, members: Sequence[keras.Layer], rescalings: Sequence[np.ndarray]) -> None:
        """Each member's input is rescaled by a (4, channels) array: a factor, an offset, and the range to clip to."""
        super().__init__(name="ensemble", dtype="float32")
        self.members, self._rescalings, self.built = list(members), np.stack(rescalings), True

    def call(self, windows: tf.Tensor, training: bool = False) -> tf.Tensor:
        total = tf.constant(0.0)
        for member, (factor, offset, low, high) in zip(self.members, self._rescalings, strict=True):
            # One member after the other, so that only one's features are in memory.
            with tf.control_dependencies([total]):
                own = tf.clip_by_value(windows * factor + offset, low, high)
            total += softmax(tf.cast(member(own, training=training), tf.float32))
        return tf.math.log(tf.maximum(total / len(self.members), 1e-30))
