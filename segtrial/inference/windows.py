"""Scan windows over a volume of any size, blended with Gaussian weights."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

Predictor = Callable[[np.ndarray], np.ndarray]
"""From (batch, x, y, z, channels) windows, always of one shape, to (batch, x, y, z, classes) scores."""


def window_starts(size: int, roi: int, overlap: float) -> list[int]:
    """Evenly spread starts on one axis.

    >>> window_starts(110, 64, 0.5)
    [0, 23, 46]
    """
    if size <= roi:
        return [0]
    count = math.ceil((size - roi) / max(1, roi * (1 - overlap))) + 1
    return np.linspace(0, size - roi, count).round().astype(int).tolist()


def count_windows(shape: Sequence[int], roi: Sequence[int], overlap: float) -> int:
    return math.prod(len(window_starts(size, side, overlap)) for size, side in zip(shape, roi, strict=True))


def gaussian_weights(roi: Sequence[int]) -> np.ndarray:
    """(x, y, z) float32 weights with sigma = roi / 8. The corners' 4e-11 would vanish in float16."""
    x, y, z = (np.exp(-0.5 * ((np.arange(side) - (side - 1) / 2) / (side / 8)) ** 2) for side in roi)
    return (x[:, None, None] * y[:, None] * z).astype(np.float32)


def scan_windows(
    volume: np.ndarray,
    predictor: Predictor,
    roi: Sequence[int],
    overlap: float = 0.5,
    batch: int = 1,
    padding: np.ndarray | float = 0.0,
) -> np.ndarray:
    """Blended (x, y, z, classes) scores for an (x, y, z, channels) volume.

    A volume smaller than the window is centred in `padding`, which has a value for each channel.
    """
    shape = np.maximum(volume.shape[:3], roi)
    inside = _box((shape - volume.shape[:3]) // 2, volume.shape[:3])
    if tuple(shape) != volume.shape[:3]:
        padded = np.full((*shape, volume.shape[3]), padding, np.float32)
        padded[inside] = volume
        volume = padded
    starts = [window_starts(size, side, overlap) for size, side in zip(shape, roi, strict=True)]
    boxes = [_box(start, roi) for start in itertools.product(*starts)]
    weights = gaussian_weights(roi)[..., None]
    windows = np.zeros((batch, *roi, volume.shape[3]), np.float32)
    coverage = np.zeros((*shape, 1), np.float32)
    blended = np.empty(0, np.float32)
    for first in range(0, len(boxes), batch):
        group = boxes[first : first + batch]
        # A last, short group leaves old windows in the batch, so that the predictor sees one shape.
        windows[: len(group)] = [volume[box] for box in group]
        scores = predictor(windows)
        if not first:
            blended = np.zeros((*shape, scores.shape[-1]), np.float32)
        for box, score in zip(group, scores, strict=False):
            blended[box] += score * weights
            coverage[box] += weights
    blended /= coverage
    return blended[inside]


def flip_averaged(predictor: Predictor, axes: Sequence[int]) -> Predictor:
    """Average a predictor over every combination of mirrorings of the spatial `axes` (0 to 2)."""
    flips = [
        tuple(axis + 1 for axis in chosen)
        for count in range(len(axes) + 1)
        for chosen in itertools.combinations(axes, count)
    ]

    def predict(windows: np.ndarray) -> np.ndarray:
        return np.mean([np.flip(predictor(np.flip(windows, flip)), flip) for flip in flips], axis=0)

    return predict


def _box(start: Sequence[int] | np.ndarray, size: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(first, first + side) for first, side in zip(start, size, strict=True))
