"""Scan windows over a volume of any size, blended with Gaussian weights."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from segtrial.data.geometry import Box
from segtrial.data.labels import Rule
from segtrial.models.predictors import Predictor

WindowIndex = tuple[int, int, int]
"""A window's number along each axis."""
_KEPT_BYTES = 2**28


@dataclass(frozen=True)
class Output:
    """Something that is wanted of a volume's blended probabilities, when they stay on a device."""

    matrices: Sequence[np.ndarray]
    """For each axis, the (target, source) matrix that interpolates the probabilities to the output's grid."""
    rule: Rule | None = None
    """What to compute from them there. Without one, the output is the (x, y, z, classes) probabilities."""
    is_summary: bool = False
    """The rule sums up many voxels, so the output is a stack of its results, and no (x, y, z) volume."""


def window_starts(size: int, roi: int, overlap: float) -> list[int]:
    """The positions at which windows start along one axis, evenly spread.

    >>> window_starts(110, 64, 0.5)
    [0, 23, 46]
    """
    if size <= roi:
        return [0]
    count = math.ceil((size - roi) / max(1, roi * (1 - overlap))) + 1
    return np.linspace(0, size - roi, count).round().astype(int).tolist()


def count_windows(shape: Sequence[int], roi: Sequence[int], overlap: float) -> int:
    return math.prod(len(window_starts(size, side, overlap)) for size, side in zip(shape, roi, strict=True))


def windows_kept(roi: Sequence[int], classes: int) -> int:
    """The number of windows whose float32 scores make a grid full."""
    return _KEPT_BYTES // (4 * math.prod(roi) * classes) + 1


def in_order(chosen: np.ndarray) -> list[WindowIndex]:
    """The windows that a boolean array marks, in order of increasing z."""
    return [(x, y, z) for z, y, x in np.argwhere(chosen.T).tolist()]


def gaussian_weights(side: int) -> np.ndarray:
    """Weights along one axis of a window, with sigma = side / 8."""
    return np.exp(-0.5 * ((np.arange(side) - (side - 1) / 2) / (side / 8)) ** 2)


