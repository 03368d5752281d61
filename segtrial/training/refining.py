"""Train the locator further on the unlabelled scans, with the masks that the second stage draws in them.

A locator that has seen few scans marks look-alikes too. The second stage tells those from the organ far better.
"""

import logging
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from segtrial.data.cache import store_classes
from segtrial.inference.locating import WIDENED, Search
from segtrial.inference.segmenter import Segmenter, load_locator
from segtrial.models.saved import SavedModel
from segtrial.planning.budget import Budget
from segtrial.storage.records import Stored
from segtrial.training.learner import Learner
from segtrial.training.listeners import StageListener
from segtrial.training.locator import LocatorOutcome
from segtrial.training.loop import Listener, fit
from segtrial.training.patches.sampler import PatchSampler
from segtrial.training.records import PreparedRun

logger = logging.getLogger(__name__)

_MOST_SCANS = 32
_DRAWING_FRACTION = 0.4
"""The most of this step's minutes that goes on drawing the masks."""


class DrawnMasks(Stored):
    """The unlabelled scans in which the second stage was sure of its box. A resumed run learns from the same ones."""

    VERSION = 1

    scans: tuple[int, ...]
    """By their indices."""
    seconds: float


def refine_locator(
    prepared: PreparedRun, first: LocatorOutcome, segmenter: Segmenter, folder: Path, listener: Listener
) -> LocatorOutcome:
    """Spend what `first` has set aside for this, if anything. Work that `folder` holds is not repeated."""
    if not (first.refining and first.model):
        return first
    card, split, budget = first.model.card, prepared.data.split, first.refining
    if not (path := folder / "masks.json").exists():
        _draw_masks(prepared, segmenter, budget, folder).write(path)
    drawn = DrawnMasks.read(path)
    coarse = prepared.cached([split.unlabelled[index] for index in drawn.scans], stage=0)
    cases = prepared.cached(split.labelled, stage=0)
    cases += [
        replace(case, classes_path=_mask_path(folder, index)) for index, case in zip(drawn.scans, coarse, strict=True)
    ]
    if budget.minutes:
        budget = Budget(minutes=max(budget.minutes - drawn.seconds / 60, budget.minutes / 2))
    recipe = prepared.recipe.for_locator().model_copy(update={"budget": budget})
    learner = Learner(card, recipe, first.model.weights)
    listener = StageListener(listener, first.second_ends, 1.0, "locator/refined/")
    done = fit(learner, PatchSampler(cases, [], card, recipe), folder / "refined.npz", listener)
    logger.info("The locator also learned from the second stage's masks of %d unlabelled scans.", len(coarse))
    model = SavedModel(card, learner.weights())
    return replace(
        first,
        model=model,
        locator=load_locator(model, prepared.card),
        steps=first.steps + done.step,
        seconds=first.seconds + drawn.seconds + done.train_seconds,
    )


# NumPy's idle BLAS threads spin, which takes cores from TensorFlow.
@threadpool_limits.wrap(limits=1, user_api="blas")
def _draw_masks(prepared: PreparedRun, segmenter: Segmenter, budget: Budget, folder: Path) -> DrawnMasks:
    unlabelled, grid = prepared.data.split.unlabelled, prepared.card.stages[0].plan.resampling
    kept, started = [], time.perf_counter()
    for index in (
        np.random.default_rng(prepared.recipe.request.seed).permutation(len(unlabelled))[:_MOST_SCANS].tolist()
    ):
        [case], searches = prepared.cached([unlabelled[index]]), list[Search]()
        classes = segmenter.classes(case.image(), case.facts.image, searches.append)
        if searches[0].note in (None, WIDENED):
            store_classes(_mask_path(folder, index), grid.classes(classes, case.facts.image.spacing))
            kept.append(index)
        if budget.minutes and time.perf_counter() - started > _DRAWING_FRACTION * 60 * budget.minutes:
            break
    return DrawnMasks(scans=tuple(kept), seconds=time.perf_counter() - started)


def _mask_path(folder: Path, index: int) -> Path:
    return folder / f"mask-{index}.npy"
