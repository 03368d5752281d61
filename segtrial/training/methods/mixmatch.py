"""MixMatch (Berthelot et al. 2019): guess sharpened labels, then blend unlabelled patches with any others."""

import numpy as np
from scipy import stats

from segtrial.networks.runtime import tf
from segtrial.training.losses import guess_from, on_augmented, one_hot, segmentation_losses, squared_error
from segtrial.training.methods import Context, Losses
from segtrial.training.patches import Group
from segtrial.training.sampling import BACKGROUND

WEIGHT = 0.25
RAMP = (0.2, 0.5)
TEMPERATURE = 0.5
ALPHA = 0.75
_QUANTILES = 256


def losses(context: Context, group: Group) -> Losses:
    plain, augmented = tf.split(guess_from(context.teacher(tf.concat(tf.unstack(group.views), 0))), 2)
    moved, known = on_augmented(plain, group.lookup)
    say = tf.where(group.lookup == BACKGROUND, 1.0, known / 2)
    guess = sharpen(augmented + say[..., None] * (moved - augmented))
    images = tf.concat([group.images, group.views[1]], 0)
    targets = tf.concat([one_hot(group.classes, context.classes), guess], 0)
    ramp = context.ramp(*RAMP)
    # Labelled patches are partners, but stay as they are: blended, the few true borders would be lost.
    images, targets = (tf.split(part, 2)[1] for part in mix(images, targets, ramp, group.draws))
    labelled, unlabelled = tf.split(context.student(tf.concat([group.images, images], 0)), 2)
    context.note(guess, unlabelled, targets)
    return {
        **segmentation_losses(labelled, one_hot(group.classes, context.classes)),
        "consistency": context.weight(WEIGHT) * ramp * squared_error(unlabelled, targets),
    }


def sharpen(probabilities: tf.Tensor) -> tf.Tensor:
    powered = probabilities ** (1 / TEMPERATURE)
    return powered / tf.reduce_sum(powered, axis=-1, keepdims=True)


def mix(images: tf.Tensor, targets: tf.Tensor, strength: tf.Tensor, draws: tf.Tensor) -> list[tf.Tensor]:
    """Blend each sample, image and target alike, with a shuffled partner that gets the lesser share."""
    quantiles = stats.beta.ppf(np.linspace(0, 0.5, _QUANTILES), ALPHA, ALPHA).astype(np.float32)
    partner_share = strength * tf.gather(quantiles, tf.cast(draws[:, 0] * _QUANTILES, tf.int32))
    partner_share, partners = tf.reshape(partner_share, [-1, 1, 1, 1, 1]), tf.argsort(draws[:, 1])
    return [part + partner_share * (tf.gather(part, partners) - part) for part in (images, targets)]
