"""Copy-paste (after BCP, Bai et al. 2023, and UniMatch, Yang et al. 2023): swap a box between two patches."""

from segtrial.networks.runtime import tf
from segtrial.plugins.catalogue import method
from segtrial.training.methods.context import Context, Losses
from segtrial.training.methods.self_training import learn_pseudo_labels
from segtrial.training.patches.group import Group

BOX_SIDE = 2 / 3


@method("copy-paste", unlabelled=True, whole_masks=True, cost=1.7)
def losses(context: Context, group: Group) -> Losses:
    images, classes = group.views[1], group.pseudo_labels
    box = draw_box(images.shape[1:4], group.draws[0])
    # Both patches are unlabelled. Pasting between labelled and unlabelled ones, as BCP does, measured worse.
    images = tf.where(box, tf.roll(images, 1, 0), images)
    classes = tf.where(box[..., 0], tf.roll(classes, 1, 0), classes)
    return learn_pseudo_labels(context, group, images, classes)


def draw_box(shape: tf.TensorShape, draws: tf.Tensor) -> tf.Tensor:
    """An (x, y, z, 1) mask of a box at a random place. It spans an axis of size 1 whole."""
    inside = tf.constant(True)
    for side, draw in zip(shape, tf.unstack(draws), strict=True):
        length = round(BOX_SIDE * side)
        offsets = tf.range(side, dtype=tf.float32) - tf.floor(draw * (side - length + 1))
        inside = inside[..., None] & (offsets >= 0) & (offsets < length)
    return inside[..., None]