class WindowGrid:
    """The places and blending weights of the windows over an (x, y, z, channels) volume, for NumPy and a GPU alike.

    A volume that is smaller than a window is padded on all sides.
    """

    def __init__(
        self, volume: np.ndarray, roi: Sequence[int], overlap: float, padding: np.ndarray | float = 0.0
    ) -> None:
        shape = np.maximum(volume.shape[:3], roi)
        self.roi, self.padding = tuple(roi), padding
        self.inside = _box((shape - volume.shape[:3]) // 2, volume.shape[:3])
        self.volume = volume
        if tuple(shape) != volume.shape[:3]:
            self.volume = np.full((*shape, volume.shape[3]), padding, np.float32)
            self.volume[self.inside] = volume
        self.starts = [window_starts(size, side, overlap) for size, side in zip(shape, roi, strict=True)]
        self.weights = [_blend_weights(starts, side) for starts, side in zip(self.starts, roi, strict=True)]
        """For each axis, a (windows, window side) array of blending weights. They sum to 1 at every voxel."""
        self.shape = tuple(map(len, self.starts))
        self._kept: dict[WindowIndex, np.ndarray] = {}

    def box(self, index: WindowIndex) -> Box:
        return _box([starts[i] for starts, i in zip(self.starts, index, strict=True)], self.roi)

    def keep(self, index: WindowIndex, scores: np.ndarray) -> None:
        """Keep a window's scores for the next call of `predict`."""
        self._kept[index] = scores.copy()

    @property
    def is_full(self) -> bool:
        """Whether the kept scores have used up the memory that is meant for them."""
        return sum(scores.nbytes for scores in self._kept.values()) > _KEPT_BYTES

    def predict(self, predictor: Predictor, chosen: np.ndarray, batch: int) -> Iterator[tuple[WindowIndex, np.ndarray]]:
        """Yield the index and scores of each window that the boolean array `chosen` marks, in order of increasing z."""
        indices = in_order(chosen)
        kept, self._kept = self._kept, {}
        fresh = self.compute(predictor, [index for index in indices if index not in kept], batch)
        for index in indices:
            yield index, kept.pop(index) if index in kept else next(fresh)

    def compute(self, predictor: Predictor, indices: list[WindowIndex], batch: int) -> Iterator[np.ndarray]:
        """Yield the scores of these windows."""
        windows = np.zeros((batch, *self.roi, self.volume.shape[3]), np.float32)
        for first in range(0, len(indices), batch):
            group = indices[first : first + batch]
            # A last, short group leaves old windows in the batch, so that the predictor sees one shape.
            for row, index in enumerate(group):
                windows[row] = self.volume[self.box(index)]
            yield from predictor(windows)[: len(group)]


def blend(grid: WindowGrid, predictor: Predictor, batch: int, chosen: np.ndarray | None = None) -> Iterator[np.ndarray]:
    """Blended (x, y, z, classes) scores, as slabs that follow each other along z.

    The buffer is only as deep as one window, however long the scan is. Windows not in `chosen` count as background.
    """
    chosen = np.ones(grid.shape, bool) if chosen is None else chosen.copy()
    if not chosen.any():
        # At least one window must run, because only its scores show how many classes there are.
        chosen.flat[0] = True
    predictions = grid.predict(predictor, chosen, batch)
    index, scores = next(predictions)
    predictions = itertools.chain([(index, scores)], predictions)
    buffer = np.zeros((*grid.volume.shape[:2], grid.roi[2], scores.shape[-1]), np.float32)
    along_x, along_y, along_z = grid.weights
    x, y, z = grid.inside
    for layer, (start, end) in enumerate(itertools.pairwise([*grid.starts[2], grid.volume.shape[2]])):
        # Merge z and the classes into one axis, because NumPy is slow along a short last axis.
        depth_weights, rows = np.repeat(along_z[layer], buffer.shape[3]), buffer.reshape(*buffer.shape[:2], -1)
        for index, scores in itertools.islice(predictions, int(chosen[..., layer].sum())):
            weights = np.outer(along_x[index[0]], along_y[index[1]])[..., None] * depth_weights
            rows[grid.box(index)[:2]] += np.multiply(weights, scores.reshape(weights.shape), out=weights)
        if not chosen[..., layer].all():
            skipped = np.zeros(buffer.shape[:2], np.float32)
            for i, j in np.argwhere(~chosen[..., layer]).tolist():
                skipped[grid.box((i, j, layer))[:2]] += np.outer(along_x[i], along_y[j])
            buffer[..., 0] += skipped[..., None] * along_z[layer]
        done = end - start
        yield buffer[x, y, max(z.start - start, 0) : min(z.stop - start, done)].copy()
        buffer[:, :, :-done] = buffer[:, :, done:]
        buffer[:, :, -done:] = 0


def mirrorings(axes: Sequence[int]) -> list[tuple[int, ...]]:
    """Every combination of the spatial `axes` (0 to 2), as axes of a batch of windows. The empty one is first."""
    return [
        tuple(axis + 1 for axis in chosen)
        for count in range(len(axes) + 1)
        for chosen in itertools.combinations(axes, count)
    ]


def flip_averaged(predictor: Predictor, axes: Sequence[int]) -> Predictor:
    """Average a predictor over every combination of mirrorings of the spatial `axes` (0 to 2)."""
    flips = mirrorings(axes)

    def predict(windows: np.ndarray) -> np.ndarray:
        return np.mean([np.flip(predictor(np.flip(windows, flip)), flip) for flip in flips], axis=0)

    return predict


def _blend_weights(starts: Sequence[int], side: int) -> np.ndarray:
    """Each window's Gaussian weights along one axis, divided by the sum over all windows.

    The 3D weights are a product over the axes, and so is their sum, so each axis can be normalised separately.
    """
    weights, total = gaussian_weights(side), np.zeros(starts[-1] + side)
    for start in starts:
        total[start : start + side] += weights
    return np.array([weights / total[start : start + side] for start in starts], np.float32)


def _box(start: Sequence[int] | np.ndarray, size: Sequence[int]) -> Box:
    return tuple(slice(first, first + side) for first, side in zip(start, size, strict=True))
