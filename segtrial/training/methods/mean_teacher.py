"""Mean Teacher (Tarvainen and Valpola 2017): the student must agree with its own average on another view."""

from segtrial.networks.runtime import tf
from segtrial.training.losses import one_hot, segmentation_losses, squared_error
from segtrial.training.methods import Context, Losses
from segtrial.training.patches import Group

WEIGHT = 10.0
RAMP = (0.1, 0.4)


def losses(context: Context, group: Group) -> Losses:
    guess = tf.stop_gradient(tf.nn.softmax(context.teacher(group.views[0])))
    labelled, unlabelled = tf.split(context.student(tf.concat([group.images, group.views[1]], 0)), 2)
    weight = context.weight(WEIGHT) * tf.exp(-5 * tf.square(1 - context.ramp(*RAMP)))
    return {
        **segmentation_losses(labelled, one_hot(group.classes, context.classes)),
        "consistency": weight * squared_error(unlabelled, guess),
    }
