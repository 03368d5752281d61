"""Count the lesions that a prediction finds, misses and invents.

A lesion is a 26-connected piece of a mask. It is found if the other mask has a voxel in it.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
from scipy import ndimage

from segtrial.data.geometry import bounding_box
from segtrial.data.labels import Region
from segtrial.settings.types import Frozen

LESION_METRICS = ("lesion_sensitivity", "lesion_precision", "lesion_f1", "false_lesions_per_scan")
NEGATIVE_METRICS = ("negative_scans", "marked_negative_scans", "marked_negative_ml")


class LesionCounts(Frozen):
    reference_lesions: int = 0
    found_lesions: int = 0
    """The reference's lesions that the prediction touches."""
    predicted_lesions: int = 0
    false_lesions: int = 0
    """The predicted lesions that the reference does not touch."""

    def rates(self, scans: int) -> dict[str, float | None]:
        """The `LESION_METRICS` of counts from this many scans. Those with nothing to divide by are None."""
        sensitivity = _ratio(self.found_lesions, self.reference_lesions)
        precision = _ratio(self.predicted_lesions - self.false_lesions, self.predicted_lesions)
        if sensitivity and precision:
            f1: float | None = 2 * sensitivity * precision / (sensitivity + precision)
        else:
            f1 = 0.0 if 0 in (sensitivity, precision) else None
        return dict(zip(LESION_METRICS, (sensitivity, precision, f1, _ratio(self.false_lesions, scans)), strict=True))


class SizeBin(LesionCounts):
    """The lesions whose own volume is at least `from_mm3`, which is a power of ten, and less than ten times that."""

    from_mm3: float

    @property
    def name(self) -> str:
        return " to ".join(np.format_float_positional(self.from_mm3 * factor, 9, trim="-") for factor in (1, 10))


class Detection(LesionCounts):
    """One label's counts, pooled over the scans in which it was scored."""

    scans: int = 0
    negative_scans: int = 0
    """The scans whose reference lacks the label."""
    marked_negative_scans: int = 0
    """Those of them whose prediction has it."""
    marked_negative_ml: float = 0.0
    """The volume predicted in them, in all."""
    by_size: tuple[SizeBin, ...] = ()

    @classmethod
    def pooled(cls, parts: Sequence[Self]) -> Self:
        """Add up one label's counts from several sets of scans."""
        sums = {name: sum(getattr(part, name) for part in parts) for name in cls.model_fields if name != "by_size"}
        return cls(**sums, by_size=merged_bins(each for part in parts for each in part.by_size))

    def metrics(self) -> dict[str, float | None]:
        return self.rates(self.scans) | {name: getattr(self, name) for name in NEGATIVE_METRICS}


def count_lesions(predicted: np.ndarray, reference: np.ndarray, spacing_mm: Sequence[float]) -> tuple[SizeBin, ...]:
    """Count the lesions of two boolean (x, y, z) masks, in each bin of sizes that has any."""
    predicted, reference = _without_empty_space(predicted, reference)
    drawn, found = _pieces(reference, predicted, math.prod(spacing_mm))
    marked, true = _pieces(predicted, reference, math.prod(spacing_mm))
    return tuple(
        SizeBin(
            from_mm3=10.0 ** int(power),
            reference_lesions=int(np.sum(drawn == power)),
            found_lesions=int(np.sum(drawn[found] == power)),
            predicted_lesions=int(np.sum(marked == power)),
            false_lesions=int(np.sum(marked[~true] == power)),
        )
        for power in np.union1d(drawn, marked)
    )


def total_counts(parts: Sequence[LesionCounts]) -> dict[str, int]:
    """The sum of each field of `LesionCounts`."""
    return {name: sum(getattr(part, name) for part in parts) for name in LesionCounts.model_fields}


def merged_bins(bins: Iterable[SizeBin]) -> tuple[SizeBin, ...]:
    """Add up the bins of equal size, and sort them from small to large."""
    by_size: dict[float, list[SizeBin]] = {}
    for each in bins:
        by_size.setdefault(each.from_mm3, []).append(each)
    return tuple(SizeBin(from_mm3=size, **total_counts(by_size[size])) for size in sorted(by_size))


def rates_over_labels(labels: Sequence[Detection], scans: int) -> dict[str, float | None]:
    """The `LESION_METRICS` of several labels' lesions together."""
    rates = LesionCounts(**total_counts(labels)).rates(scans)
    if scans:
        # A label that is not drawn in every scan has fewer scans to divide by.
        rates["false_lesions_per_scan"] = math.fsum(each.false_lesions / each.scans for each in labels if each.scans)
    return rates


def lesion_numbers(regions: Iterable[Region], organs: Iterable[int]) -> tuple[int, ...]:
    """The numbers of the labels or regions that are lesions. A region is one unless all its values are organs."""
    organs = set(organs)
    return tuple(region.number for region in regions if not organs.issuperset(region.values))


def _without_empty_space(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Crop two masks alike, and shrink each run of empty slices to one, which joins and parts no piece.

    Cropping alone is not enough, since two specks far apart make the box as large as the scan.
    """
    either = first | second
    box = bounding_box(either) or (slice(0, 1),) * 3
    kept = []
    for axis in range(3):
        filled = either[box].any(axis=tuple({0, 1, 2} - {axis}))
        kept.append(filled | np.r_[True, filled[:-1]])
    if all(along.all() for along in kept):
        return first[box], second[box]
    return first[box][np.ix_(*kept)], second[box][np.ix_(*kept)]


def _pieces(mask: np.ndarray, other: np.ndarray, voxel_mm3: float) -> tuple[np.ndarray, np.ndarray]:
    """For each piece of `mask`, the power of ten of its volume in mm3, and whether `other` touches it."""
    numbers, count = ndimage.label(mask, np.ones((3, 3, 3)))
    voxels, shared = (np.bincount(numbers[where], minlength=count + 1)[1:] for where in (mask, mask & other))
    # Rounded, since a spacing in float32 would put ten voxels of 1 mm3 just below 10.
    return np.floor(np.log10(voxels * voxel_mm3).round(4)), shared > 0


def _ratio(part: int, whole: int) -> float | None:
    return part / whole if whole else None
