"""The teacher as the running average of the student."""

from segtrial.networks.runtime import keras, tf
from segtrial.networks.weights import sublayers

AVERAGE_DECAY = 0.99
_AVERAGE_PARTS = 10
"""Early on, the average spans only the last of this many parts of the steps, or first weights would spoil it."""


class Average:
    def __init__(self, student: keras.Layer, teacher: keras.Layer) -> None:
        self._pairs = list(zip(teacher.weights, student.weights, strict=True))
        self._averaged = set(map(id, student.trainable_weights))
        for layer in sublayers(student):
            if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable and not layer.renorm:
                # The student holds the last batch's statistics, and the teacher averages them over the same steps as
                # its weights. With Keras's own momentum they would lag far behind the weights in a short run.
                layer.momentum = 0.0
                self._averaged |= {id(layer.moving_mean), id(layer.moving_variance)}

    def update(self, steps: tf.Tensor) -> None:
        """`steps` counts those before this one. Frozen weights and other state are copied, and so stay exact."""
        decay = tf.minimum(AVERAGE_DECAY, steps / (steps + _AVERAGE_PARTS))
        for average, current in self._pairs:
            average.assign(decay * average + (1 - decay) * current if id(current) in self._averaged else current)
