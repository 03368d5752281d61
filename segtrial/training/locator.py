"""Train a model's locator, and cut the training scans down to the boxes in which its second stage learns."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from segtrial.data.boxes import box_around, box_between, corners, grown
from segtrial.data.cache import PreparedCase, model_spacing
from segtrial.data.facts import undrawn_classes
from segtrial.data.geometry import Box, bounding_box
from segtrial.errors import InputError
from segtrial.inference.locating import Locator
from segtrial.inference.segmenter import load_locator
from segtrial.models.card import ModelCard
from segtrial.models.saved import SavedModel
from segtrial.planning.budget import Budget
from segtrial.storage.records import Stored
from segtrial.text import first_few
from segtrial.training.cases import cases_to_pseudo_label
from segtrial.training.learner import Learner
from segtrial.training.listeners import StageListener
from segtrial.training.loop import Listener, fit
from segtrial.training.patches.sampler import PatchSampler
from segtrial.training.records import CHECKPOINT_FILE, PreparedRun, Recipe

logger = logging.getLogger(__name__)

_BOX_MARGIN = 0.1
"""Training boxes grow by this fraction on each side, so that they hold all that a box placed off centre would show."""
_PLACING_FRACTION = 0.12
"""The most of a budget of minutes that goes on placing boxes in unlabelled scans."""
_REFINING_FRACTION, _MOST_IN_DOUBT = 0.12, 0.1
"""So much of the second stage's budget goes back to a locator that is in doubt in over this fraction of the scans."""

Corners = tuple[tuple[int, ...], tuple[int, ...]]


class PlacedBoxes(Stored):
    """The boxes that the locator placed in the unlabelled scans. A resumed run learns from the same ones."""

    VERSION = 1

    boxes: dict[int, Corners | None]
    """By the unlabelled scan's index. None where the locator found nothing, or its find is in doubt."""
    seconds: float


@dataclass(frozen=True)
class LocatorOutcome:
    """What a run has when its second stage begins. With one stage, that is the whole scans and the whole budget."""

    labelled: Sequence[PreparedCase]
    unlabelled: Sequence[PreparedCase]
    budget: Budget
    """What is left of it."""
    model: SavedModel | None = None
    locator: Locator | None = None
    steps: int = 0
    seconds: float = 0.0
    progress: float = 0.0
    """The fraction of the run that is done."""
    refining: Budget | None = None
    """What is set aside to train the locator further, after the second stage."""

    @property
    def second_ends(self) -> float:
        """The fraction of the run that will be done after the second stage."""
        return 1 - (1 - self.progress) * _REFINING_FRACTION if self.refining else 1.0


def train_locator_stage(
    prepared: PreparedRun, ancestor: SavedModel | None, folder: Path, listener: Listener
) -> LocatorOutcome:
    """Train the locator if the model has one, and crop the training scans to their boxes.

    `ancestor` is the locator of the model that the run starts from. Work that `folder` holds is not repeated.
    """
    recipe, card, split = prepared.recipe, prepared.card, prepared.data.split
    labelled, unlabelled = prepared.cached(split.labelled), prepared.cached(cases_to_pseudo_label(split, recipe.method))
    if card.locator is None:
        return LocatorOutcome(labelled, unlabelled, recipe.budget)
    first, rest = recipe.for_locator(), recipe.budget.divided()[1]
    progress = first.budget.amount / recipe.budget.amount
    coarse = prepared.cached(split.labelled, stage=0)
    if not any(case.classes_entry().points for case in coarse):
        raise InputError("The labelled structures are too thin for a coarse locator to see. Set stages=1.")
    learner = Learner(card.locator, first, ancestor=ancestor)
    patches = PatchSampler(coarse, [], card.locator, first)
    done = fit(learner, patches, folder / CHECKPOINT_FILE, StageListener(listener, 0, progress, "locator/"))
    model = SavedModel(card.locator, learner.weights())
    locator = load_locator(model, card)
    assert locator is not None
    if not (path := folder / "boxes.json").exists():
        _place_boxes(locator, unlabelled, recipe, bool(card.organs)).write(path)
    placed = PlacedBoxes.read(path)
    seconds = done.train_seconds + placed.seconds
    if recipe.budget.minutes:
        # A slow start must still leave the second stage something to learn in.
        rest = Budget(minutes=max(recipe.budget.minutes - seconds / 60, rest.amount / 2))
    refining = None
    if recipe.request.one_organ and _needs_refining(placed, card) and split.unlabelled and rest.steps != 1:
        refining, rest = rest.split(_REFINING_FRACTION * rest.amount)
    boxed = [_cut(unlabelled[index], box_between(*box)) for index, box in placed.boxes.items() if box]
    return LocatorOutcome(
        labelled=[_cut(case, _box_of_mask(case, card)) for case in labelled],
        unlabelled=boxed,
        budget=rest,
        model=model,
        locator=locator,
        steps=done.step,
        seconds=seconds,
        progress=progress,
        refining=refining,
    )


