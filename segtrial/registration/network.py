"""VoxelMorph's network (Balakrishnan et al. 2019; Dalca et al. 2019), on segtrial's own U-Net, and how it is run."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from segtrial.networks.layers import space_to_depth
from segtrial.networks.runtime import keras, tf
from segtrial.networks.unet import UNet
from segtrial.networks.weights import assign, named_weights
from segtrial.registration.feed import PairBatch
from segtrial.registration.fields import enlarged, integrate, jacobian_determinants
from segtrial.registration.mapping import Mapping
from segtrial.registration.model import RegistrationCard, RegistrationModel
from segtrial.registration.placing import OUTSIDE, Placed, coarser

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


class Fields(NamedTuple):
    """The displacement field of each pair in a batch, and how much it deforms the scan."""

    field: np.ndarray
    """(batch, x, y, z, 3) on the field's grid."""
    folding: np.ndarray
    """The fraction of the fixed scan's voxels on the model's grid whose Jacobian determinant is not positive."""
    log_jacobian_sd: np.ndarray


class Registrar:
    """Runs a velocity network on pairs of placed scans."""

    def __init__(self, card: RegistrationCard, network: Callable[[tf.Tensor], tf.Tensor]) -> None:
        self.card, self._network = card, network
        self._traced = tf.function(self._fields, autograph=False)

    @classmethod
    def of_model(cls, model: RegistrationModel) -> Self:
        network = VelocityNetwork(model.card)
        assign(named_weights(network), model.weights)
        return cls(model.card, network)

    def fields(self, batch: PairBatch, inverse: bool = False) -> Fields:
        """The fields from the fixed scans to the moving ones, or with `inverse` the other way."""
        inside = (batch.moving_classes if inverse else batch.fixed_classes) != OUTSIDE
        return Fields(
            *(part.numpy() for part in self._traced(batch.images, inside, tf.constant(-1.0 if inverse else 1.0)))
        )

    def mapping(self, moving: Placed, fixed: Placed, field: np.ndarray | None) -> Mapping:
        scale = coarser(self.card.coarsening)
        return Mapping(fixed.to_world @ scale, moving.to_world @ scale, field)

    def _fields(self, images: tf.Tensor, inside: tf.Tensor, sign: tf.Tensor) -> tuple[tf.Tensor, ...]:
        field = integrate(sign * self._network(images))
        determinants = jacobian_determinants(enlarged(field, self.card.coarsening))
        weights = tf.cast(inside, tf.float32)
        total = functools.partial(tf.reduce_sum, axis=[1, 2, 3])

        def mean(values: tf.Tensor) -> tf.Tensor:
            return total(values * weights) / tf.maximum(total(weights), 1.0)

        logarithms = tf.math.log(tf.maximum(determinants, 1e-3))
        deviations = logarithms - mean(logarithms)[:, None, None, None]
        return field, mean(tf.cast(determinants <= 0, tf.float32)), tf.sqrt(mean(deviations**2))
