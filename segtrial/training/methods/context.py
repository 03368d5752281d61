"""What every training method is given besides its patches."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from segtrial.networks.runtime import tf
from segtrial.training.losses import (
    false_lesion_loss,
    one_hot,
    segmentation_losses,
    with_undrawn_as_background,
    without_undrawn_overlaps,
)
from segtrial.training.patches.group import Group

Losses = dict[str, tf.Tensor]


@dataclass(frozen=True)
class Context:
    student: Callable[[tf.Tensor], tf.Tensor]
    """From images to logits, in training mode."""
    teacher: Callable[[tf.Tensor], tf.Tensor]
    """The same with the averaged weights, in inference mode. No gradient passes through it."""
    progress: tf.Tensor
    """The fraction of the run that is done, from 0 to 1."""
    classes: int
    """How many there are, with the background."""
    unlabelled_weight: float | None
    """The user's choice, or None for the method's own."""
    noted: list[tuple[tf.Tensor, ...]] = field(default_factory=list)
    loss: Callable[[tf.Tensor, tf.Tensor, tf.Tensor], Losses] = segmentation_losses
    """The one that the `loss` setting names."""
    absent_lesions: tuple[int, ...] = ()
    """The classes that are punished in a labelled patch which lacks them."""
    members: np.ndarray | None = None
    """If labels overlap, (classes, labels) booleans that say which labels each class is part of."""

    def supervised_losses(self, logits: tf.Tensor, group: Group) -> Losses:
        """Compute the run's loss for the student's logits on `group.images`. What a mask leaves unknown is ignored."""
        if group.partial:
            if self.members is not None:
                logits = without_undrawn_overlaps(logits, group.undrawn, self.members)
            logits = with_undrawn_as_background(logits, group.classes, group.undrawn)
        targets = one_hot(group.classes, self.classes)
        losses = self.loss(logits, targets, group.valid)
        if self.absent_lesions:
            return losses | {"false_lesions": false_lesion_loss(logits, targets, group.valid, self.absent_lesions)}
        return losses

    def note(self, pseudo: tf.Tensor, logits: tf.Tensor, target: tf.Tensor) -> None:
        """Log figures on the pseudo-labels, the student's logits on unlabelled patches, and the target for those."""
        self.noted.append((pseudo, tf.stop_gradient(logits), target))

    def weight(self, default: float) -> float:
        """The `unlabelled_weight` setting, or `default` if that is empty."""
        return default if self.unlabelled_weight is None else self.unlabelled_weight

    def ramp(self, start: float, end: float) -> tf.Tensor:
        """Rises linearly from 0 to 1 between two fractions of the run."""
        return tf.clip_by_value((self.progress - start) / (end - start), 0.0, 1.0)
