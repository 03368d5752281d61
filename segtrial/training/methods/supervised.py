"""The baseline: labelled patches only."""

from segtrial.training.losses import one_hot, segmentation_losses
from segtrial.training.methods import Context, Losses
from segtrial.training.patches import Group


def losses(context: Context, group: Group) -> Losses:
    return segmentation_losses(context.student(group.images), one_hot(group.classes, context.classes))
