"""Where the teacher finds foreground in the unlabelled scans. On whole CT, a random patch seldom holds any."""

import logging
import math

import numpy as np

from segtrial.data.cache import Point, PreparedCase, model_spacing
from segtrial.data.components import keep_largest_of_labels
from segtrial.data.geometry import bounding_box
from segtrial.inference.segmenter import Segmenter
from segtrial.inference.windows import count_windows
from segtrial.models.network import as_predictor
from segtrial.networks.runtime import keras
from segtrial.settings import Window
from segtrial.training.patches.sampler import PatchSampler
from segtrial.training.records import TeacherFindings

logger = logging.getLogger(__name__)

_START, _MASKS_START = 0.1, 0.4
"""The fractions of the run before which the teacher knows too little to search, and to draw pseudo-labels.

The student keeps the faults of the first pseudo-labels that it is given, so those must be good already.
"""
_COST_FRACTION, _MASKS_COST_FRACTION = 0.06, 0.15
_LEAST_MASKS = 32
"""Only this many of the newest pseudo-label masks are kept, or all of the last search if those are more."""
_OVERLAP = 0.25
_POINTS = 32
_WHOLE_FRACTION = 0.4
"""A patch that covers this fraction of a scan needs no guidance."""


class ForegroundSearch:
    """Runs the teacher on a few whole unlabelled scans after each epoch, at a small fraction of the epoch's cost."""

    def __init__(self, patches: PatchSampler, teacher: keras.Layer) -> None:
        method = patches.method
        self.cases = [source.case for source in patches.unlabelled] if method.teacher or method.whole_masks else []
        self.organ, self.card, self.count, self.draws_masks = patches.organ, patches.card, 0, method.whole_masks
        shapes, patch = [case.image().shape[:3] for case in self.cases], self.card.plan.patch
        if not shapes:
            return
        if math.prod(patch) > _WHOLE_FRACTION * np.median(np.prod(shapes, axis=1)) and not self.draws_masks:
            return
        self.segmenter = Segmenter(self.card, as_predictor(teacher), Window(overlap=_OVERLAP, coarse_pass=False))
        windows = np.mean([count_windows(shape, patch, _OVERLAP) for shape in shapes])
        # For each labelled patch, a step makes seven passes: two forward and backward, and one of the teacher.
        passes = 7 * self.card.plan.batch * patches.settings.epoch_steps
        fraction = _MASKS_COST_FRACTION if self.draws_masks else _COST_FRACTION
        self.count = min(len(shapes), math.ceil(fraction * passes / windows))

    def first_masks_due(self, before: float, progress: float) -> bool:
        """Whether this step reaches the time for the first pseudo-labels. The epoch then ends early to draw them."""
        return self.draws_masks and before < _MASKS_START <= progress

    def __call__(self, guidance: TeacherFindings, progress: float) -> TeacherFindings:
        """Search the scans whose turn it is. If there are none, `guidance` itself is returned."""
        if not self.count or not (_MASKS_START if self.draws_masks else _START) <= progress < 1:
            return guidance
        known, masks = dict(guidance.points), dict(guidance.masks)
        due = [index for index in range(len(self.cases)) if index not in known] + list(known)
        for index in due[: self.count]:
            known.pop(index, None)
            masks.pop(index, None)
            case = self.cases[index]
            classes = self._mask(case) if self.draws_masks else self._likeliest(case)
            known[index] = _points(classes, seed=index)
            if self.draws_masks and (box := bounding_box(classes)):
                masks[index] = classes[box].copy()
        if self.draws_masks and not masks:
            logger.warning("The teacher finds nothing in the unlabelled scans yet, so they are not used. Train longer.")
        return TeacherFindings(known, dict(list(masks.items())[-max(self.count, _LEAST_MASKS) :]))

    def _likeliest(self, case: PreparedCase) -> np.ndarray:
        """An (x, y, z) class map of each label's likeliest place."""

        def select(foreground: np.ndarray) -> np.ndarray:
            # The threshold is relative. Early on the teacher is unsure, but its likeliest place beats a random one.
            found = foreground > foreground.max() / 2
            return self.organ.among(found, case) if self.organ else found

        return self.segmenter.likeliest_labels(case.image(), case.image_entry().intensities, select)

    def _mask(self, case: PreparedCase) -> np.ndarray:
        classes = self.segmenter.class_map(case.image(), case.image_entry().intensities)
        spacing = model_spacing(case.facts.image, self.card.plan.resampling)
        keep_largest_of_labels(classes, self.card.labels, self.card.keep_largest, spacing)
        return classes


def _points(classes: np.ndarray, seed: int) -> tuple[Point, ...]:
    """Equally many voxels of each class, and the outermost ones, so that the points span all that was found."""
    if not len(where := np.argwhere(classes)):
        return ()
    rng, found = np.random.default_rng(seed), classes[tuple(where.T)]
    present = np.unique(found)
    drawn = [rng.choice(np.flatnonzero(found == index), math.ceil(_POINTS / len(present))) for index in present]
    return tuple(map(tuple, where[np.concatenate([*drawn, where.argmin(axis=0), where.argmax(axis=0)])].tolist()))
