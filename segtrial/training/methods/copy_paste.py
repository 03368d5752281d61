"""Copy-paste (after BCP, Bai et al. 2023, and UniMatch, Yang et al. 2023): swap a box between two patches."""

from segtrial.networks.runtime import tf
from segtrial.training.losses import guess_from, on_augmented, one_hot, segmentation_losses, squared_error
from segtrial.training.methods import Context, Losses
from segtrial.training.patches import Group

WEIGHT = 0.5
RAMP = (0.2, 0.5)
BOX_SIDE = 2 / 3
CAUTION = 0.7
"""Added to the teacher's background logit. Soft Dice draws organs too large, and hard guesses would add to that."""


def losses(context: Context, group: Group) -> Losses:
    plain, perturbed = tf.unstack(group.views)
    logits = context.teacher(plain) + CAUTION * one_hot(0, context.classes)
    guess, known = on_augmented(guess_from(logits), group.lookup)
    box = draw_box(plain.shape[1:4], group.draws[0])
    # Both patches are unlabelled. Pasting between labelled and unlabelled ones, as BCP does, measured worse.
    parts = (perturbed, one_hot(tf.argmax(guess, -1), context.classes), known[..., None])
    images, targets, weights = (tf.where(box, tf.roll(part, 1, 0), part) for part in parts)
    labelled, unlabelled = tf.split(context.student(tf.concat([group.images, images], 0)), 2)
    context.note(guess, unlabelled, targets)
    # Not soft Dice: it rewards foreground wherever the student is unsure, so the guesses would grow and grow.
    mismatch = squared_error(unlabelled, targets, weights)
    return {
        **segmentation_losses(labelled, one_hot(group.classes, context.classes)),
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
