"""VoxelMorph's network (Balakrishnan et al. 2019; Dalca et al. 2019), on segtrial's own U-Net."""

import math

import numpy as np

from segtrial.networks.layers import space_to_depth
from segtrial.networks.runtime import keras, tf
from segtrial.networks.unet import UNet
from segtrial.networks.weights import assign, named_weights
from segtrial.registration.model import RegistrationCard, RegistrationModel

_FIRST_VELOCITY = 0.01
"""Scales the head's first weights, so that training starts near the identity."""


class VelocityNetwork(keras.layers.Layer):
    """From a moving and a fixed scan, joined as channels, to a velocity on the field's grid, in that grid's voxels."""

    def __init__(self, card: RegistrationCard, sliced: bool = True, precision: str = "float32", seed: int = 0) -> None:
        super().__init__()
        first, *others = card.plan.levels
        # The stem folds voxels into channels as usual, but the head does not unfold them.
        self.stem = card.coarsening
        channels = 2 * len(card.normalisation) * math.prod(self.stem)
        levels = [first.model_copy(update={"stride": (1, 1, 1)}), *others]
        self.unet = UNet(levels, channels, 3, card.plan.network.norm or "instance", sliced, precision)
        self.unet.name = "unet"
        self.unet.initialise(seed)
        self.unet.head.kernel.assign(_FIRST_VELOCITY * self.unet.head.kernel)
        self.unet.head.bias.assign(np.zeros(3, np.float32))
        self._free = (np.array(card.plan.patch) > 1).astype(np.float32)
        self.built = True

    def call(self, pairs: tf.Tensor) -> tf.Tensor:
        return self.unet(space_to_depth(pairs, self.stem)) * self._free


def load_network(model: RegistrationModel) -> VelocityNetwork:
    network = VelocityNetwork(model.card)
    assign(named_weights(network), model.weights)
    return network
