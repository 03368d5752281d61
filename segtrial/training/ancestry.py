"""What a run takes over from the model that it starts from: the plan, the weights and the cases that it has seen."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from segtrial.data.cases import name_key
from segtrial.data.facts import CaseFacts
from segtrial.data.intensity import CtWindow
from segtrial.data.labels import Label, LabelEncoding
from segtrial.data.learned import leakage_doubts, unseen
from segtrial.data.organs import LabelKind, as_known_organ
from segtrial.errors import FileError, InputError
from segtrial.inference.familiarity import unfamiliar
from segtrial.models.card import ModelCard
from segtrial.models.saved import SavedModel
from segtrial.settings import AUTO, RESNET, UNET, Settings
from segtrial.storage.workspace import Workspace
from segtrial.training.records import RunData


def read_ancestor(path: Path) -> SavedModel:
    if not path.is_dir():
        raise FileError(
            path,
            "is no model folder. A run can start only from a model that segtrial trained. "
            "Give its URI, or export it as a folder.",
        )
    return SavedModel.read(path)


def keep_ancestor(model: SavedModel, workspace: Workspace) -> Path:
    """Copy the model into the workspace, where changes to the original cannot affect it, and return its folder."""
    if not (card := workspace.cache / "ancestors" / model.digest() / "model.json").exists():
        model.write(card.parent)
    return card.parent


def settings_from_ancestor(ancestor: ModelCard, settings: Settings, channels: int) -> Settings:
    """Fill the settings from the ancestor's plan, and refuse those that its weights would not fit."""
    if channels != ancestor.channels:
        raise InputError(
            f"The scans have {channels} channel(s), but {settings.start_from} takes {ancestor.channels}. "
            "Give it the channels that it was trained on, or leave --from out."
        )
    plan, asked = ancestor.plan, settings.network
    network = plan.as_settings()["network"]
    conflicts = {
        # Version 0.2.0 stored `unet` for a name that was not given, also beside a plug-in's network.
        "network.name": asked.name not in (AUTO, network.name) and (asked.name != UNET or network.name == RESNET),
        "network.levels": asked.levels not in (None, network.levels),
        "network.norm": asked.norm not in (None, network.norm),
        "stages": settings.stages not in (None, len(ancestor.stages)),
        "dimensions": settings.dimensions == 2 and not plan.is_2d,
    }
    if differing := [name for name, differs in conflicts.items() if differs]:
        raise InputError(
            f"{differing[0]} differs from that of {settings.start_from}, whose weights would not fit. Leave it out."
        )
    if len(ancestor.stages) == 2 and settings.steps == 1:
        raise InputError(f"{settings.start_from} has two stages, which need at least 2 steps.")
    own = settings.model_copy(update={"network": network, "dimensions": 2 if plan.is_2d else 3})
    if not settings.normalisation and not any(ancestor.normalisation):
        own = own.model_copy(update={"normalisation": "zscore"})
    return with_plan_of(ancestor, own, single_slices=False)


def with_plan_of(card: ModelCard, settings: Settings, single_slices: bool) -> Settings:
    """Fill the empty settings from a model's plan, unless they ask for other dimensions or stages."""
    plan = card.plan
    if plan.is_2d != (settings.dimensions == 2 or single_slices) or settings.stages not in (None, len(card.stages)):
        return settings
    unset = {name: value for name, value in plan.as_settings().items() if getattr(settings, name) is None}
    own = settings.network
    # A plug-in's network must be named, since it needs its plug-in.
    if own.name == AUTO and not (own.weights or own.levels or own.norm):
        own = own.model_copy(update={"name": RESNET if plan.network.name == RESNET else UNET})
    network = own.model_copy(
        update={"levels": own.levels or plan.levels or None, "norm": own.norm or plan.network.norm}
    )
    return settings.model_copy(update=unset | {"network": network})


def card_after_ancestor(ancestor: ModelCard, card: ModelCard, takes_weights: bool) -> ModelCard:
    """Adapt a new card to its ancestor: take over the CT windows and, with the weights, the cases trained on."""

    def shape(of: ModelCard) -> tuple:
        return len(of.stages), of.plan.network.name, of.plan.levels, of.channels

    if shape(ancestor) != shape(card):
        raise InputError(
            "The champion has other channels, stages or network, so its weights do not fit. Set retrain.start=scratch."
        )
    new_labels = None in matching_classes(ancestor.labels, card.labels)
    windows = tuple(
        _inherited_ct_window(*pair, new_labels) for pair in zip(ancestor.normalisation, card.normalisation, strict=True)
    )
    stages = [stage.model_copy(update={"normalisation": windows}) for stage in card.stages]
    seen = tuple(sorted({*ancestor.trained_on, *card.trained_on})) if takes_weights else card.trained_on
    return card.model_copy(update={"stages": tuple(stages), "trained_on": seen})


