"""Where the teacher finds foreground in the unlabelled scans. On whole CT, a random patch seldom holds any."""

import math

import numpy as np

from segtrial.config import Window
from segtrial.inference.predictor import as_predictor
from segtrial.inference.segmenter import Segmenter
from segtrial.inference.windows import count_windows
from segtrial.networks.runtime import keras
from segtrial.plugins.catalogue import find_method
from segtrial.training.patches.drawing import Patches
from segtrial.training.records import Sightings

_START = 0.1
"""The fraction of the run before which the teacher knows too little."""
_COST_FRACTION = 0.06
_OVERLAP = 0.25
_POINTS = 32
_WHOLE_FRACTION = 0.4
"""A patch that covers this fraction of a scan needs no guidance."""


class Scout:
    """After each epoch it searches a few unlabelled scans, in turn, at a small fraction of the epoch's cost."""

    def __init__(self, patches: Patches, teacher: keras.Layer) -> None:
        guided = find_method(patches.settings.method).teacher
        self.cases = [source.case for source in patches.unlabelled] if guided else []
        self.organ, card, self.count = patches.organ, patches.card, 0
        shapes = [case.image().shape[:3] for case in self.cases]
        if not shapes or math.prod(card.plan.patch) > _WHOLE_FRACTION * np.median(np.prod(shapes, axis=1)):
            return
        self.segmenter = Segmenter(card, as_predictor(teacher), Window(overlap=_OVERLAP, coarse_pass=False))
        windows = np.mean([count_windows(shape, card.plan.patch, _OVERLAP) for shape in shapes])
        # For each labelled patch, a step makes seven passes: two forward and backward, and one of the teacher.
        passes = 7 * card.plan.batch * patches.settings.epoch_steps
        self.count = min(len(shapes), math.ceil(_COST_FRACTION * passes / windows))

    def __call__(self, known: Sightings, progress: float) -> Sightings:
        """`known` is ordered from the oldest search to the newest, and so is the result."""
        if not self.count or not _START <= progress < 1:
            return known
        due = [index for index in range(len(self.cases)) if index not in known] + list(known)
        fresh = {index: self._search(index) for index in due[: self.count]}
        return {index: points for index, points in known.items() if index not in fresh} | fresh

    def _search(self, index: int) -> tuple[tuple[int, int, int], ...]:
        case = self.cases[index]
        foreground = np.concatenate([1 - slab[..., 0] for slab in self.segmenter.slabs(case.image())], axis=2)
        # The threshold is relative. Early on the teacher is unsure, but its likeliest place beats a random one.
        found = foreground > foreground.max() / 2
        if self.organ:
            found = self.organ.among(found, case)
        if not len(where := np.argwhere(found)):
            return ()
        drawn = np.random.default_rng(index).choice(len(where), min(_POINTS, len(where)), replace=False)
        # With the outermost voxels, so that the points span all that was found.
        return tuple(map(tuple, where[[*drawn, *where.argmin(axis=0), *where.argmax(axis=0)]].tolist()))
