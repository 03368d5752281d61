"""Mean Teacher (Tarvainen and Valpola 2017): the student must agree with its own average on a harder view."""

from segtrial.networks.runtime import tf
from segtrial.training.losses import guess_from, on_augmented, one_hot, segmentation_losses, squared_error
from segtrial.training.methods import Context, Losses
from segtrial.training.patches import Group

WEIGHT = 0.25
RAMP = (0.1, 0.4)
TEMPERATURE = 0.5


def losses(context: Context, group: Group) -> Losses:
    plain, perturbed = tf.unstack(group.views)
    guess, known = on_augmented(guess_from(context.teacher(plain), TEMPERATURE), group.lookup)
    labelled, unlabelled = tf.split(context.student(tf.concat([group.images, perturbed], 0)), 2)
    context.note(guess, unlabelled, guess)
    weight = context.weight(WEIGHT) * tf.exp(-5 * tf.square(1 - context.ramp(*RAMP)))
    return {
        **segmentation_losses(labelled, one_hot(group.classes, context.classes)),
        "consistency": weight * squared_error(unlabelled, guess, known),
    }
