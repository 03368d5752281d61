"""A network as a predictor for scan windows."""

import logging
from collections.abc import Callable

import numpy as np

from segtrial.errors import SegtrialError
from segtrial.inference.model import ModelCard
from segtrial.inference.windows import Predictor
from segtrial.networks.runtime import tf
from segtrial.networks.softmax import softmax
from segtrial.networks.unet import UNet
from segtrial.text import by

logger = logging.getLogger(__name__)


def build_network(card: ModelCard, sliced: bool = True, precision: str = "float32") -> UNet:
    return UNet(card.plan.levels, len(card.normalisation), len(card.labels) + 1, card.plan.norm, sliced, precision)


def as_predictor(network: Callable[[tf.Tensor], tf.Tensor]) -> Predictor:
    """From a function to logits. It is traced once for a shape of batch, and the softmax is in float32."""
    traced = tf.function(lambda windows: softmax(network(windows)), autograph=False)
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
