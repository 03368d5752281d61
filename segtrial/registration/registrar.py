"""A registration network at work: from placed scans to the maps between them."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from segtrial.networks.runtime import tf
from segtrial.registration.feed import PairBatch
from segtrial.registration.fields import enlarged, integrate, jacobian_determinants
from segtrial.registration.mapping import Mapping
from segtrial.registration.model import RegistrationCard
from segtrial.registration.placing import OUTSIDE, Placed, coarser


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
