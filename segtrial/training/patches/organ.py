"""Foreground that lies in one place in every scan, so that whatever is far from it must be background."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from segtrial.data.cache import PreparedCase, model_spacing
from segtrial.data.components import gap_mm, in_one_piece, largest_cluster
from segtrial.data.geometry import Box, bounding_box
from segtrial.data.resampling import Resampling

_MOST_INSPECTED = 20


@dataclass(frozen=True)
class OrganPrior:
    extent_mm: np.ndarray
    """The median size of its box on each axis."""
    resampling: Resampling

    @classmethod
    def learned_from(cls, labelled: Sequence[PreparedCase], resampling: Resampling) -> Self | None:
        """Learn the organ's size. Return None unless nine of ten masks have all labels in their largest cluster."""
        extents, together = [], []
        for case in labelled[:_MOST_INSPECTED]:
            if box := bounding_box(whole := case.estimated_classes(resampling)):
                classes, spacing = whole[box], model_spacing(case.facts.image, resampling)
                main = largest_cluster(classes > 0, spacing)
                fractions = [main[classes == index].mean() for index in np.unique(classes) if index]
                together.append(min(fractions))
                extents.append(np.multiply(classes.shape, spacing))
        return cls(np.median(extents, axis=0), resampling) if together and in_one_piece(together) else None

    def among(self, found: np.ndarray, case: PreparedCase) -> np.ndarray:
        """The part of a boolean (x, y, z) mask that is most likely the organ."""
        return largest_cluster(found, model_spacing(case.facts.image, self.resampling))

    def reach(self, points: np.ndarray, shape: np.ndarray, case: PreparedCase) -> Box:
        """The part of a box of `shape` to which an organ that was seen at (n, 3) points can extend."""
        spacing = np.array(model_spacing(case.facts.image, self.resampling))
        low, high = points.min(axis=0), points.max(axis=0) + 1
        # What was seen may be only one end of it.
        margin = np.maximum(gap_mm(spacing.tolist()) / spacing, self.extent_mm / spacing - (high - low))
        return tuple(map(slice, *np.clip([low - margin, high + margin], 0, shape).astype(int)))
