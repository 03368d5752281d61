"""What is decided before a run's first step: its labels and cases, and the card of the model that it will give."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from segtrial.data.cache import Cache, PreparedCase
from segtrial.data.components import in_one_piece
from segtrial.data.facts import CaseFacts, volume_ml
from segtrial.data.intensity import Normalisation, fit_window, shared_window
from segtrial.data.labels import Label, LabelEncoding, choose_labels
from segtrial.data.splits import Split, training_hashes
from segtrial.data.survey import Survey
from segtrial.errors import InputError
from segtrial.inference.locating import LOCATOR_WINDOW
from segtrial.models.card import ModelCard, Stage, Usual
from segtrial.planning.normalisation import ct_channels
from segtrial.planning.plan import Plan
from segtrial.plugins.catalogue import find_method
from segtrial.settings import Network, Settings
from segtrial.text import quoted

logger = logging.getLogger(__name__)
_OFTEN = 0.2
_FEW_CASES, _LIKE_VOLUMES = 5, 4.0
"""In so few masks lesions may be single by chance. Unlike organs, they are often absent or differ by this factor."""


def checked_labels(survey: Survey, settings: Settings) -> LabelEncoding:
    """The labels to learn. Settings that do not fit them are refused."""
    labels = choose_labels(survey.label_names(), settings.labels)
    if not settings.labels:
        labels = labels.with_regions(survey.dataset.regions)
    values = [label.value for label in labels]
    if unknown := sorted(set(settings.keep_largest or ()) - set(values)):
        raise InputError(f"keep_largest names {unknown}, but the labels' values are {values}.")
    return labels


def cases_to_prepare(split: Split, settings: Settings) -> tuple[CaseFacts, ...]:
    return split.labelled + unlabelled_pool(split, settings) + split.tuning + split.validation


def unlabelled_pool(split: Split, settings: Settings) -> tuple[CaseFacts, ...]:
    return split.unlabelled if find_method(settings.method).unlabelled else ()


def pseudo_labelled(split: Split, settings: Settings) -> tuple[CaseFacts, ...]:
    """The scans that the method treats as unlabelled. Those with a partial mask are among them, for the rest."""
    partial = tuple(case.without_mask() for case in split.labelled if case.mask and case.mask.partial)
    return split.unlabelled + partial if find_method(settings.method).unlabelled else ()


def case_counts(split: Split, settings: Settings) -> dict[str, int]:
    """How many cases of each part of the split the run uses."""
    return {part: len(cases) for part, cases in split} | {"unlabelled": len(unlabelled_pool(split, settings))}


def make_card(
    split: Split, plan: Plan, cache: Cache, settings: Settings, modalities: Sequence[str] | None = None
) -> ModelCard:
    """Describe the model to be trained. Of all masks, it reads only those of `split.labelled`."""
    labelled = [cache.locate(case) for case in split.labelled]
    seen = split.labelled + unlabelled_pool(split, settings)
    fractions = _main_fractions(labelled, cache.labels)
    spacings = np.sort([case.image.spacing for case in seen], axis=1)
    spreads = np.array([[channel.high - channel.low for channel in case.image.channels] for case in seen])
    normalisation = _normalisation(labelled, ct_channels(split.labelled, settings, modalities))
    return ModelCard(
        stages=(Stage(plan=plan, normalisation=normalisation, window=settings.window),),
        labels=cache.labels,
        flips=settings.augment.flips,
        keep_largest=_keep_largest(fractions, split.labelled, cache.labels, settings),
        usual_spacing=np.median([case.image.spacing for case in seen], axis=0).tolist(),
        spacing_range=np.stack([spacings.min(axis=0), spacings.max(axis=0)], axis=1).tolist(),
        contrast_range=np.stack([spreads.min(axis=0), spreads.max(axis=0)], axis=1).tolist(),
        trained_on=training_hashes(seen + split.tuning),
        ct=tuple(ct_channels(split.labelled, Settings(), modalities, warn=False)),
        usual=dict(_usual(split.labelled, cache.labels)),
    )


def with_locator(card: ModelCard, plan: Plan) -> ModelCard:
    """The card with a locator before its own."""
    stage = Stage(plan=plan, normalisation=card.normalisation, window=LOCATOR_WINDOW)
    return card.model_copy(update={"stages": (stage, *card.stages)})


def resolve(settings: Settings, card: ModelCard) -> Settings:
    """The settings with every planned value filled in, as a run logs them. What tuning cases choose stays empty."""
    plan = card.plan
    kinds = {"ct" if window else "zscore" for window in card.normalisation}
    return settings.model_copy(
        update={
            "stages": len(card.stages),
            "spacing": plan.resampling.spacing,
            "slices_last": plan.resampling.slices_last,
            "patch": plan.patch,
            "batch": plan.batch,
            "network": Network(name=plan.network.name, levels=plan.levels or None, norm=plan.network.norm),
            "normalisation": kinds.pop() if len(kinds) == 1 else None,
            "keep_largest": None if settings.tuning_cases and settings.keep_largest is None else card.keep_largest,
            "window": settings.window.model_copy(update={"roi": settings.window.roi or plan.patch}),
        }
    )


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


def _main_fractions(labelled: Sequence[PreparedCase], labels: LabelEncoding) -> dict[int, list[float]]:
    """For each label's value, the fraction of it that lies in its largest cluster, in each case that has it."""
    fractions: dict[int, list[float]] = {label.value: [] for label in labels}
    for case in labelled:
        for index, fraction in case.classes_entry().main_share.items():
            fractions[labels[index - 1].value].append(fraction)
    if not any(fractions.values()):
        raise InputError(
            "The labelled training cases hold no foreground at the planned spacing. "
            "Raise --labelled, try another --seed, or set a finer spacing."
        )
    if absent := [label.name for label in labels if not fractions[label.value]]:
        logger.warning("No labelled training case holds %s, which the model therefore cannot learn.", quoted(absent))
    return fractions


def _keep_largest(
    fractions: dict[int, list[float]], labelled: Sequence[CaseFacts], labels: LabelEncoding, settings: Settings
) -> tuple[int, ...]:
    if settings.keep_largest is not None:
        return settings.keep_largest
    chosen = []
    for label in labels:
        found, volumes = fractions[label.value], _volumes(labelled, label)
        like_an_organ = len(found) >= _FEW_CASES or (volumes and max(volumes) <= _LIKE_VOLUMES * min(volumes))
        if found and in_one_piece(found) and like_an_organ:
            chosen.append(label.value)
    return tuple(chosen)


def _usual(labelled: Sequence[CaseFacts], labels: LabelEncoding) -> Iterator[tuple[int, Usual]]:
    for region in labels.scored:
        values = [value for label in labels if label.value in region.values for value in label.values]
        merged = Label(name=region.name, values=tuple(values))
        if present := [volume for volume in _volumes(labelled, merged) if volume]:
            # A small structure may lie between the drawn slices.
            always = all(_volumes([case for case in labelled if case.mask and case.mask.known_fraction == 1], merged))
            touching = sum(not set(values).isdisjoint(case.mask.at_edge) for case in labelled if case.mask)
            yield (
                region.number,
                Usual(
                    volumes_ml=(min(present), max(present)),
                    always=always,
                    at_edge=touching > _OFTEN * len(present),
                ),
            )


def _volumes(labelled: Sequence[CaseFacts], label: Label) -> list[float]:
    """In ml, from the masks in which the label is drawn wherever it occurs."""
    return [volume_ml(case, label.values) for case in labelled if case.mask and case.mask.covers(label.values)]
