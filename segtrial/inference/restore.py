"""Class scores from the grids of one or more models back to a scan's own grid."""

import functools
from collections.abc import Sequence

import numpy as np

from segtrial.data.geometry import Box, bounding_box
from segtrial.data.resampling import apply_weights, axis_weights, reached


def restore_classes(scores: Sequence[np.ndarray], shape: Sequence[int]) -> np.ndarray:
    """The (x, y, z) class map of `shape` from the mean of (x', y', z', classes) scores."""
    classes = np.zeros(shape, np.uint8, order="F")
    # Between voxels that are all background, interpolation gives background, so only a box needs the work.
    boxes = [
        reached(_weights(score, shape), box)
        for score in scores
        if (box := bounding_box(score.argmax(axis=-1))) is not None
    ]
    if not boxes:
        return classes
    box = tuple(
        slice(min(part.start for part in parts), max(part.stop for part in parts)) for parts in zip(*boxes, strict=True)
    )
    best = _mean_score(scores, 0, shape, box)
    for index in range(1, scores[0].shape[-1]):
        score = _mean_score(scores, index, shape, box)
        np.copyto(classes[box], index, where=score > best)
        np.maximum(best, score, out=best)
    return classes


def restore_probabilities(scores: Sequence[np.ndarray], shape: Sequence[int]) -> np.ndarray:
    """The mean scores as float32 (x, y, z, classes) of `shape`."""
    restored = np.empty((*shape, scores[0].shape[-1]), np.float32, order="F")
    for index in range(restored.shape[-1]):
        restored[..., index] = _mean_score(scores, index, shape, (slice(None),) * 3)
    return restored


def _mean_score(scores: Sequence[np.ndarray], index: int, shape: Sequence[int], box: Box) -> np.ndarray:
    restored = (
        apply_weights(score[..., index], [m[part] for m, part in zip(_weights(score, shape), box, strict=True)])
        for score in scores
    )
    return functools.reduce(np.add, restored) / len(scores)


def _weights(score: np.ndarray, shape: Sequence[int]) -> list[np.ndarray]:
    return [axis_weights(source, target) for source, target in zip(score.shape[:3], shape, strict=True)]
