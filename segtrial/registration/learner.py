"""A training step of the registration network."""

from collections.abc import Mapping

import numpy as np

from segtrial.networks.runtime import tf
from segtrial.registration import losses
from segtrial.registration.feed import PairBatch
from segtrial.registration.fields import enlarged, integrate, warp
from segtrial.registration.model import RegistrationCard
from segtrial.registration.network import VelocityNetwork
from segtrial.registration.placing import OUTSIDE
from segtrial.settings import Registration
from segtrial.training.base_learner import BaseLearner
from segtrial.training.methods.context import Losses
from segtrial.training.records import Optimisation

_SIMILARITY = {"correlation": losses.correlation_loss, "squared-error": losses.squared_error}


class RegistrationLearner(BaseLearner):
    def __init__(
        self,
        card: RegistrationCard,
        optimisation: Optimisation,
        options: Registration,
        labels: int,
        weights: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        """`labels` counts those in the masks, with each combination in which they overlap."""
        self._card, self._options, self._labels = card, options, labels
        super().__init__(card.plan, optimisation, weights)

    def new_network(self, sliced: bool, precision: str) -> VelocityNetwork:
        return VelocityNetwork(self._card, sliced, precision, self.optimisation.request.seed)

    def losses(self, group: PairBatch, progress: tf.Tensor) -> tuple[Losses, Losses]:
        options, velocity = self._options, self.student(group.images)
        moving, fixed = tf.split(group.images, 2, -1)
        channels = moving.shape[-1]
        if options.dice_weight:
            moving = tf.concat([moving, self._one_hot(group.moving_classes)], -1)
        warped = warp(moving, enlarged(integrate(velocity), self._card.coarsening))
        inside = tf.cast(group.fixed_classes != OUTSIDE, tf.float32)[..., None]
        found = {
            "similarity": _SIMILARITY[options.similarity](warped[..., :channels], fixed, inside),
            "smoothness": options.smoothness * losses.roughness(velocity),
        }
        if options.dice_weight:
            mismatch = losses.dice_loss(warped[..., channels:] * inside, self._one_hot(group.fixed_classes))
            found["dice"] = options.dice_weight * mismatch
        return found, {}

    def _one_hot(self, classes: tf.Tensor) -> tf.Tensor:
        """A channel for each label. The background and `OUTSIDE` have none."""
        return tf.one_hot(tf.cast(classes, tf.int64) - 1, self._labels)
