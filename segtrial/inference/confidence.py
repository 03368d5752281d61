"""How far a mask can be trusted, from the probabilities behind it. docs/results.md has the measurements."""

from types import ModuleType
from typing import Any

import numpy as np

from segtrial.data.labels import LabelEncoding
from segtrial.models.card import LabelStatistics

_SURE_BACKGROUND = 0.999

_FAR_VOLUME = 2.0
"""A volume is unusual if it is this many times below the least of the training masks, or above the greatest."""


class CertaintySums:
    """A `Rule` that gives the four sums of `Certainty.add` on a device, as a (4, scored) tensor."""

    def __init__(self, labels: LabelEncoding) -> None:
        self._labels = labels

    def __call__(self, scores: Any, library: ModuleType) -> Any:
        members = library.constant(self._labels.membership)
        is_doubtful = scores[:, :1] < _SURE_BACKGROUND
        # TF32 rounds this product by up to 0.05%, which is far less than the error of a confidence.
        probabilities = library.where(is_doubtful, scores @ members, 0.0)
        claimed = library.gather(members, self._labels.likeliest_class(scores, library))
        sums = [library.reduce_sum(each, 0) for each in (claimed, probabilities * claimed, probabilities)]
        return library.stack([*sums, library.reduce_max(probabilities, 0)])


class Certainty:
    """Sums over one scan's probabilities, for each label or region that is scored."""

    def __init__(self, labels: LabelEncoding) -> None:
        self._labels, self._members = labels, labels.membership
        self._voxels = 0
        self._claimed, self._overlap, self._total, self._highest = np.zeros((4, len(labels.scored)))

    def add(self, scores: np.ndarray) -> None:
        """Take in a slab of (x, y, z, classes) probabilities."""
        self._voxels += scores[..., 0].size
        doubtful = scores[scores[..., 0] < _SURE_BACKGROUND]
        probabilities, claimed = doubtful @ self._members, self._members[self._labels.likeliest_class(doubtful)]
        self._claimed += claimed.sum(axis=0, dtype=float)
        self._overlap += (probabilities * claimed).sum(axis=0, dtype=float)
        self._total += probabilities.sum(axis=0, dtype=float)
        self._highest = np.maximum(self._highest, probabilities.max(axis=0, initial=0))

    def add_sums(self, sums: np.ndarray, voxels: int) -> None:
        """Take in a stack of results of `CertaintySums`, for a scan of this many voxels."""
        claimed, overlap, total = sums[:, :3].sum(axis=0, dtype=float)
        self._voxels += voxels
        self._claimed += claimed
        self._overlap += overlap
        self._total += total
        self._highest = np.maximum(self._highest, sums[:, 3].max(axis=0))

    def expected_dice(self, index: int, fraction: float) -> float:
        """The Dice that a mask would have if the probabilities were true.

        `fraction` is the part of the scan that the final mask fills. It is less than the network claimed where
        post-processing removed some, and it may differ in an ensemble.
        """
        if not fraction:
            return max(0.0, 1 - float(self._highest[index]))
        voxels = fraction * self._voxels
        kept = min(1.0, voxels / max(self._claimed[index], 1))
        return min(1.0, float(2 * kept * self._overlap[index] / (voxels + self._total[index])))


def volume_plausibility(volume_ml: float, usual: LabelStatistics | None) -> float:
    """The highest Dice that a mask of this volume can have with one whose volume is not unusual."""
    if not volume_ml:
        return float(usual is not None and not usual.always)
    if usual is None:
        return 1.0
    nearest = float(np.clip(volume_ml, usual.volumes_ml[0] / _FAR_VOLUME, usual.volumes_ml[1] * _FAR_VOLUME))
    return 2 * min(volume_ml, nearest) / (volume_ml + nearest)
