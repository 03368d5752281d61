"""Copy-paste (after BCP, Bai et al. 2023, and UniMatch, Yang et al. 2023): swap a box between two patches."""

from segtrial.networks.runtime import tf
from segtrial.training.losses import guess_from, on_augmented, one_hot, segmentation_losses
from segtrial.training.methods import Context, Losses
from segtrial.training.patches import Group

WEIGHT = 1.0
RAMP = (0.1, 0.4)
BOX_SIDE = 2 / 3
MODE = "uu"
CONFIDENCE = 0.0


def losses(context: Context, group: Group) -> Losses:
    plain, perturbed = tf.unstack(group.views)
    guess, known = on_augmented(guess_from(context.teacher(plain)), group.lookup)
    hard, true = one_hot(tf.argmax(guess, -1), context.classes), one_hot(group.classes, context.classes)
    box = draw_box(plain.shape[1:4], group.draws[0])
    weight = context.weight(WEIGHT) * context.ramp(*RAMP)
    known = known[..., None]
    if MODE == "bcp":
        box = box & (context.progress > RAMP[0])
        images = tf.concat([tf.where(box, perturbed, group.images), tf.where(box, group.images, perturbed)], 0)
        targets = tf.concat([tf.where(box, hard, true), tf.where(box, true, hard)], 0)
        weights = tf.concat([tf.where(box, weight * known, 1.0), tf.where(box, 1.0, weight * known)], 0)
        logits = context.student(images)
        context.note(guess, logits, targets)
        return segmentation_losses(logits, targets, weights)
    if MODE == "uu":
        images, targets, known = (tf.where(box, tf.roll(part, 1, 0), part) for part in (perturbed, hard, known))
    elif MODE == "none":
        images, targets = perturbed, hard
    else:
        images, targets, known = (
            tf.where(box, group.images, perturbed),
            tf.where(box, true, hard),
            tf.where(box, 1.0, known),
        )
    labelled, unlabelled = tf.split(context.student(tf.concat([group.images, images], 0)), 2)
    context.note(guess, unlabelled, targets)
    return {
        **segmentation_losses(labelled, true),
        "consistency": weight * tf.add_n(list(segmentation_losses(unlabelled, targets, known).values())),
    }


def draw_box(shape: tf.TensorShape, draws: tf.Tensor) -> tf.Tensor:
    """An (x, y, z, 1) mask of a box at a random place. It spans an axis of size 1 whole."""
    inside = tf.constant(True)
    for side, draw in zip(shape, tf.unstack(draws), strict=True):
        length = round(BOX_SIDE * side)
        offsets = tf.range(side, dtype=tf.float32) - tf.floor(draw * (side - length + 1))
        inside = inside[..., None] & (offsets >= 0) & (offsets < length)
    return inside[..., None]