def _needs_refining(placed: PlacedBoxes, card: ModelCard) -> bool:
    """The locator would learn that all outside a box is background, which a second lesion must never be."""
    in_doubt = sum(box is None for box in placed.boxes.values())
    return len(card.organs) == len(card.labels) and in_doubt > _MOST_IN_DOUBT * len(placed.boxes)


# NumPy's idle BLAS threads spin, which takes cores from TensorFlow.
@threadpool_limits.wrap(limits=1, user_api="blas")
def _place_boxes(locator: Locator, cases: Sequence[PreparedCase], recipe: Recipe, organs: bool) -> PlacedBoxes:
    plan, minutes = recipe.plan, recipe.budget.minutes
    boxes: dict[int, Corners | None] = {}
    started = time.perf_counter()
    # In a random order, so that a pool which is cut short is a fair sample.
    for index in np.random.default_rng(recipe.request.seed).permutation(len(cases)).tolist():
        case = cases[index]
        finds = locator.find(case.image(), model_spacing(case.facts.image, plan.resampling), plan.patch, organs)
        box = None if finds.in_doubt else finds.boxes[0]
        boxes[index] = (tuple(part.start for part in box), tuple(part.stop for part in box)) if box else None
        if minutes and time.perf_counter() - started > _PLACING_FRACTION * 60 * minutes:
            break
    if len(boxes) < len(cases):
        logger.warning(
            "The budget allowed for locating %d of the %d unlabelled scans, and the others are not used. "
            "Raise --minutes to use more.",
            len(boxes),
            len(cases),
        )
    if lost := [cases[index].facts.name for index, box in boxes.items() if box is None]:
        # A box on a look-alike would teach the second stage that this is the organ.
        outcome = "leaves them out" if any(boxes.values()) else "learns from the labelled scans alone"
        logger.warning(
            "The locator is unsure where the structures are in %s, so the second stage %s.", first_few(lost), outcome
        )
    return PlacedBoxes(boxes=boxes, seconds=time.perf_counter() - started)


def _box_of_mask(case: PreparedCase, card: ModelCard) -> Box | None:
    """Return the training box round a mask's foreground, or None if it has none, so that the whole scan is used."""
    plan = card.plan
    if (found := bounding_box(classes := case.estimated_classes(plan.resampling))) is None or plan.box_mm is None:
        return None
    low, high = corners(found)
    size = np.divide(plan.box_mm, model_spacing(case.facts.image, plan.resampling))
    if undrawn_classes(case.facts, card.labels).any():
        # The other labels may lie on either side, so this holds every box that holds the drawn ones.
        size = 2 * size - (high - low)
    return box_around((low + high) / 2, np.maximum(size, np.maximum(plan.patch, high - low + 2)), classes.shape)


def _cut(case: PreparedCase, box: Box | None) -> PreparedCase:
    if not box:
        return case
    low, high = corners(box)
    margin = _BOX_MARGIN * (high - low)
    return replace(case, box=grown(box, margin, margin, case.image().shape[:3]))
