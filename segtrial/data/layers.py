"""Masks whose structures may overlap.

Such a mask is an (x, y, z, layers) array, in which each voxel lists the values of its structures and then zeros. The
smallest structure is in the first layer. A mask without an overlap is a plain (x, y, z) array, which every function
here takes too.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from segtrial.data.geometry import Box, bounding_box


def top(mask: np.ndarray) -> np.ndarray:
    """The (x, y, z) mask in which each voxel has only its first value."""
    return mask if mask.ndim == 3 else mask[..., 0]


def each_layer(mask: np.ndarray) -> list[np.ndarray]:
    return [mask] if mask.ndim == 3 else list(np.moveaxis(mask, 3, 0))


def mapped(change: Callable[[np.ndarray], np.ndarray], mask: np.ndarray) -> np.ndarray:
    """Change each (x, y, z) layer. It may lose values, whose places the later ones then take."""
    if mask.ndim == 3:
        return change(mask)
    return tidied(np.stack([change(layer).T for layer in each_layer(mask)]).T)


def holds(mask: np.ndarray, values: Iterable[int]) -> np.ndarray:
    """(x, y, z) booleans: where the mask has any of these values."""
    return functools.reduce(np.logical_or, (layer == value for value in values for layer in each_layer(mask)))


def drawn_over(mask: np.ndarray, box: Box, inside: np.ndarray, value: int) -> np.ndarray:
    """Add a value to the voxels of a box that are `inside`. The mask is changed in place, unless it needs a layer."""
    if mask.ndim == 3 and np.isin(mask[box][inside], (0, value)).all():
        mask[box][inside] = value
        return mask
    mask = mask if mask.ndim == 4 else mask[..., None]
    inside = inside & ~holds(mask[box], [value])
    if mask[box][inside, -1].any():
        mask = widened(mask, mask.shape[3] + 1)
    rows = mask[box][inside]
    rows[np.arange(len(rows)), np.count_nonzero(rows, axis=1)] = value
    mask[box][inside] = rows
    return mask


def widened(mask: np.ndarray, layers: int) -> np.ndarray:
    """A copy with at least this many layers, and with x varying fastest in memory."""
    own = each_layer(mask)
    wide = np.zeros((*mask.shape[:3], max(layers, len(own))), mask.dtype, order="F")
    for index, layer in enumerate(own):
        wide[..., index] = layer
    return wide


def tidied(mask: np.ndarray, sizes: Mapping[int, int] | None = None) -> np.ndarray:
    """Sort each voxel's values by `sizes`, or else keep their order. Zeros, repeats and empty layers go. In place."""
    if mask.ndim == 3:
        return mask
    stacked = mask[..., 1:].any(axis=3)
    rows, places = distinct_rows(mask[stacked])
    lists = [list(dict.fromkeys(filter(None, row))) for row in rows]
    for own in lists if sizes else ():
        own.sort(key=lambda value: ((sizes or {})[value], value))
    padded = [own + [0] * (mask.shape[3] - len(own)) for own in lists]
    mask[stacked] = np.array(padded, mask.dtype).reshape(-1, mask.shape[3])[places]
    depth = max(map(len, lists), default=1)
    return mask[..., :depth] if depth > 1 else mask[..., 0]


def overlaps_in(mask: np.ndarray) -> dict[tuple[int, ...], int]:
    """The number of voxels that have each combination of several values."""
    if mask.ndim == 3:
        return {}
    rows, places = distinct_rows(mask[mask[..., 1] != 0])
    return {tuple(filter(None, row)): count for row, count in zip(rows, np.bincount(places).tolist(), strict=True)}


def in_order_of_value(mask: np.ndarray) -> np.ndarray:
    """A copy with each voxel's values from the greatest down, so that equal structures give equal arrays."""
    if mask.ndim == 3 or (box := bounding_box(top(mask))) is None:
        return top(mask)
    ordered = np.zeros(mask.shape, mask.dtype, order="F")
    ordered[box] = np.sort(mask[box], axis=3)[..., ::-1]
    return tidied(ordered)


def distinct_rows(rows: np.ndarray) -> tuple[list[Sequence[int]], np.ndarray]:
    """The different rows of an (n, layers) array, and the index among those of each row."""
    # NumPy sorts rows many times faster as single items.
    items = np.ascontiguousarray(rows).view(f"V{rows.shape[1] * rows.itemsize}").ravel()
    _, first, places = np.unique(items, return_index=True, return_inverse=True)
    return rows[first].tolist(), places
