"""Join models of one plan into one model, which averages their probabilities."""

from collections.abc import Iterable, Sequence

from segtrial.data.intensity import CtWindow
from segtrial.models.card import LabelStatistics, ModelCard, Range, Stage
from segtrial.models.saved import SavedModel


def ensemble_of(models: Sequence[SavedModel]) -> SavedModel:
    """The ensemble of models that share their labels and their stages' plans. It has seen all that any of them has."""
    cards, first = [model.card for model in models], models[0].card
    regions = dict.fromkeys(number for card in cards for number in card.usual)
    joined = {
        "stages": tuple(_joined_stage(stages) for stages in zip(*(card.stages for card in cards), strict=True)),
        "keep_largest": tuple(each for each in first.keep_largest if all(each in own.keep_largest for own in cards)),
        "spacing_range": tuple(map(_widest, zip(*(card.spacing_range for card in cards), strict=True))),
        "contrast_range": tuple(map(_widest, zip(*(card.contrast_range for card in cards), strict=True))),
        "trained_on": tuple(sorted({mark for card in cards for mark in card.trained_on})),
        "usual": {number: _joined_statistics(cards, number) for number in regions},
    }
    return SavedModel.of_members(first.model_copy(update=joined), models)


def _joined_stage(stages: Sequence[Stage]) -> Stage:
    members = tuple(stage.normalisation for stage in stages)
    shared = tuple(_covering([each for each in windows if each]) for windows in zip(*members, strict=True))
    return stages[0].model_copy(update={"normalisation": shared, "members": members})


def _covering(windows: Sequence[CtWindow]) -> CtWindow | None:
    """A window that clips nothing that any of these keeps, so that each can be recovered from it."""
    if not windows:
        return None
    low, high = _widest((window.low, window.high) for window in windows)
    return windows[0].model_copy(update={"low": low, "high": high})


def _joined_statistics(cards: Sequence[ModelCard], number: int) -> LabelStatistics:
    found = [card.usual[number] for card in cards if number in card.usual]
    return LabelStatistics(
        volumes_ml=_widest(each.volumes_ml for each in found),
        always=len(found) == len(cards) and all(each.always for each in found),
        at_edge=any(each.at_edge for each in found),
    )


def _widest(ranges: Iterable[Range]) -> Range:
    lows, highs = zip(*ranges, strict=True)
    return min(lows), max(highs)
