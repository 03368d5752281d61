"""A training step of a segmentation network, with the run's method and loss."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from segtrial.models.card import ModelCard
from segtrial.models.network import build_network
from segtrial.models.saved import SavedModel
from segtrial.networks.pretrained import encoder_weights
from segtrial.networks.runtime import keras, tf
from segtrial.networks.weights import named_weights, values_of
from segtrial.plugins.catalogue import find, find_network
from segtrial.settings import BASELINE, Settings
from segtrial.training.ancestry import inherited_weights
from segtrial.training.base_learner import BaseLearner, MetricColumns
from segtrial.training.guards import checked_logits, checked_losses
from segtrial.training.methods import find_method
from segtrial.training.methods.context import Context, Losses
from segtrial.training.patches.group import Group
from segtrial.training.plugins_used import plugins_used
from segtrial.training.pseudo_label_metrics import pseudo_label_fractions, pseudo_label_metrics
from segtrial.training.records import Recipe


class Learner(BaseLearner):
    def __init__(
        self,
        card: ModelCard,
        recipe: Recipe,
        weights: Mapping[str, np.ndarray] | None = None,
        devices: Sequence[str] | None = None,
        ancestor: SavedModel | None = None,
    ) -> None:
        """It starts from `weights`, or from those of `ancestor` that fit its labels, or else from new ones."""
        self._card, self._recipe, self._method = card, recipe, find_method(recipe.method)
        self.plugins = plugins_used(recipe.as_settings())
        pretrained = card.plan.network.pretrained
        if ancestor or (pretrained and weights is None):
            weights = values_of(named_weights(build_network(card, seed=recipe.request.seed)))
            if ancestor:
                weights = inherited_weights(ancestor, card, weights)
            elif pretrained:
                weights = weights | encoder_weights(pretrained, card.channels)
        super().__init__(card.plan, recipe, weights, devices)

    def new_network(self, sliced: bool, precision: str) -> keras.Layer:
        return build_network(self._card, sliced, precision, self._recipe.request.seed)

    def losses(self, group: Group, progress: tf.Tensor) -> tuple[Losses, Losses]:
        # Cast to int32 only here, since TensorFlow keeps int32 tensors on the host unless XLA creates them.
        group = group._replace(
            lookup=tf.cast(group.lookup, tf.int32), pseudo_labels=tf.cast(group.pseudo_labels, tf.int32)
        )
        builder = find_network(self._card.plan.network.name)
        student, teacher = checked_logits(builder, self.student, True), checked_logits(builder, self.teacher, False)
        labels = self._card.labels
        context = Context(
            student=student,
            teacher=lambda images: tf.stop_gradient(teacher(images)),
            progress=progress,
            classes=labels.classes,
            unlabelled_weight=self._recipe.request.unlabelled_weight,
            loss=checked_losses(find("loss", self._recipe.loss)),
            absent_lesions=self._card.sometimes_absent_lesions() if self._recipe.loss == Settings().loss else (),
            members=replace(labels, regions=()).membership > 0 if labels.overlaps else None,
        )
        # The teacher has drawn no masks yet, or the locator has placed no box that it is sure of.
        lacks_patches = (self._method.unlabelled or self._method.whole_masks) and not group.views.shape[1]
        losses = checked_losses(find_method(BASELINE) if lacks_patches else self._method)(context, group)
        if penalties := self.student.losses:
            penalty = tf.add_n([tf.cast(each, tf.float32) for each in penalties])
            losses = losses | {"regularisation": losses.get("regularisation", 0.0) + penalty}
        return losses, pseudo_label_fractions(*context.noted[0], group.classes, group.undrawn) if context.noted else {}

    def tally_metrics(self, tallies: MetricColumns) -> dict[str, float]:
        return pseudo_label_metrics({name: float(values.mean()) for name, values in tallies.items()}, self._card.labels)
