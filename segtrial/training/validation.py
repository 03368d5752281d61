"""Whole-volume scores of a model on prepared cases, on their original grids."""

import math
import time
from collections.abc import Sequence

import numpy as np
from threadpoolctl import threadpool_limits

from segtrial.config import Settings
from segtrial.data.cache import Prepared
from segtrial.data.facts import load_mask
from segtrial.data.labels import to_classes, to_values
from segtrial.evaluation.metrics import dice
from segtrial.evaluation.pictures import Outlined, draw_case
from segtrial.evaluation.scores import Scores, score_case
from segtrial.evaluation.suspicions import doubt_scores
from segtrial.inference.segmenter import Segmenter
from segtrial.inference.windows import count_windows
from segtrial.machine import Progress
from segtrial.workspace import Workspace

_WATCH_SHARE = 0.06
_MOST_WATCHED = 8


class Validator:
    def __init__(self, segmenter: Segmenter, workspace: Workspace) -> None:
        self.segmenter, self.workspace, self.labels = segmenter, workspace, segmenter.card.labels
        self.seconds = 0.0
        """Spent on predicting so far."""

    @threadpool_limits.wrap(limits=1, user_api="blas")
    def score(self, cases: Sequence[Prepared], tolerance_mm: float, progress: Progress | None = None) -> Scores:
        names = {label.value: label.name for label in self.labels}
        rows = []
        for done, case in enumerate(cases, start=1):
            predicted, reference = (to_values(classes, self.labels) for classes in self._class_maps(case))
            rows += score_case(case.facts.name, predicted, reference, names, case.facts.image.spacing, tolerance_mm)
            if progress:
                progress(done / len(cases))
        scores = Scores(cases=tuple(rows), label_names=names, scored_cases=tuple(c.facts.name for c in cases))
        return scores.model_copy(update={"warnings": tuple(doubt_scores(scores))})

    def dice_by_label(self, cases: Sequence[Prepared]) -> dict[int, float]:
        """Each label's mean Dice, without the cost of the distances."""
        found: dict[int, list[float]] = {}
        for case in cases:
            predicted, reference = self._class_maps(case)
            for index, label in enumerate(self.labels, start=1):
                if (overlap := dice(predicted == index, reference == index)) is not None:
                    found.setdefault(label.value, []).append(overlap)
        return {value: float(np.mean(overlaps)) for value, overlaps in found.items()}

    def pictures(self, cases: Sequence[Prepared], scores: Scores) -> dict[str, bytes]:
        """PNGs of the worst, median and best case."""
        ranked, by_name = scores.ranked_cases(), {case.facts.name: case for case in cases}
        pictures = {}
        for rank, position in ({"worst": 0, "median": len(ranked) // 2, "best": -1} if ranked else {}).items():
            name, overlap = ranked[position]
            pictures[rank] = draw_case(f"{name}: Dice {overlap:.3f} ({rank} case)", self.outlined(by_name[name]))
        return pictures

    def outlined(self, case: Prepared) -> Outlined:
        card, spacing = self.segmenter.card, case.facts.image.spacing
        predicted, reference = self._class_maps(case)
        image = case.image()[..., 0].transpose(np.argsort(card.plan.resampling.axes(spacing)))
        if window := card.normalisation[0]:
            image = image.clip(window.low, window.high)
        return Outlined(image, reference, predicted, spacing)

    def _class_maps(self, case: Prepared) -> tuple[np.ndarray, np.ndarray]:
        started = time.perf_counter()
        predicted = self.segmenter.classes(case.image(), case.facts.image)
        self.seconds += time.perf_counter() - started
        return predicted, to_classes(load_mask(case.facts, self.workspace), self.labels)


class PeriodicValidation:
    """Dice on a fixed subset of the held-out cases, as often as adds under a tenth to the training time."""

    def __init__(self, validator: Validator, cases: Sequence[Prepared], settings: Settings) -> None:
        self.validator = validator
        segmenter, plan = validator.segmenter, validator.segmenter.card.plan
        # Costs are in voxels through the network. A training step passes each of its voxels three times.
        steps = min(settings.epoch_steps, settings.steps or settings.epoch_steps)
        allowance = _WATCH_SHARE * 3 * steps * plan.batch * math.prod(plan.patch)
        passes = 2 ** len(segmenter.card.flips) if segmenter.window.flip_average else 1
        windows = [
            count_windows(c.image().shape[:3], segmenter.roi, segmenter.window.overlap) for c in cases[:_MOST_WATCHED]
        ]
        costs = np.cumsum([passes * math.prod(segmenter.roi) * count for count in windows])
        # Two epochs' allowance buys a steadier curve than one's.
        self.cases = cases[: max(1, int(np.sum(costs <= 2 * allowance)))]
        self.every = math.ceil(costs[len(self.cases) - 1] / allowance) if cases else 0

    def __call__(self, epoch: int) -> float | None:
        if not self.cases or epoch % self.every:
            return None
        by_label = self.validator.dice_by_label(self.cases)
        return float(np.mean(list(by_label.values()))) if by_label else None
