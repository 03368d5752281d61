"""A network as a predictor for scan windows."""

import functools
import os
from collections.abc import Callable

import numpy as np

from segtrial.data.intensity import rescaling
from segtrial.errors import InputError
from segtrial.models.card import ModelCard
from segtrial.models.predictors import DevicePredictor, Predictor, in_smaller_batches
from segtrial.models.saved import SavedModel
from segtrial.networks.builders import build, build_trained, sample_logits
from segtrial.networks.ensemble import Ensemble
from segtrial.networks.precision import fastest_precision
from segtrial.networks.runtime import MEMORY_ERRORS, has_gpu, keras, tf
from segtrial.networks.softmax import softmax
from segtrial.networks.spec import abilities_of
from segtrial.networks.weights import assign, named_weights
from segtrial.settings import Window
from segtrial.text import format_size

_LOGIT_TOLERANCE = 0.02
"""A fraction of the largest logit. It allows for another processor's rounding."""
FLOAT32_VARIABLE = "SEGTRIAL_PREDICT_FLOAT32"
"""If this environment variable is 1, a saved model predicts in float32 on a GPU too."""


def build_network(card: ModelCard, sliced: bool = True, precision: str = "float32", seed: int = 0) -> keras.Layer:
    """The card's network with new, random weights."""
    shape = (*card.plan.patch, card.channels)
    return build(card.plan.network, shape, card.labels.classes, seed=seed, sliced=sliced, precision=precision)


def load_network(model: SavedModel, precision: str = "float32") -> keras.Layer:
    """The network of the stage that draws the mask."""
    card, spec = model.card, model.card.plan.network
    if wanted := card.stages[-1].members:
        members = [load_network(member, precision) for member in model.members()]
        return Ensemble(members, [rescaling(card.normalisation, each) for each in wanted])
    network = build_trained(spec, shape := (*card.plan.patch, card.channels), card.labels.classes, precision)
    assign(named_weights(network), model.last_weights)
    if expected := spec.sample_logits:
        tolerance = _LOGIT_TOLERANCE * np.abs(expected).max()
        if not np.allclose(sample_logits(network, shape), expected, rtol=0, atol=tolerance):
            raise InputError(
                f"The network '{spec.name}' no longer computes what it did when this model was trained. Restore the "
                "plug-in from that run's artifacts in MLflow, under plugins/, and give a changed network a new name."
            )
    return network


def load_predictor(model: SavedModel, window: Window) -> Predictor:
    """The last stage's network, once it is known to follow `window`."""
    card, name, abilities = model.card, model.card.plan.network.name, model.card.plan.network.abilities
    if window.half_precision and not abilities.half_precision:
        raise InputError(f"The network '{name}' predicts in float32 only. Leave window.half_precision off.")
    network = load_network(model, prediction_precision(name, window))
    if not abilities.any_window and window.roi and window.roi != card.plan.patch:
        _require_window(network, name, (*window.roi, card.channels))
    return as_predictor(network)


def prediction_precision(network_name: str, window: Window) -> str:
    """The number type of the convolutions. On a GPU, the U-Net has 16 bits unless the environment asks for float32.

    `half_precision: false` cannot ask for it, since that is the default, which nearly every stored model has.
    """
    by_default = has_gpu() and abilities_of(network_name).half_precision and os.environ.get(FLOAT32_VARIABLE) != "1"
    return fastest_precision() if window.half_precision or by_default else "float32"


def with_sample_logits(model: SavedModel) -> SavedModel:
    """A newly trained model, with what `load_network` needs to tell that its plug-in's code has changed."""
    card, plan = model.card, model.card.plan
    if not plan.network.needs_plugin:
        return model
    logits = sample_logits(load_network(model), (*plan.patch, card.channels))
    network = plan.network.model_copy(update={"sample_logits": logits})
    return SavedModel(card.with_stage(plan=plan.model_copy(update={"network": network})), model.weights)


def as_predictor(network: Callable[[tf.Tensor], tf.Tensor], on_device: bool | None = None) -> Predictor:
    """Wrap a function that gives logits. It is traced once for each shape of batch, and the softmax is in float32.

    `on_device` says whether TensorFlow also blends the windows, in place of NumPy. By default it does if it has a GPU.
    """
    if isinstance(network, keras.Layer):
        network = functools.partial(network, training=False)
    traced = tf.function(lambda windows: softmax(tf.cast(network(windows), tf.float32)), autograph=False)
    predictor = within_memory(lambda windows: traced(windows).numpy())
    if on_device is None:
        on_device = has_gpu()
    return DevicePredictor(predictor, network) if on_device else predictor


def within_memory(predictor: Predictor) -> Predictor:
    """Halve the batch for good whenever it runs out of memory. That changes no result."""
    return in_smaller_batches(predictor, MEMORY_ERRORS)


def _require_window(network: Callable, name: str, shape: tuple[int, ...]) -> None:
    """A plug-in's network may take only one size, or need a larger multiple than it says."""
    try:
        fits = tuple(network(np.zeros((1, *shape), np.float32), training=False).shape[1:4]) == shape[:3]
    except ValueError:
        fits = False
    if not fits:
        raise InputError(f"The network '{name}' cannot take a window of {format_size(shape[:3])}. Leave --roi out.")
