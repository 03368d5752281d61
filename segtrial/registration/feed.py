"""Training pairs. As with patches, a batch is a pure function of the seed and the step."""

from typing import NamedTuple

import numpy as np

from segtrial.data.folds import subject_groups
from segtrial.networks.runtime import tf
from segtrial.registration.pairs import Pair, PairSplit
from segtrial.registration.volumes import Volumes, has_whole_mask
from segtrial.settings import Settings
from segtrial.training.records import TeacherFindings
from segtrial.training.stream import Feed

_LABELLED_FRACTION = 0.75
"""If masks are learned from, this fraction of the pairs is drawn among the labelled scans alone."""


class PairBatch(NamedTuple):
    images: tf.Tensor
    """(batch, x, y, z, channels), with the moving scan's channels before the fixed scan's."""
    moving_classes: tf.Tensor
    fixed_classes: tf.Tensor
    """(batch, x, y, z), as in `Placed`."""


def batch_of(volumes: Volumes, pairs: list[Pair]) -> PairBatch:
    moving, fixed = ([volumes[name] for name in names] for names in zip(*pairs, strict=True))
    images = np.stack([np.concatenate([m.image, f.image], axis=-1) for m, f in zip(moving, fixed, strict=True)])
    return PairBatch(images, np.stack([each.classes for each in moving]), np.stack([each.classes for each in fixed]))


class PairFeed(Feed):
    def __init__(self, pairing: PairSplit, volumes: Volumes, settings: Settings, prefers_masks: bool) -> None:
        self.settings, self._volumes, self._listed = settings, volumes, pairing.listed
        self._groups = subject_groups(pairing.training)
        self._all = sorted(self._groups)
        labelled = [name for name in self._all if prefers_masks and has_whole_mask(volumes.cases[name])]
        self._labelled = labelled if len({self._groups[name] for name in labelled}) > 1 else self._all

    def samples_per_batch(self, guidance: TeacherFindings) -> int:
        return self._volumes.card.plan.batch

    def draw(self, index: int, guidance: TeacherFindings) -> PairBatch:
        rng = np.random.default_rng([self.settings.seed, index])
        return batch_of(self._volumes, [self._pair(rng) for _ in range(self._volumes.card.plan.batch)])

    def _pair(self, rng: np.random.Generator) -> Pair:
        if self._listed:
            # In either direction, since masks are carried from an atlas as often as scans are moved onto it.
            pair = self._listed[rng.integers(len(self._listed))]
            return pair if rng.random() < 0.5 else Pair(pair.fixed, pair.moving)
        names = self._labelled if rng.random() < _LABELLED_FRACTION else self._all
        while True:
            moving, fixed = (names[index] for index in rng.integers(len(names), size=2))
            if self._groups[moving] != self._groups[fixed]:
                return Pair(moving, fixed)
