"""Mean Teacher (Tarvainen and Valpola 2017): the student must agree with its own average on a harder view."""

from segtrial.networks.runtime import tf
from segtrial.plugins.catalogue import method
from segtrial.training.losses import on_augmented, pseudo_labels_from, squared_error
from segtrial.training.methods.context import Context, Losses
from segtrial.training.patches.group import Group

WEIGHT = 0.25
RAMP = (0.1, 0.4)
TEMPERATURE = 0.5


@method("mean-teacher", unlabelled=True, cost=1.9, title="Mean Teacher")
def losses(context: Context, group: Group) -> Losses:
    plain, perturbed = tf.unstack(group.views)
    pseudo, known = on_augmented(pseudo_labels_from(context.teacher(plain), TEMPERATURE), group.lookup)
    labelled, unlabelled = tf.split(context.student(tf.concat([group.images, perturbed], 0)), 2)
    context.note(pseudo, unlabelled, pseudo)
    weight = context.weight(WEIGHT) * tf.exp(-5 * tf.square(1 - context.ramp(*RAMP)))
    return {
        **context.supervised_losses(labelled, group),
        "consistency": weight * squared_error(unlabelled, pseudo, known),
    }
