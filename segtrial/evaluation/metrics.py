"""Dice, HD95, ASSD and NSD as MONAI defines them: in millimetres, between border voxels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from segtrial.data.geometry import body_scale, bounding_box

_HUMAN_TOLERANCE_MM = 2.0


@dataclass(frozen=True)
class Metrics:
    dice: float
    hd95_mm: float | None
    assd_mm: float | None
    nsd: float | None
    predicted_ml: float
    reference_ml: float
    missed: bool = False
    """Exactly one of the two masks is empty."""


def tolerance_for(setting: float | None, spacing_mm: Sequence[float]) -> float:
    """NSD's tolerance in mm, for the setting `tolerance_mm` and a cohort's usual voxels."""
    return round(_HUMAN_TOLERANCE_MM * body_scale(spacing_mm), 9) if setting is None else setting


def dice(predicted: np.ndarray, reference: np.ndarray) -> float | None:
    """The overlap of two boolean masks, or None if both are empty."""
    total = np.count_nonzero(predicted) + np.count_nonzero(reference)
    return float(2 * np.count_nonzero(predicted & reference) / total) if total else None


def measure(
    predicted: np.ndarray, reference: np.ndarray, spacing_mm: Sequence[float], tolerance_mm: float
) -> Metrics | None:
    """All four metrics for two boolean (x, y, z) masks, or None if both are empty."""
    if (box := bounding_box(predicted | reference)) is None:
        return None
    shape = np.array(reference.shape)
    predicted, reference = predicted[box], reference[box]
    volumes = [float(np.count_nonzero(mask) * np.prod(spacing_mm) / 1000) for mask in (predicted, reference)]
    if not all(volumes):
        diagonal = float(np.linalg.norm(shape * spacing_mm))
        return Metrics(0.0, diagonal, diagonal, 0.0, volumes[0], volumes[1], missed=True)
    # In a single slice, only the outline is border.
    axes = shape > 1
    ours, theirs = (_border(mask, axes) * spacing_mm for mask in (predicted, reference))
    directed = [KDTree(target).query(source)[0] for source, target in ((ours, theirs), (theirs, ours))]
    pooled = np.concatenate(directed)
    return Metrics(
        dice=dice(predicted, reference) or 0.0,
        hd95_mm=float(max(np.percentile(distances, 95) for distances in directed)),
        assd_mm=float(pooled.mean()),
        # Headers hold spacings in float32, so a distance of exactly the tolerance may come out slightly over it.
        nsd=float(np.mean(pooled <= tolerance_mm * (1 + 1e-6))),
        predicted_ml=volumes[0],
        reference_ml=volumes[1],
    )


def measure_overlap(predicted: np.ndarray, reference: np.ndarray, spacing_mm: Sequence[float]) -> Metrics | None:
    """Like `measure`, without the distances."""
    if (overlap := dice(predicted, reference)) is None:
        return None
    ours, theirs = (float(np.count_nonzero(mask) * np.prod(spacing_mm) / 1000) for mask in (predicted, reference))
    return Metrics(overlap, None, None, None, ours, theirs, missed=not (ours and theirs))


def _border(mask: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """The (n, 3) indices of the mask's voxels that have a neighbour outside the mask along one of the chosen axes."""
    cross = ndimage.generate_binary_structure(3, 1)[tuple(slice(None) if used else slice(1, 2) for used in axes)]
    return np.argwhere(mask & ~ndimage.binary_erosion(mask, cross) if axes.any() else mask)
