"""The card of the model that a run will give, from its labelled scans."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from segtrial.data.cache import Cache, PreparedCase
from segtrial.data.facts import CaseFacts, volume_ml
from segtrial.data.intensity import Normalisation, fit_window, shared_window
from segtrial.data.labels import Label, LabelEncoding
from segtrial.data.learned import record_training
from segtrial.data.organs import organ_values
from segtrial.errors import InputError
from segtrial.inference.locating import LOCATOR_WINDOW
from segtrial.models.card import LabelStatistics, ModelCard, Stage
from segtrial.planning.normalisation import ct_channels
from segtrial.text import quoted
from segtrial.training.cases import unlabelled_pool
from segtrial.training.records import Recipe, RunData

logger = logging.getLogger(__name__)
_AT_EDGE_FRACTION = 0.2


def make_card(recipe: Recipe, data: RunData, cache: Cache) -> ModelCard:
    """Describe the model to be trained. Of all masks, it reads only those of `split.labelled`."""
    split, settings = data.split, recipe.request
    labelled = [cache.locate(case) for case in split.labelled]
    seen = split.labelled + unlabelled_pool(split, recipe.method)
    _require_foreground(labelled, cache.labels)
    organs, used = organ_values(recipe.kinds), {value for label in cache.labels for value in label.values}
    spacings = np.sort([case.image.spacing for case in seen], axis=1)
    spreads = np.array([[channel.high - channel.low for channel in case.image.channels] for case in seen])
    normalisation = _normalisation(labelled, recipe.ct)
    stages = [Stage(plan=recipe.plan, normalisation=normalisation, window=settings.window)]
    if recipe.locator:
        stages.insert(0, Stage(plan=recipe.locator, normalisation=normalisation, window=LOCATOR_WINDOW))
    return ModelCard(
        stages=tuple(stages),
        labels=cache.labels,
        flips=settings.augment.flips,
        keep_largest=organs if settings.keep_largest is None else settings.keep_largest,
        usual_spacing=np.median([case.image.spacing for case in seen], axis=0).tolist(),
        spacing_range=np.stack([spacings.min(axis=0), spacings.max(axis=0)], axis=1).tolist(),
        contrast_range=np.stack([spreads.min(axis=0), spreads.max(axis=0)], axis=1).tolist(),
        trained_on=record_training(seen + split.tuning, cache.workspace),
        ct=tuple(ct_channels(split.labelled, None, data.modalities, warn=False)),
        usual=dict(_usual(split.labelled, cache.labels)),
        organs=organs,
        channel_names=data.channel_names,
        value_names={value: name for value, name in data.value_names.items() if value in used},
        usual_centre=_usual_centre(labelled),
    )


def _require_foreground(labelled: Sequence[PreparedCase], labels: LabelEncoding) -> None:
    if not (present := {index for case in labelled for index in case.classes_entry().points}):
        raise InputError(
            "The labelled training cases hold no foreground at the planned spacing. "
            "Raise --labelled, try another --seed, or set a finer spacing."
        )
    if absent := [label.name for label in labels if present.isdisjoint(labels.classes_of([label.value]))]:
        logger.warning("No labelled training case holds %s, which the model therefore cannot learn.", quoted(absent))


def _usual_centre(labelled: Sequence[PreparedCase]) -> tuple[float, ...]:
    centres = []
    for case in labelled:
        if points := [point for own in case.classes_entry().points.values() for point in own]:
            centres.append((np.min(points, axis=0) + np.max(points, axis=0) + 1) / 2 / case.image().shape[:3])
    return tuple(np.median(centres, axis=0).round(3).tolist())


def _normalisation(labelled: Sequence[PreparedCase], ct: Sequence[bool]) -> Normalisation:
    if not any(ct):
        return (None,) * len(ct)
    samples = defaultdict(list)
    for case in labelled:
        for index, points in case.classes_entry().points.items():
            samples[index].append(case.image()[tuple(np.transpose(points))])
    by_label = [np.concatenate(parts, dtype=float) for parts in samples.values()]
    return tuple(
        shared_window([fit_window(sample[:, channel]) for sample in by_label]) if is_ct else None
        for channel, is_ct in enumerate(ct)
    )


def _usual(labelled: Sequence[CaseFacts], labels: LabelEncoding) -> Iterator[tuple[int, LabelStatistics]]:
    for region in labels.scored:
        values = [value for label in labels if label.value in region.values for value in label.values]
        merged = Label(name=region.name, values=tuple(values))
        if present := [volume for volume in _volumes(labelled, merged) if volume]:
            # A small structure may lie between the drawn slices.
            always = all(_volumes([case for case in labelled if case.mask and case.mask.known_fraction == 1], merged))
            touching = sum(not set(values).isdisjoint(case.mask.at_edge) for case in labelled if case.mask)
            yield (
                region.number,
                LabelStatistics(
                    volumes_ml=(min(present), max(present)),
                    always=always,
                    at_edge=touching > _AT_EDGE_FRACTION * len(present),
                ),
            )


def _volumes(labelled: Sequence[CaseFacts], label: Label) -> list[float]:
    """In ml, from the masks in which the label is drawn wherever it occurs."""
    return [volume_ml(case, label.values) for case in labelled if case.mask and case.mask.covers(label.values)]
