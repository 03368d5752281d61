"""Find the clusters of a mask, which are its connected components joined across small gaps."""

from collections.abc import Iterable, Sequence

import numpy as np
from scipy import ndimage

from segtrial.data.geometry import body_scale, bounding_box
from segtrial.data.labels import LabelEncoding

_GAP_MM = 20.0
_ONE_PIECE_FRACTION = 0.95
_CELL_MM = 4.0


def gap_mm(spacing: Sequence[float]) -> float:
    """A thin organ is often predicted in pieces; pieces about this close count as one."""
    return _GAP_MM * body_scale(spacing)


def largest_cluster(mask: np.ndarray, spacing: Sequence[float]) -> np.ndarray:
    """The cluster of a boolean (x, y, z) mask with the most voxels."""
    kept = np.zeros_like(mask)
    if box := bounding_box(mask):
        # On cells of a few millimetres, since two specks far apart make the box as large as the scan.
        sides = np.maximum(1, _CELL_MM * body_scale(spacing) // np.asarray(spacing)).astype(int)
        voxels = np.nonzero(mask[box].T)[::-1]
        cells = tuple(along // side for along, side in zip(voxels, sides, strict=True))
        taken = np.zeros([along.max() + 1 for along in cells], bool)
        taken[cells] = True
        bridged = ndimage.maximum_filter(taken, size=1 + (gap_mm(spacing) // (sides * spacing)).astype(int))
        clusters = pieces_of(bridged)[cells]
        kept[box][voxels] = clusters == np.bincount(clusters).argmax()
    return kept


def pieces_of(mask: np.ndarray) -> np.ndarray:
    """Number the 26-connected pieces of a boolean (x, y, z) mask, from 1."""
    return ndimage.label(mask, np.ones((3, 3, 3)))[0]


def largest_cluster_fraction(mask: np.ndarray, spacing: Sequence[float]) -> float:
    return float(np.count_nonzero(largest_cluster(mask, spacing)) / np.count_nonzero(mask))


def in_one_piece(fractions: Sequence[float]) -> bool:
    """Whether the largest cluster holds nearly all of a structure in nine cases of ten, from its fraction in each."""
    return bool(np.mean(np.greater_equal(fractions, _ONE_PIECE_FRACTION)) >= 0.9)


def keep_largest_of_labels(
    classes: np.ndarray, labels: LabelEncoding, values: Sequence[int], spacing: Sequence[float]
) -> dict[int, int]:
    """Keep only the largest cluster of each label with one of these values, in place. Returns the voxels each lost.

    A label that overlaps others is judged whole, and the voxels that it loses keep those others.
    """
    alone = [value for value in values if len(labels.classes_of([value])) == 1]
    lost = keep_largest_clusters(classes, labels.classes_of(alone), spacing) if alone else {}
    removed = {labels[index - 1].value: count for index, count in lost.items()}
    for value in (value for value in values if value not in alone):
        own = np.isin(classes, labels.classes_of([value]))
        if count := np.count_nonzero(stray := own & ~largest_cluster(own, spacing)):
            without = [labels.class_of([each for each in members if each != value]) for members in labels.members]
            classes[stray], removed[value] = np.array(without)[classes[stray]], int(count)
    return removed


def keep_largest_clusters(classes: np.ndarray, indices: Iterable[int], spacing: Sequence[float]) -> dict[int, int]:
    """Keep only the largest cluster of each of these classes, in place. The others take the class around them.

    Returns the number of voxels that each class lost, if it lost any.
    """
    removed: dict[int, int] = {}
    if (box := bounding_box(classes)) is None:
        return removed
    classes = classes[_widened(box)]
    for index in indices:
        mask = classes == index
        stray = mask & ~largest_cluster(mask, spacing)
        if (own := bounding_box(stray)) is None:
            continue
        near, stray = classes[_widened(own)], stray[_widened(own)]
        near[stray], removed[index] = 0, int(np.count_nonzero(stray))
        if not ((near != 0) & (near != index)).any():
            continue
        pieces = ndimage.label(stray)[0]
        for number, place in enumerate(map(_widened, ndimage.find_objects(pieces)), start=1):
            piece = pieces[place] == number
            near[place][piece] = np.bincount(near[place][ndimage.binary_dilation(piece) & ~piece], minlength=1).argmax()
    return removed


def _widened(box: Sequence[slice]) -> tuple[slice, ...]:
    return tuple(slice(max(part.start - 1, 0), part.stop + 1) for part in box)
