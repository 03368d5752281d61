"""Copy-paste (after BCP, Bai et al. 2023, and UniMatch, Yang et al. 2023): swap a box between two patches."""

from segtrial.networks.runtime import tf
from segtrial.plugins.catalogue import method
from segtrial.training.losses import on_augmented, one_hot, pseudo_labels_from, squared_error
from segtrial.training.methods import Context, Losses
from segtrial.training.patches import Group

WEIGHT = 0.5
RAMP = (0.2, 0.5)
BOX_SIDE = 2 / 3
CAUTION = 0.7
"""Added to the teacher's background logit. Soft Dice draws organs too large, and hard pseudo-labels add to that."""


@method("copy-paste", unlabelled=True)
def losses(context: Context, group: Group) -> Losses:
    plain, perturbed = tf.unstack(group.views)
    logits = context.teacher(plain) + CAUTION * one_hot(0, context.classes)
    pseudo, known = on_augmented(pseudo_labels_from(logits), group.lookup)
    box = draw_box(plain.shape[1:4], group.draws[0])
    # Both patches are unlabelled. Pasting between labelled and unlabelled ones, as BCP does, measured worse.
    parts = (perturbed, one_hot(tf.argmax(pseudo, -1), context.classes), known[..., None])
    images, targets, weights = (tf.where(box, tf.roll(part, 1, 0), part) for part in parts)
    labelled, unlabelled = tf.split(context.student(tf.concat([group.images, images], 0)), 2)
    context.note(pseudo, unlabelled, targets)
    # Not soft Dice: it rewards foreground wherever the student is unsure, so pseudo-labels would keep growing.
    mismatch = squared_error(unlabelled, targets, weights)
    return {
        **context.supervised_losses(labelled, group),
        "consistency": context.weight(WEIGHT) * context.ramp(*RAMP) * mismatch,
    }


def draw_box(shape: tf.TensorShape, draws: tf.Tensor) -> tf.Tensor:
    """An (x, y, z, 1) mask of a box at a random place. It spans an axis of size 1 whole."""
    inside = tf.constant(True)
    for side, draw in zip(shape, tf.unstack(draws), strict=True):
        length = round(BOX_SIDE * side)
        offsets = tf.range(side, dtype=tf.float32) - tf.floor(draw * (side - length + 1))
        inside = inside[..., None] & (offsets >= 0) & (offsets < length)
    return inside[..., None]
