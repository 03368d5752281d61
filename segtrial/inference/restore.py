"""Class scores from the grids of one or more models back to a scan's own grid."""

import functools
from collections.abc import Iterable, Sequence

import numpy as np

from segtrial.data.geometry import Box, bounding_box
from segtrial.data.resampling import apply_weights, axis_weights, reached

Part = tuple[np.ndarray, list[np.ndarray]]
"""(x', y', z', classes) scores, and the matrix of each axis that takes them to the scan's grid."""


def restore_slabs(slabs: Iterable[np.ndarray], source: Sequence[int], shape: Sequence[int]) -> np.ndarray:
    """The (x, y, z) class map of `shape` from slabs along z of one model's scores, whose grid is `source`."""
    classes = np.zeros(shape, np.uint8, order="F")
    along_x, along_y, along_z = map(axis_weights, source, shape)
    drawn_on = along_z > 0
    firsts, ends = drawn_on.argmax(axis=1), source[2] - drawn_on[:, ::-1].argmax(axis=1)
    held: list[np.ndarray] = []
    first = done = 0
    for slab in slabs:
        scores = np.concatenate([*held, slab], axis=2)
        end = first + scores.shape[2]
        ready = int(np.searchsorted(ends, end, side="right"))
        _fill(classes[:, :, done:ready], [(scores, [along_x, along_y, along_z[done:ready, first:end]])])
        keep = min(firsts[ready], end) if ready < len(firsts) else end
        held, first, done = [scores[:, :, keep - first :]], keep, ready
    return classes


def restore_classes(scores: Sequence[np.ndarray], shape: Sequence[int]) -> np.ndarray:
    """The (x, y, z) class map of `shape` from the mean of (x', y', z', classes) scores."""
    classes = np.zeros(shape, np.uint8, order="F")
    _fill(classes, _parts(scores, shape))
    return classes


def restore_probabilities(scores: Sequence[np.ndarray], shape: Sequence[int]) -> np.ndarray:
    """The mean scores as float32 (x, y, z, classes) of `shape`."""
    restored = np.empty((*shape, scores[0].shape[-1]), np.float32, order="F")
    for index in range(restored.shape[-1]):
        restored[..., index] = _mean_score(_parts(scores, shape), index, (slice(None),) * 3)
    return restored


def _fill(classes: np.ndarray, parts: Sequence[Part]) -> None:
    """Write each voxel's likeliest class into `classes`, which starts as background.

    Each class is interpolated only in the box where it beats the background. Interpolation is linear, so the class
    cannot win outside that box.
    """
    boxes = {}
    for index in range(1, parts[0][0].shape[-1]):
        ahead = [(bounding_box(scores[..., index] > scores[..., 0]), weights) for scores, weights in parts]
        if box := _joined([reached(weights, box) for box, weights in ahead if box]):
            boxes[index] = box
    if not (whole := _joined(list(boxes.values()))):
        return
    best = np.zeros([part.stop - part.start for part in whole], np.float32, order="F")
    for index, box in boxes.items():
        within = tuple(slice(own.start - out.start, own.stop - out.start) for own, out in zip(box, whole, strict=True))
        score = _mean_score(parts, index, box, above_background=True)
        np.copyto(classes[box], index, where=score > best[within])
        np.maximum(best[within], score, out=best[within])


def _joined(boxes: Sequence[Box]) -> Box:
    boxes = [box for box in boxes if all(part.stop > part.start for part in box)]
    return tuple(slice(min(p.start for p in parts), max(p.stop for p in parts)) for parts in zip(*boxes, strict=True))


def _mean_score(parts: Sequence[Part], index: int, box: Box, above_background: bool = False) -> np.ndarray:
    restored = []
    for scores, weights in parts:
        source = reached([matrix.T for matrix in weights], box)
        matrices = [matrix[rows, columns] for matrix, rows, columns in zip(weights, box, source, strict=True)]
        own, background = scores[source][..., index], scores[source][..., 0]
        restored.append(apply_weights(own - background if above_background else own, matrices))
    return functools.reduce(np.add, restored) / len(parts) if parts[1:] else restored[0]


def _parts(scores: Sequence[np.ndarray], shape: Sequence[int]) -> list[Part]:
    return [(each, list(map(axis_weights, each.shape[:3], shape))) for each in scores]
