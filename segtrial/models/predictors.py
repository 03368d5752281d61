"""What a predictor is, and batches of windows that fit the memory or a network's fixed batch size."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from segtrial.errors import SegtrialError
from segtrial.text import format_size

logger = logging.getLogger(__name__)
Predictor = Callable[[np.ndarray], np.ndarray]
"""Maps (batch, x, y, z, channels) windows to (batch, x, y, z, classes) scores. Every call has the same shape."""


@dataclass(frozen=True)
class DevicePredictor:
    """A predictor whose network also takes tensors, so that a scan's windows can be blended on the GPU."""

    on_arrays: Predictor
    logits: Callable
    """Maps a tensor of windows to a tensor of logits."""

    def __call__(self, windows: np.ndarray) -> np.ndarray:
        return self.on_arrays(windows)


def in_smaller_batches(predictor: Predictor, memory_errors: tuple[type[Exception], ...]) -> Predictor:
    """Halve the batch for good whenever it runs out of memory. That changes no result."""
    most: int | None = None

    def predict(windows: np.ndarray) -> np.ndarray:
        nonlocal most
        size = min(most or len(windows), len(windows))
        try:
            parts = [predictor(windows[first : first + size]) for first in range(0, len(windows), size)]
        except memory_errors as error:
            if size == 1:
                raise SegtrialError(
                    f"A window of {format_size(windows.shape[1:4])} ran out of memory. Lower --roi."
                ) from error
            most = size // 2
            logger.warning("%d windows at once ran out of memory, so it is %d from here on.", size, most)
            return predict(windows)
        return np.concatenate(parts) if parts[1:] else parts[0]

    return predict


def in_batches_of(size: int, predictor: Predictor) -> Predictor:
    """Let a model with a fixed batch size take any number of windows. The last batch is filled with repeats."""

    def predict(windows: np.ndarray) -> np.ndarray:
        batches = math.ceil(len(windows) / size)
        filled = np.resize(windows, (batches * size, *windows.shape[1:]))
        return np.concatenate([predictor(part) for part in np.split(filled, batches)])[: len(windows)]

    return predict
