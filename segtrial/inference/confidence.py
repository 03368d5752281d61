"""How far a mask can be trusted, from the probabilities behind it. docs/results.md has the measurements."""

import numpy as np

from segtrial.data.labels import LabelEncoding

_SURE_BACKGROUND = 0.999


class Certainty:
    """Sums over one scan's probabilities, for each label or region that is scored."""

    def __init__(self, labels: LabelEncoding) -> None:
        values = [0, *(label.value for label in labels)]
        self._members = np.array([np.isin(values, region.values) for region in labels.scored], np.float32).T
        self._voxels = 0
        self._claimed, self._overlap, self._total, self._highest = np.zeros((4, len(labels.scored)))

    def add(self, scores: np.ndarray) -> None:
        """Take in a slab of (x, y, z, classes) probabilities."""
        self._voxels += scores[..., 0].size
        doubtful = scores[scores[..., 0] < _SURE_BACKGROUND]
        probabilities, claimed = doubtful @ self._members, self._members[doubtful.argmax(axis=1)]
        self._claimed += claimed.sum(axis=0, dtype=float)
        self._overlap += (probabilities * claimed).sum(axis=0, dtype=float)
        self._total += probabilities.sum(axis=0, dtype=float)
        self._highest = np.maximum(self._highest, probabilities.max(axis=0, initial=0))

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
