"""What a challenger takes over from the champion."""

from segtrial.config import Network, Settings, Window
from segtrial.data.architecture import require_divisible
from segtrial.data.labels import Labels
from segtrial.data.plan import Plan
from segtrial.errors import InputError
from segtrial.inference.model import ModelCard
from segtrial.inference.segmenter import require_flips
from segtrial.text import some


def with_plan_of(card: ModelCard, settings: Settings, single_slices: bool) -> Settings:
    """The champion's plan, for all that the settings leave open. A change between 2D and 3D plans anew."""
    plan = card.plan
    if (None in plan.resampling.spacing and 1 in plan.patch) != (settings.dimensions == 2 or single_slices):
        return settings
    planned = {
        "spacing": plan.resampling.spacing,
        "slices_last": plan.resampling.slices_last,
        "patch": plan.patch,
        "batch": plan.batch,
    }
    network = Network(levels=settings.network.levels or plan.levels, norm=settings.network.norm or plan.norm)
    unset = {name: value for name, value in planned.items() if getattr(settings, name) is None}
    return settings.model_copy(update=unset | {"network": network})


def require_comparable(champion: ModelCard, plan: Plan, labels: Labels, channels: int, window: Window) -> None:
    """Refuse, before it is trained, a challenger that the gate could not score like the champion."""
    remedy = "Change that back, or train under another --name."
    if lost := [label.name for label in champion.labels if label.values not in [own.values for own in labels]]:
        raise InputError(f"The champion's {some(lost)} would be missing or defined otherwise. {remedy}")
    if channels != len(champion.normalisation):
        raise InputError(f"The scans have {channels} channel(s), the champion {len(champion.normalisation)}. {remedy}")
    try:
        require_divisible("window", window.roi or plan.patch, champion.plan.levels)
        if window.flip_average:
            require_flips(champion.flips)
    except InputError as error:
        raise InputError(f"The champion must be scored with the challenger's window. {error}") from error


def descended_from(ancestor: ModelCard, card: ModelCard) -> ModelCard:
    """The card of a model that starts from another's weights, and so has seen all that the other has."""

    def shape(of: ModelCard) -> tuple:
        return of.plan.levels, [label.values for label in of.labels], len(of.normalisation)

    if shape(ancestor) != shape(card):
        raise InputError(
            "The champion has other labels, channels or network levels, so its weights do not fit. "
            "Set retrain.start=scratch."
        )
    seen = tuple(sorted({*ancestor.trained_on, *card.trained_on}))
    return card.model_copy(update={"normalisation": ancestor.normalisation, "trained_on": seen})