def kinds_after(earlier: ModelCard, kinds: Sequence[LabelKind], labels: LabelEncoding) -> tuple[LabelKind, ...]:
    """Settle the undecided labels that an earlier model found to be organs."""
    organs = [] if earlier.organs_assumed else earlier.class_indices(earlier.organs)
    pairs = zip(kinds, matching_classes(earlier.labels, labels)[1 : 1 + len(labels)], strict=True)
    return tuple(as_known_organ(kind) if kind.undecided and index in organs else kind for kind, index in pairs)


def without_seen_cases(data: RunData, ancestor: ModelCard, workspace: Workspace) -> RunData:
    """Remove the validation and tuning cases that the ancestor learned from."""
    split = data.split
    kept = {
        part: tuple(unseen(getattr(split, part), ancestor.trained_on, workspace, data.surveyed))
        for part in ("validation", "tuning")
    }
    return replace(data, split=split.model_copy(update=kept))


def require_unseen_cases(data: RunData, ancestor: ModelCard, settings: Settings, workspace: Workspace) -> None:
    left = without_seen_cases(data, ancestor, workspace).split
    if data.split.validation and not left.validation:
        raise InputError(
            f"{settings.start_from} learned from every case of fold {settings.fold}, so none could be scored. "
            "Give the fold that it held out, add new cases, or give --fold all to train without a score."
        )
    if data.split.tuning and not left.tuning:
        raise InputError(f"{settings.start_from} learned from all the tuning cases. Leave tuning_cases out.")


def ancestry_warnings(data: RunData, ancestor: ModelCard, card: ModelCard, workspace: Workspace) -> Iterator[str]:
    """Warn of held-out cases that the ancestor has seen, and of scans unlike its own. `card` is the new model's."""
    if data.split.validation or data.split.tuning:
        yield from leakage_doubts(ancestor.trained_on, workspace)
    if left_out := len(data.split.validation) - len(without_seen_cases(data, ancestor, workspace).split.validation):
        yield f"{left_out} held-out case(s) are not scored, since the starting model has learned from them."
    if ancestor.channels > 1 and data.channel_names and not ancestor.channel_names:
        yield f"The starting model knows no names for its channels, and gets {', '.join(data.channel_names)}."
    if difference := _domain_shift(ancestor, card, data.split.labelled):
        yield (
            f"The model that this run starts from learned from another kind of scan: {difference}. It may not help, "
            "and its plan may not suit. `compare --from` shows whether it does."
        )


def inherited_weights(ancestor: SavedModel, card: ModelCard, fresh: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The ancestor's weights for its last stage. What belongs to labels that it lacks is taken from `fresh`."""
    old, classes = ancestor.last_weights, matching_classes(ancestor.card.labels, card.labels)
    if classes == list(range(ancestor.card.labels.classes)):
        return old
    if not (class_weights := card.plan.network.abilities.class_weights):
        # Nothing tells which of a plug-in's weights belong to a label, except that their shapes change.
        return old | {name: new for name, new in fresh.items() if name in old and new.shape != old[name].shape}
    weights = dict(old)
    for name in class_weights:
        new = fresh[name].reshape(-1, card.labels.classes).copy()
        for index, source in enumerate(classes):
            if source is not None:
                new[:, index] = old[name].reshape(len(new), -1)[:, source]
        weights[name] = new.reshape(fresh[name].shape)
    return weights


def matching_classes(old: LabelEncoding, new: LabelEncoding) -> list[int | None]:
    """For each new class, the old one that means the same, if there is one. The background is first."""

    def unnamed(label: Label) -> bool:
        return label.name == f"label {label.value}"

    def match(label: Label) -> int | None:
        for index, other in enumerate(old, start=1):
            by_value = unnamed(label) or unnamed(other)
            if other.values == label.values if by_value else name_key(other.name) == name_key(label.name):
                return index
        return None

    classes = [0, *map(match, new)]
    own = {label.value: old[index - 1].value for label, index in zip(new, classes[1:], strict=True) if index}
    overlaps = {frozenset(members): index for index, members in enumerate(old.members)}
    return classes + [overlaps.get(frozenset(own.get(value, 0) for value in members)) for members in new.overlaps]


def _inherited_ct_window(old: CtWindow | None, new: CtWindow | None, new_labels: bool) -> CtWindow | None:
    """Keep the old CT window, which the weights expect. For new labels, widen its limits to cover the new one."""
    if not (old and new):
        return new
    return old.model_copy(update={"low": min(old.low, new.low), "high": max(old.high, new.high)}) if new_labels else old


def _domain_shift(ancestor: ModelCard, card: ModelCard, cases: tuple[CaseFacts, ...]) -> str | None:
    for old, new in zip(ancestor.ct or ancestor.normalisation, card.ct or card.normalisation, strict=True):
        if bool(old) != bool(new):
            return "it takes CT, which these are not" if old else "these are CT, which it does not take"
    odd = [(case.name, found[0]) for case in cases if (found := list(unfamiliar(ancestor, case.image)))]
    return " ".join(odd[0]) if 2 * len(odd) > len(cases) else None
