"""Losses on (batch, x, y, z, classes) logits. Each is fused by XLA, as it works at full resolution."""

import numpy as np

from segtrial.networks.runtime import fused, tf
from segtrial.networks.softmax import classes_first, log_softmax, softmax
from segtrial.plugins import catalogue
from segtrial.training.patches.interpolation import UNKNOWN

_SMOOTHING_VOXELS = 1.0
_LOG_DICE_WEIGHT = 0.15
"""The weight of -log(Dice), which is added to 1 - Dice. Used alone, it slows the first hundred steps."""
_FALSE_LESION_WEIGHT = 0.05
_LEAST_FOREGROUND = 0.002
_LEAST_PROBABILITY = 1e-20
_MASKED_LOGIT = -1e4
"""A logit whose probability is 0, and whose product with a target of 0 is still finite."""


@catalogue.loss("dice-ce")
@fused
def segmentation_losses(logits: tf.Tensor, targets: tf.Tensor, valid: tf.Tensor | None = None) -> dict[str, tf.Tensor]:
    """Compute cross-entropy, and a soft Dice loss with a log term for the labels that the targets hold.

    Targets are probabilities, hard or soft. `valid` is (batch, x, y, z): 1 for the voxels that count and 0 for the
    others. All count if it is not given.
    """
    cross_entropy, dice, present = _cross_entropy_and_dice(logits, targets, valid)
    # The gradient of Dice fades as a label's probabilities do, so a small organ that falls behind would be lost for
    # good. That of its logarithm does not fade (Wong et al. 2018).
    shortfall = 1 - dice - _LOG_DICE_WEIGHT * tf.math.log(dice)
    return {"cross_entropy": cross_entropy, "dice": tf.reduce_mean(tf.where(present, shortfall, 0.0))}


@catalogue.loss("plain-dice-ce")
@fused
def plain_losses(logits: tf.Tensor, targets: tf.Tensor, valid: tf.Tensor | None = None) -> dict[str, tf.Tensor]:
    """Cross-entropy and 1 - soft Dice, as most papers have them."""
    cross_entropy, dice, _ = _cross_entropy_and_dice(logits, targets, valid)
    return {"cross_entropy": cross_entropy, "dice": 1 - tf.reduce_mean(dice)}


def _cross_entropy_and_dice(logits: tf.Tensor, targets: tf.Tensor, valid: tf.Tensor | None) -> tuple[tf.Tensor, ...]:
    """The mean cross-entropy, each label's soft Dice, and whether the targets hold each label."""
    valid = tf.ones(logits.shape[:-1]) if valid is None else valid
    counts = tf.reshape(valid > 0, [-1])
    log_probabilities = log_softmax(classes_first(logits))
    probabilities = tf.where(counts, tf.exp(log_probabilities), 0.0)
    targets = tf.where(counts, classes_first(targets), 0.0)
    # Dice over the whole batch, because a single patch often lacks a label altogether.
    overlap = tf.reduce_sum(probabilities * targets, axis=1)[1:]
    total = tf.reduce_sum(probabilities + targets, axis=1)[1:]
    dice = (2 * overlap + _SMOOTHING_VOXELS) / (total + _SMOOTHING_VOXELS)
    voxels = tf.maximum(tf.reduce_sum(valid), 1.0)
    cross_entropy = -tf.reduce_sum(tf.reduce_sum(targets * log_probabilities, axis=0)) / voxels
    return cross_entropy, dice, tf.reduce_sum(targets, axis=1)[1:] > 0


@fused
def false_lesion_loss(logits: tf.Tensor, targets: tf.Tensor, valid: tf.Tensor, lesions: tuple[int, ...]) -> tf.Tensor:
    """Punish these classes' probabilities in each patch that lacks them, by the logarithm of their sum.

    Dice ignores such a patch, and cross-entropy hardly notices a few voxels. A logarithm is steepest for the last ones.
    """
    probabilities, losses = softmax(logits), []
    for index in lesions:
        marked, drawn = (tf.reduce_sum(each[..., index] * valid, [1, 2, 3]) for each in (probabilities, targets))
        losses.append(tf.where(drawn == 0, tf.math.log1p(marked), 0.0))
    return _FALSE_LESION_WEIGHT * tf.reduce_mean(losses)


