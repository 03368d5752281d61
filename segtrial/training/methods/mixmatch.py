"""MixMatch (Berthelot et al. 2019): guess sharpened labels, then mix labelled and unlabelled patches."""

from segtrial.networks.runtime import tf
from segtrial.training.losses import guess_from, one_hot, segmentation_losses, squared_error
from segtrial.training.methods import Context, Losses
from segtrial.training.patches import Group

WEIGHT = 1.0
TEACHER = 0
RAMP = (0.1, 0.4)
TEMPERATURE = 0.5
ALPHA = 0.75


def losses(context: Context, group: Group) -> Losses:
    # The views share one geometry, so their guesses describe the same voxels.
    guesses = guess_from((context.teacher if TEACHER else context.student)(tf.concat(tf.unstack(group.views), 0)))
    guess = sharpen(tf.add_n(tf.split(guesses, 2)) / 2)
    images = tf.concat([group.images, group.views[1]], 0)
    targets = tf.concat([one_hot(group.classes, context.classes), guess], 0)
    # Mixing is ramped in with the loss, since early guesses are noise that would spoil the true labels.
    ramp = context.ramp(*RAMP)
    images, targets = mix(images, targets, ramp, group.seed)
    labelled, unlabelled = tf.split(context.student(images), 2)
    labelled_targets, unlabelled_targets = tf.split(targets, 2)
    context.note(guess, unlabelled, unlabelled_targets)
    return {
        **segmentation_losses(labelled, labelled_targets),
        "consistency": context.weight(WEIGHT) * ramp * squared_error(unlabelled, unlabelled_targets),
    }


def sharpen(probabilities: tf.Tensor) -> tf.Tensor:
    powered = probabilities ** (1 / TEMPERATURE)
    return powered / tf.reduce_sum(powered, axis=-1, keepdims=True)


def mix(images: tf.Tensor, targets: tf.Tensor, strength: tf.Tensor, seed: tf.Tensor) -> list[tf.Tensor]:
    """Blend each sample, image and target alike, with a shuffled partner that gets the lesser share."""
    count = images.shape[0]
    seeds = tf.random.split(seed, 2)
    gammas = tf.random.stateless_gamma([2, count, 1, 1, 1, 1], seeds[0], ALPHA)
    partner_share = strength * tf.reduce_min(gammas, 0) / tf.reduce_sum(gammas, 0)
    partners = tf.argsort(tf.random.stateless_uniform([count], seeds[1]))
    return [part + partner_share * (tf.gather(part, partners) - part) for part in (images, targets)]
