"""Finish a trained model's card: which labels are organs, and for which of them post-processing is on."""

import logging
from collections.abc import Sequence

import numpy as np

from segtrial.data.cache import PreparedCase
from segtrial.data.components import pieces_of
from segtrial.data.geometry import bounding_box
from segtrial.data.learned import record_training
from segtrial.data.organs import LabelKind, Occurrence, describe_kinds, occurrences, organ_values, with_predictions
from segtrial.inference.locating import Locator
from segtrial.inference.segmenter import Segmenter
from segtrial.inference.validation import Validator
from segtrial.models.card import ModelCard
from segtrial.models.predictors import Predictor
from segtrial.settings import Settings
from segtrial.storage.workspace import Workspace
from segtrial.text import first_few
from segtrial.training.records import PreparedRun

logger = logging.getLogger(__name__)

_MOST_PREDICTED = 12
"""So many unlabelled scans are predicted to settle whether a label is an organ."""


def finished_card(prepared: PreparedRun, predictor: Predictor, locator: Locator | None) -> ModelCard:
    """Settle what had to wait for the trained network, and tell the user what was decided."""
    card, kinds, request, split = prepared.card, prepared.recipe.kinds, prepared.recipe.request, prepared.data.split
    if any(each.undecided for each in kinds) and split.unlabelled:
        scans = sorted(split.unlabelled, key=lambda case: case.image.digest)[:_MOST_PREDICTED]
        kinds = _settled(prepared, Segmenter(card, predictor, locator=locator), prepared.cached(scans))
        seen, organs = (
            tuple(sorted({*card.trained_on, *record_training(scans, prepared.workspace)})),
            organ_values(kinds),
        )
        kept = organs if request.keep_largest is None else request.keep_largest
        card = card.model_copy(update={"organs": organs, "keep_largest": kept, "trained_on": seen})
    if split.tuning and request.keep_largest is None:
        card = choose_post_processing(card, predictor, prepared.cached(split.tuning), prepared.workspace, locator)
    for line in (*describe_kinds(kinds), describe_post_processing(card, request)):
        logger.info("%s", line)
    return card


def describe_post_processing(card: ModelCard, request: Settings) -> str:
    names = first_few([f"'{label.name}'" for label in card.labels if label.value in card.keep_largest])
    keeps = f"Post-processing keeps only the largest cluster of {names}" if names else "There is no post-processing"
    if request.keep_largest is not None:
        return f"{keeps}, as keep_largest says."
    return f"{keeps}, as chosen on the tuning cases." if request.tuning_cases and card.organs else f"{keeps}."


def choose_post_processing(
    card: ModelCard,
    predictor: Predictor,
    cases: Sequence[PreparedCase],
    workspace: Workspace,
    locator: Locator | None = None,
) -> ModelCard:
    """Turn post-processing off for each organ whose Dice it lowers on these cases. A lesion never gets any."""

    def dice_with(values: tuple[int, ...]) -> dict[int, float]:
        segmenter = Segmenter(card.model_copy(update={"keep_largest": values}), predictor, locator=locator)
        return Validator(segmenter, workspace).dice_by_label(cases, regions=False)

    if not card.organs:
        return card
    plain, processed = dice_with(()), dice_with(card.organs)
    chosen = tuple(value for value in card.organs if processed.get(value, 0.0) >= plain.get(value, 0.0))
    return card.model_copy(update={"keep_largest": chosen})


def _settled(prepared: PreparedRun, segmenter: Segmenter, scans: Sequence[PreparedCase]) -> tuple[LabelKind, ...]:
    kinds = prepared.recipe.kinds
    predicted: dict[int, list[Occurrence | None]] = {i: [] for i, each in enumerate(kinds, start=1) if each.undecided}
    for case in scans:
        classes = segmenter.raw_classes(case.image(), case.facts.image)
        for index, found in predicted.items():
            found.append(
                Occurrence.of(
                    _largest_piece(np.isin(classes, segmenter.card.class_indices([kinds[index - 1].label]))),
                    case.facts.image.spacing,
                )
            )
    drawn = occurrences(prepared.data.split.labelled, prepared.data.labels, prepared.workspace)
    return tuple(
        with_predictions(each, drawn[each.label], predicted[index]) if each.undecided else each
        for index, each in enumerate(kinds, start=1)
    )


def _largest_piece(mask: np.ndarray) -> np.ndarray:
    if box := bounding_box(mask):
        pieces = pieces_of(mask[box])
        mask[box] = pieces == np.bincount(pieces[mask[box]]).argmax()
    return mask
