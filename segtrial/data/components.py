"""Clusters of a mask: its connected parts, joined across small gaps."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from segtrial.data.geometry import bounding_box

GAP_MM = 20.0
"""A thin organ is often predicted in pieces; pieces this close count as one."""


def main_cluster(mask: np.ndarray, spacing: Sequence[float], weights: np.ndarray | None = None) -> np.ndarray:
    """The cluster of a boolean (x, y, z) mask with the most voxels, or the largest sum of `weights`."""
    kept = np.zeros_like(mask)
    if box := bounding_box(mask):
        inside = mask[box]
        bridged = ndimage.maximum_filter(inside, size=[1 + int(GAP_MM / size) for size in spacing])
        clusters, _ = ndimage.label(bridged, structure=np.ones((3, 3, 3)))
        totals = np.bincount(clusters[inside], weights=None if weights is None else weights[box][inside])
        kept[box] = inside & (clusters == totals.argmax())
    return kept


def main_cluster_share(mask: np.ndarray, spacing: Sequence[float]) -> float:
    return float(np.count_nonzero(main_cluster(mask, spacing)) / np.count_nonzero(mask))
