"""A network as a predictor for scan windows."""

import functools
import logging
from collections.abc import Callable

import numpy as np

from segtrial.errors import SegtrialError
from segtrial.inference.model import ModelCard, SavedModel
from segtrial.inference.windows import Predictor
from segtrial.networks.builders import build, build_trained
from segtrial.networks.runtime import keras, tf
from segtrial.networks.softmax import softmax
from segtrial.networks.weights import assign, named_weights
from segtrial.text import by

logger = logging.getLogger(__name__)


def build_network(card: ModelCard, sliced: bool = True, precision: str = "float32", seed: int = 0) -> keras.Layer:
    """The card's network with new, random weights."""
    shape = (*card.plan.patch, card.channels)
    return build(card.plan.network, shape, card.labels.classes, seed=seed, sliced=sliced, precision=precision)


def load_network(model: SavedModel, precision: str = "float32") -> keras.Layer:
    card = model.card
    network = build_trained(card.plan.network, (*card.plan.patch, card.channels), card.labels.classes, precision)
    assign(named_weights(network), model.weights)
    return network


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