@fused
def squared_error(logits: tf.Tensor, targets: tf.Tensor, weights: tf.Tensor | None = None) -> tf.Tensor:
    """The squared difference between the softmax and target probabilities, divided by the amount of foreground.

    A plain mean would fade as the organ fills less of the patch, so that no one weight would suit both a
    tight crop and a whole CT scan. `weights` are (batch, x, y, z), and 1 if not given.
    """
    probabilities, targets = tf.exp(log_softmax(classes_first(logits))), classes_first(targets)
    foreground = tf.stop_gradient(tf.reduce_mean(1 - (probabilities[0] + targets[0]) / 2))
    weights = 1.0 if weights is None else tf.reshape(weights, [-1])
    errors = weights * tf.reduce_sum(tf.square(probabilities - targets), 0)
    return tf.reduce_mean(errors) / (foreground + _LEAST_FOREGROUND)


@fused
def with_undrawn_as_background(logits: tf.Tensor, classes: tf.Tensor, undrawn: tf.Tensor) -> tf.Tensor:
    """Merge the logits of undrawn labels into the background's, wherever the mask is 0.

    A 0 in a partial mask may hide such a label, so no loss should punish it. `undrawn` is (batch, classes).
    """
    hidden = undrawn[:, None, None, None, :] & (classes == 0)[..., None]
    is_background = tf.range(logits.shape[-1]) == 0
    merged = tf.reduce_logsumexp(tf.where(hidden | is_background, logits, _MASKED_LOGIT), -1, keepdims=True)
    return tf.where(is_background, merged, tf.where(hidden, _MASKED_LOGIT, logits))


def without_undrawn_overlaps(logits: tf.Tensor, undrawn: tf.Tensor, members: np.ndarray) -> tf.Tensor:
    """Merge each overlap's logit into that of the class which its drawn labels alone would give.

    A mask that lacks a label cannot say whether that overlaps the others. `members` is (classes, labels) booleans.
    """
    visible = members & ~undrawn[:, None, 1 : 1 + members.shape[1]]
    # The background is left to `with_undrawn_as_background`.
    looks_like = tf.reduce_all(visible[:, :, None] == members, -1) & members.any(axis=1)
    looks_like |= tf.eye(len(members), dtype=tf.bool) & ~tf.reduce_any(looks_like, -1, keepdims=True)
    merged = tf.einsum("bxyzc,bcd->bxyzd", softmax(logits), tf.cast(looks_like, tf.float32))
    return tf.math.log(tf.maximum(merged, _LEAST_PROBABILITY))


def pseudo_labels_from(logits: tf.Tensor, temperature: float = 1.0) -> tf.Tensor:
    """Probabilities that pass no gradient back. A temperature below 1 sharpens them."""
    return softmax(tf.stop_gradient(logits) / temperature)


def on_augmented(pseudo: tf.Tensor, lookup: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Move pseudo-labels from the plain views to the augmented ones.

    Also returns (batch, x, y, z) weights, which are 0 where an augmented voxel lies outside the plain view.
    """
    voxels = tf.reshape(pseudo, [pseudo.shape[0], -1, pseudo.shape[-1]])
    # An extra voxel of plain background, in front.
    voxels = tf.concat([one_hot(tf.zeros([pseudo.shape[0], 1], tf.int32), pseudo.shape[-1]), voxels], 1)
    return tf.gather(voxels, tf.maximum(lookup + 1, 0), batch_dims=1), tf.cast(lookup != UNKNOWN, tf.float32)


def one_hot(classes: tf.Tensor, count: int) -> tf.Tensor:
    return tf.one_hot(classes, count, dtype=tf.float32)
