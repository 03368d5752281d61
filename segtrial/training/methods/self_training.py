"""Self-training (after Xie et al. 2020): learn pseudo-labels that were drawn on whole scans and post-processed."""

from segtrial.networks.runtime import tf
from segtrial.plugins.catalogue import method
from segtrial.training.losses import one_hot
from segtrial.training.methods.context import Context, Losses
from segtrial.training.patches.group import Group

WEIGHT = 1.0
RAMP = (0.3, 0.6)


@method("self-training", unlabelled=True, whole_masks=True, cost=1.7)
def losses(context: Context, group: Group) -> Losses:
    return learn_pseudo_labels(context, group, group.views[1], group.pseudo_labels)


def learn_pseudo_labels(context: Context, group: Group, images: tf.Tensor, classes: tf.Tensor) -> Losses:
    """The run's loss on the labelled patches, and again on unlabelled `images` with their pseudo-labels."""
    labelled, unlabelled = tf.split(context.student(tf.concat([group.images, images], 0)), 2)
    targets = one_hot(classes, context.classes)
    context.note(targets, unlabelled, targets)
    mismatch = tf.add_n(list(context.loss(unlabelled, targets, tf.ones(classes.shape)).values()))
    return {
        **context.supervised_losses(labelled, group),
        "consistency": context.weight(WEIGHT) * context.ramp(*RAMP) * mismatch,
    }
