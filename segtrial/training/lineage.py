"""What a challenger takes over from the champion."""

from segtrial.config import Network, Settings
from segtrial.errors import InputError
from segtrial.inference.model import ModelCard


def with_plan_of(card: ModelCard, settings: Settings) -> Settings:
    """The champion's plan, for all that the settings leave open. A change between 2D and 3D plans anew."""
    plan = card.plan
    if (None in plan.resampling.spacing and 1 in plan.patch) != (settings.dimensions == 2):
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
