"""Calls to a plug-in's method, loss and network, with checks of what they return."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from segtrial.networks.runtime import keras, tf
from segtrial.plugins.catalogue import Definition
from segtrial.plugins.faults import fault_at, faults_in
from segtrial.training.methods.context import Losses


def checked_losses(definition: Definition) -> Callable[..., Losses]:
    """Wrap a method or a loss so that its result is checked. A single unnamed loss is named after the plug-in."""
    if definition.built_in:
        return definition.function

    def call(*arguments: Any) -> Losses:
        with faults_in(definition.function, f"the {definition}"):
            returned = definition.function(*arguments)
        losses = returned if isinstance(returned, Mapping) and returned else {definition.name: returned}
        return {name: _scalar(definition, name, value) for name, value in losses.items()}

    return call


def checked_logits(definition: Definition, network: keras.Layer, training: bool) -> Callable[[tf.Tensor], tf.Tensor]:
    """A network as a function from images to float32 logits."""

    def call(images: tf.Tensor) -> tf.Tensor:
        if definition.built_in:
            return network(images, training=training)
        with faults_in(definition.function, f"the {definition}"):
            logits = network(images, training=training)
        if not tf.is_tensor(logits) or not logits.shape[:-1].is_compatible_with(images.shape[:-1]):
            raise fault_at(
                definition.function,
                f"in training, the {definition} must give one tensor of logits for each voxel of {images.shape}; "
                f"it gave {_shown(logits)}.",
            )
        return tf.cast(tf.ensure_shape(logits, [*images.shape[:-1], None]), tf.float32)

    return call


def _scalar(definition: Definition, name: Any, value: Any) -> tf.Tensor:
    # Each is logged as `loss/NAME`, beside `loss/total`.
    if not (isinstance(name, str) and re.fullmatch(r"\w[\w .-]{0,99}", name)) or name == "total":
        raise fault_at(
            definition.function,
            f"the {definition} names a loss {name!r}. Use letters, digits, spaces and _.- but not the name 'total'.",
        )
    if not (isinstance(value, int | float) or (tf.is_tensor(value) and value.shape.rank == 0)):
        raise fault_at(
            definition.function,
            f"the {definition} must return scalar losses by name, but '{name}' is {_shown(value)}. "
            "Return a tensor that is reduced to one number, as by tf.reduce_mean.",
        )
    return tf.cast(value, tf.float32)


def _shown(value: Any) -> str:
    return f"a tensor of shape {value.shape}" if tf.is_tensor(value) else repr(value)[:80]
