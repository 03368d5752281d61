"""MixMatch (Berthelot et al. 2019): sharpen the pseudo-labels, then blend unlabelled patches with any others."""

import numpy as np
from scipy import special

from segtrial.networks.runtime import tf
from segtrial.plugins.catalogue import method
from segtrial.training.losses import on_augmented, one_hot, pseudo_labels_from, squared_error
from segtrial.training.methods.context import Context, Losses
from segtrial.training.patches.group import Group
from segtrial.training.patches.interpolation import BACKGROUND

WEIGHT = 0.25
RAMP = (0.2, 0.5)
TEMPERATURE = 0.5
ALPHA = 0.75
_QUANTILES = 256


@method("mixmatch", unlabelled=True, cost=2.1, title="MixMatch")
def losses(context: Context, group: Group) -> Losses:
    plain, augmented = tf.split(pseudo_labels_from(context.teacher(tf.concat(tf.unstack(group.views), 0))), 2)
    moved, known = on_augmented(plain, group.lookup)
    # Average both views. Use only the augmented one outside the plain view, and only the plain one on known background.
    plain_weight = tf.where(group.lookup == BACKGROUND, 1.0, known / 2)
    pseudo = sharpen(augmented + plain_weight[..., None] * (moved - augmented))
    images = tf.concat([group.images, group.views[1]], 0)
    targets = tf.concat([one_hot(group.classes, context.classes), pseudo], 0)
    ramp, weights = context.ramp(*RAMP), None
    if group.partial:
        targets, weights = _without_unknown(targets, group, ramp)
    # Labelled patches are partners, but stay as they are: blended, the few true borders would be lost.
    images, targets = (tf.split(part, 2)[1] for part in mix(images, targets, ramp, group.draws))
    labelled, unlabelled = tf.split(context.student(tf.concat([group.images, images], 0)), 2)
    context.note(pseudo, unlabelled, targets)
    return {
        **context.supervised_losses(labelled, group),
        "consistency": context.weight(WEIGHT) * ramp * squared_error(unlabelled, targets, weights),
    }


def _without_unknown(targets: tf.Tensor, group: Group, ramp: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The targets with background in unknown voxels, and weights that are 0 wherever those are blended in."""
    may_hide = tf.reduce_any(group.undrawn, axis=1)[:, None, None, None] & (group.classes == 0)
    unknown = tf.cast((group.valid == 0) | may_hide, tf.float32)
    unknown = tf.concat([unknown, tf.zeros_like(unknown)], 0)[..., None]
    blended = tf.split(mix(unknown, unknown, ramp, group.draws)[0], 2)[1]
    return tf.where(unknown > 0, one_hot(0, targets.shape[-1]), targets), tf.cast(blended == 0, tf.float32)


def sharpen(probabilities: tf.Tensor) -> tf.Tensor:
    powered = probabilities ** (1 / TEMPERATURE)
    return powered / tf.reduce_sum(powered, axis=-1, keepdims=True)


def mix(images: tf.Tensor, targets: tf.Tensor, strength: tf.Tensor, draws: tf.Tensor) -> list[tf.Tensor]:
    """Blend each sample, image and target alike, with a shuffled partner that gets the lesser weight."""
    quantiles = special.betaincinv(ALPHA, ALPHA, np.linspace(0, 0.5, _QUANTILES)).astype(np.float32)
    partner_weight = strength * tf.gather(quantiles, tf.cast(draws[:, 0] * _QUANTILES, tf.int32))
    partner_weight, partners = tf.reshape(partner_weight, [-1, 1, 1, 1, 1]), tf.argsort(draws[:, 1])
    return [part + partner_weight * (tf.gather(part, partners) - part) for part in (images, targets)]
