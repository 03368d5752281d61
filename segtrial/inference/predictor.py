"""A network as a predictor for scan windows."""

import functools
import logging
from collections.abc import Callable

import numpy as np

from segtrial.errors import InputError, SegtrialError
from segtrial.inference.model import ModelCard, SavedModel
from segtrial.inference.windows import Predictor
from segtrial.networks.builders import build, build_trained, sample_logits
from segtrial.networks.runtime import keras, tf
from segtrial.networks.softmax import softmax
from segtrial.networks.weights import assign, named_weights
from segtrial.text import by

logger = logging.getLogger(__name__)

_LOGIT_TOLERANCE = 0.02
"""A fraction of the largest logit. It allows for another processor's rounding."""


def build_network(card: ModelCard, sliced: bool = True, precision: str = "float32", seed: int = 0) -> keras.Layer:
    """The card's network with new, random weights."""
    shape = (*card.plan.patch, card.channels)
    return build(card.plan.network, shape, card.labels.classes, seed=seed, sliced=sliced, precision=precision)


def load_network(model: SavedModel, precision: str = "float32") -> keras.Layer:
    """The network of the stage that draws the mask."""
    card, spec = model.card, model.card.plan.network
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


def with_sample_logits(model: SavedModel) -> SavedModel:
    """A newly trained model, with what `load_network` needs to tell that its plug-in's code has changed."""
    card, plan = model.card, model.card.plan
    if not plan.network.needs_plugin:
        return model
    logits = sample_logits(load_network(model), (*plan.patch, card.channels))
    network = plan.network.model_copy(update={"sample_logits": logits})
    return SavedModel(card.with_stage(plan=plan.model_copy(update={"network": network})), model.weights)


def as_predictor(network: Callable[[tf.Tensor], tf.Tensor]) -> Predictor:
    """Wrap a function that gives logits. It is traced once for each shape of batch, and the softmax is in float32."""
    if isinstance(network, keras.Layer):
        network = functools.partial(network, training=False)
    traced = tf.function(lambda windows: softmax(tf.cast(network(windows), tf.float32)), autograph=False)
    return within_memory(lambda windows: traced(windows).numpy())


def within_memory(predictor: Predictor) -> Predictor:
    """Halve the batch for good whenever it runs out of memory. That changes no result."""
    most: int | None = None

    def predict(windows: np.ndarray) -> np.ndarray:
        nonlocal most
        size = min(most or len(windows), len(windows))
        try:
            parts = [predictor(windows[first : first + size]) for first in range(0, len(windows), size)]
        except (tf.errors.ResourceExhaustedError, MemoryError) as error:
            if size == 1:
                raise SegtrialError(f"A window of {by(windows.shape[1:4])} ran out of memory. Lower --roi.") from error
            most = size // 2
            logger.warning("%d windows at once ran out of memory, so it is %d from here on.", size, most)
            return predict(windows)
        return np.concatenate(parts) if parts[1:] else parts[0]

    return predict
