"""What one training step is given."""

from typing import NamedTuple

import numpy as np

from segtrial.data.labels import UNKNOWN_CLASS
from segtrial.networks.runtime import tf

VIEWS = 2


class Group(NamedTuple):
    """Patches that a method may mix with each other, and the random numbers for doing so."""

    images: tf.Tensor
    """(batch, x, y, z, channels), normalised and augmented."""
    classes: tf.Tensor
    """(batch, x, y, z) uint8. An unknown voxel has `UNKNOWN_CLASS`."""
    views: tf.Tensor
    """(2, batch, x, y, z, channels): unlabelled patches as they are, and augmented."""
    lookup: tf.Tensor
    """(batch, x, y, z) int32: each augmented voxel's index in the flat plain view, `UNKNOWN` or `BACKGROUND`."""
    draws: tf.Tensor
    """(2 * batch, 3) uniform numbers from 0 to 1. They come from NumPy, so they are the same on every device."""
    undrawn: tf.Tensor = np.zeros((0, 0), bool)
    """(batch, classes) bool: the classes that a labelled patch's background may hide. Empty unless `partial`."""
    pseudo_labels: tf.Tensor = np.zeros((0, 0, 0, 0), np.uint8)
    """(batch, x, y, z) int32, for a method with `whole_masks`: the classes to teach on the augmented views."""

    @property
    def partial(self) -> bool:
        """Whether any of the run's masks is partial. If none is, a step skips all that such masks need."""
        return self.undrawn.shape[-1] > 0

    @property
    def valid(self) -> tf.Tensor:
        """(batch, x, y, z) float32: 1 where a labelled patch's class is known."""
        return tf.ones(self.classes.shape) if not self.partial else tf.cast(self.classes != UNKNOWN_CLASS, "float32")
