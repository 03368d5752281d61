"""Where the teacher finds foreground in the unlabelled scans. On whole CT, a random patch seldom holds any."""

import math

import numpy as np

from segtrial.config import Window
from segtrial.inference.predictor import as_predictor
from segtrial.inference.segmenter import Segmenter
from segtrial.inference.windows import count_windows
from segtrial.networks.unet import UNet
from segtrial.training.patches import Patches, Sightings

_START = 0.1
"""The share of the run before which the teacher knows too little."""
_COST_SHARE = 0.06
_OVERLAP = 0.25
_POINTS = 32
_WHOLE_SHARE = 0.4
"""A patch that covers this share of a scan needs no guidance."""


class Scout:
    """Looks at a few unlabelled scans after each epoch, in turn, for a small share of an epoch's work."""

    def __init__(self, patches: Patches, teacher: UNet) -> None:
        self.cases = [source.case for source in patches.unlabelled]
        self.organ, card, self.count = patches.organ, patches.card, 0
        shapes = [case.image().shape[:3] for case in self.cases]
        if not shapes or math.prod(card.plan.patch) > _WHOLE_SHARE * np.median(np.prod(shapes, axis=1)):
            return
        self.segmenter = Segmenter(card, as_predictor(teacher), Window(overlap=_OVERLAP, coarse_pass=False))
        windows = np.mean([count_windows(shape, card.plan.patch, _OVERLAP) for shape in shapes])
        # For each labelled patch, a step makes seven passes: two forward and backward, and one of the teacher.
        passes = 7 * card.plan.batch * patches.settings.epoch_steps
        self.count = min(len(shapes), math.ceil(_COST_SHARE * passes / windows))

    def __call__(self, known: Sightings, progress: float) -> Sightings:
        """`known` is ordered from the oldest look to the newest, and so is the result."""
        if not self.count or not _START <= progress < 1:
            return known
        due = [index for index in range(len(self.cases)) if index not in known] + list(known)
        fresh = {index: self._look(index) for index in due[: self.count]}
        return {index: points for index, points in known.items() if index not in fresh} | fresh

    def _look(self, index: int) -> tuple[tuple[int, int, int], ...]:
        case = self.cases[index]
        foreground = np.concatenate([1 - slab[..., 0] for slab in self.segmenter.slabs(case.image())], axis=2)
        # Below a half too: a young teacher is unsure, and its best hunch beats a random place.
        found = foreground > foreground.max() / 2
        if self.organ:
            found = self.organ.among(found, case)
        if not len(where := np.argwhere(found)):
            return ()
        drawn = np.random.default_rng(index).choice(len(where), min(_POINTS, len(where)), replace=False)
        # With the outermost voxels, so that the points span the whole find.
        return tuple(map(tuple, where[[*drawn, *where.argmin(axis=0), *where.argmax(axis=0)]].tolist()))
