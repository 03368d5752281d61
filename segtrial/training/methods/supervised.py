"""The baseline: labelled patches only."""

from segtrial.plugins.catalogue import method
from segtrial.training.methods.context import Context, Losses
from segtrial.training.patches.group import Group


@method("supervised", teacher=False)
def losses(context: Context, group: Group) -> Losses:
    return context.supervised_losses(context.student(group.images), group)
