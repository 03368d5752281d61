"""A plug-in with a method, a loss and a network. docs/extending.md explains it.

segtrial compare DATA --plugin examples/plugin.py --methods supervised,entropy loss=focal network.name=small
"""

from segtrial import extend  # isort: skip - It sets TensorFlow up, so it comes first.

import keras
import tensorflow as tf
from keras import layers


@extend.method("entropy", unlabelled=True, title="Entropy minimisation")
def losses(context, group):
    """Grandvalet and Bengio (2004): the student should be sure of itself on unlabelled patches too."""
    _, augmented = tf.unstack(group.views)
    # In one batch, so that batch norm sees both kinds of patch together.
    labelled, unlabelled = tf.split(context.student(tf.concat([group.images, augmented], 0)), 2)
    log_p = tf.nn.log_softmax(unlabelled)
    entropy = -tf.reduce_mean(tf.reduce_sum(tf.exp(log_p) * log_p, axis=-1))
    return {
        **context.supervised_losses(labelled, group),
        "entropy": context.weight(0.1) * context.ramp(0.3, 0.6) * entropy,
    }


@extend.loss("focal")
def focal(logits, targets, valid):
    """Lin et al. (2017): cross-entropy in which easy voxels count less. Soft Dice keeps small labels from vanishing."""
    log_p = tf.reduce_sum(targets * tf.nn.log_softmax(logits), axis=-1)
    errors = -tf.square(1 - tf.exp(log_p)) * log_p
    return {
        "focal": tf.reduce_sum(valid * errors) / tf.maximum(tf.reduce_sum(valid), 1),
        "dice": extend.segmentation_losses(logits, targets, valid)["dice"],
    }


@extend.network("small", multiple=(2, 2, 2))
def build(channels, classes):
    """A U-Net of two levels, with batch norm and dropout."""

    def block(x, width):
        x = extend.Conv3D(width, 3, padding="same", use_bias=False)(x)
        return layers.ReLU()(layers.BatchNormalization()(x))

    images = keras.Input((None, None, None, channels))
    fine = block(images, 8)
    coarse = layers.SpatialDropout3D(0.1)(block(block(layers.MaxPooling3D()(fine), 16), 16))
    joined = layers.Concatenate()([fine, layers.UpSampling3D()(coarse)])
    return keras.Model(images, extend.Conv3D(classes, 1)(block(joined, 8)))
