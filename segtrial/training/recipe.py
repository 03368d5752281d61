"""From a split to all that training needs: the plan, the prepared scans and the model's card."""

import logging
from collections.abc import Sequence

import numpy as np

from segtrial.config import Network, Settings
from segtrial.data.cache import Cache, Prepared
from segtrial.data.components import in_one_piece
from segtrial.data.facts import CaseFacts
from segtrial.data.intensity import Normalisation, fit_window
from segtrial.data.labels import Labels, choose_labels
from segtrial.data.plan import Plan
from segtrial.data.splits import Split
from segtrial.data.survey import Survey
from segtrial.errors import InputError
from segtrial.inference.model import ModelCard
from segtrial.inference.segmenter import require_flips
from segtrial.networks.devices import training_devices
from segtrial.networks.precision import fastest_precision
from segtrial.workspace import digest

logger = logging.getLogger(__name__)
_ONE_PIECE_CASES = 5
"""Fewer cases than this do not show that a label is always in one piece."""
_LEAST_CT_SPREAD = 50.0
"""A scan whose intensities span less is not in Hounsfield units."""


def checked_labels(survey: Survey, settings: Settings) -> Labels:
    """The labels to learn. Settings that cannot work are refused here, before they leave a failed run behind."""
    labels = choose_labels(survey.label_names(), settings.labels)
    values = [label.value for label in labels]
    if unknown := sorted(set(settings.keep_largest or ()) - set(values)):
        raise InputError(f"keep_largest names {unknown}, but the labels' values are {values}.")
    if settings.window.flip_average:
        require_flips(settings.augment.flips)
    return labels


def cases_to_prepare(split: Split, settings: Settings) -> tuple[CaseFacts, ...]:
    return split.labelled + unlabelled_pool(split, settings) + split.tuning + split.validation


def unlabelled_pool(split: Split, settings: Settings) -> tuple[CaseFacts, ...]:
    return () if settings.method == "supervised" else split.unlabelled


def fingerprints(case: CaseFacts) -> set[str]:
    """What a model remembers of a case, to know it or its subject again. Both are hashes."""
    return {case.image.voxels, *([digest("subject", case.case.subject)] if case.case.subject else [])}


def unseen_cases(cases: Sequence[CaseFacts], cards: Sequence[ModelCard]) -> list[CaseFacts]:
    """The cases from which, and from whose subjects, none of the models learned."""
    seen = {mark for card in cards for mark in card.trained_on}
    return [case for case in cases if not fingerprints(case) & seen]


def make_card(
    split: Split, plan: Plan, cache: Cache, settings: Settings, modalities: Sequence[str] | None = None
) -> ModelCard:
    """Describe the model to be trained. Of all labels, it reads only those of `split.labelled`."""
    labelled = [cache.locate(case) for case in split.labelled]
    seen = split.labelled + unlabelled_pool(split, settings)
    shares = _main_shares(labelled, cache.labels)
    spacings = np.sort([case.image.spacing for case in seen], axis=1)
    spreads = np.array([[channel.high - channel.low for channel in case.image.channels] for case in seen])
    return ModelCard(
        plan=plan,
        labels=cache.labels,
        normalisation=_normalisation(labelled, ct_channels(split.labelled, settings, modalities)),
        window=settings.window,
        flips=settings.augment.flips,
        keep_largest=_keep_largest(shares, settings),
        usual_spacing=np.median([case.image.spacing for case in seen], axis=0).tolist(),
        spacing_range=np.stack([spacings.min(axis=0), spacings.max(axis=0)], axis=1).tolist(),
        contrast_range=np.stack([spreads.min(axis=0), spreads.max(axis=0)], axis=1).tolist(),
        trained_on=tuple(sorted({mark for case in seen + split.tuning for mark in fingerprints(case)})),
    )


def ct_channels(cases: Sequence[CaseFacts], settings: Settings, modalities: Sequence[str] | None) -> list[bool]:
    """Which channels are CT: by the setting, else by `dataset.json`, else by most scans' intensities."""
    by_look = np.mean([[channel.ct for channel in case.image.channels] for case in cases], axis=0) > 0.5
    spreads = np.median([[channel.high - channel.low for channel in case.image.channels] for case in cases], axis=0)
    rescaled = spreads < _LEAST_CT_SPREAD
    if settings.normalisation == "ct" and rescaled.any():
        raise InputError(
            f"normalisation=ct needs Hounsfield units, but the scans span {spreads.min():.3g}. Use zscore."
        )
    if settings.normalisation:
        return [settings.normalisation == "ct"] * len(by_look)
    names = [name.upper() for name in modalities or [""] * len(by_look)]
    ct = np.array([name == "CT" or (look and "MR" not in name) for name, look in zip(names, by_look, strict=True)])
    if (ct & rescaled).any():
        logger.warning("dataset.json says CT, but the scans are not in Hounsfield units, so they are z-scored.")
    return (ct & ~rescaled).tolist()


def resolve(settings: Settings, card: ModelCard) -> Settings:
    """The settings with every planned value filled in. What tuning cases are to choose stays open."""
    plan = card.plan
    kinds = {"ct" if window else "zscore" for window in card.normalisation}
    return settings.model_copy(
        update={
            "spacing": plan.resampling.spacing,
            "slices_last": plan.resampling.slices_last,
            "patch": plan.patch,
            "batch": plan.batch,
            "groups": settings.groups or len(training_devices()),
            "network": Network.model_validate({"levels": plan.levels, "norm": plan.norm}),
            "normalisation": kinds.pop() if len(kinds) == 1 else None,
            "keep_largest": None if settings.tuning_cases and settings.keep_largest is None else card.keep_largest,
            "precision": fastest_precision() if settings.precision == "auto" else settings.precision,
            "window": settings.window.model_copy(update={"roi": settings.window.roi or plan.patch}),
        }
    )


def _normalisation(labelled: Sequence[Prepared], ct: Sequence[bool]) -> Normalisation:
    if not any(ct):
        return (None,) * len(ct)
    foreground = np.concatenate([np.reshape(case.classes_entry().foreground, (-1, len(ct))) for case in labelled])
    return tuple(fit_window(foreground[:, channel]) if is_ct else None for channel, is_ct in enumerate(ct))


def _main_shares(labelled: Sequence[Prepared], labels: Labels) -> dict[int, list[float]]:
    """For each label's value, the share in its largest cluster of each case that has it."""
    shares: dict[int, list[float]] = {label.value: [] for label in labels}
    for case in labelled:
        for index, share in case.classes_entry().main_share.items():
            shares[labels[index - 1].value].append(share)
    if not any(shares.values()):
        raise InputError(
            "The labelled training cases hold no foreground at the planned spacing. "
            "Raise --labelled, try another --seed, or set a finer spacing."
        )
    for label in labels:
        if not shares[label.value]:
            logger.warning("No labelled training case holds '%s', so the model cannot learn it.", label.name)
    return shares


def _keep_largest(shares: dict[int, list[float]], settings: Settings) -> tuple[int, ...]:
    if settings.keep_largest is None:
        return tuple(value for value, found in shares.items() if len(found) >= _ONE_PIECE_CASES and in_one_piece(found))
    return settings.keep_largest
