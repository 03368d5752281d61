"""What a challenger takes over from the champion."""

from segtrial.config import Network, Settings, Window
from segtrial.data.labels import LabelEncoding
from segtrial.errors import InputError
from segtrial.inference.model import ModelCard
from segtrial.inference.segmenter import require_flips
from segtrial.planning.architecture import require_multiple
from segtrial.planning.plan import Plan
from segtrial.text import some


def with_plan_of(card: ModelCard, settings: Settings, single_slices: bool) -> Settings:
    """The champion's plan, for all that the settings leave open. A change of dimensions or stages plans anew."""
    plan = card.plan
    was_2d = None in plan.resampling.spacing and 1 in plan.patch
    if was_2d != (settings.dimensions == 2 or single_slices) or settings.stages not in (None, len(card.stages)):
        return settings
    planned = {
        "stages": len(card.stages),
        "spacing": plan.resampling.spacing,
        "slices_last": plan.resampling.slices_last,
        "patch": plan.patch,
        "batch": plan.batch,
    }
    unset = {name: value for name, value in planned.items() if getattr(settings, name) is None}
    own = settings.network
    network = Network(name=own.name, levels=own.levels or plan.levels or None, norm=own.norm or plan.network.norm)
    return settings.model_copy(update=unset | {"network": network})


def require_comparable(champion: ModelCard, plan: Plan, labels: LabelEncoding, channels: int, window: Window) -> None:
    """Refuse, before it is trained, a challenger that the gate could not score like the champion."""
    remedy = "Change that back, or train under another --name."
    if lost := [label.name for label in champion.labels if label.values not in [own.values for own in labels]]:
        raise InputError(f"The champion's {some(lost)} would be missing or defined otherwise. {remedy}")
    if channels != champion.channels:
        raise InputError(f"The scans have {channels} channel(s), the champion {champion.channels}. {remedy}")
    try:
        require_multiple("window", window.roi or plan.patch, champion.plan.network.multiple)
        if window.flip_average:
            require_flips(champion.flips)
    except InputError as error:
        raise InputError(f"The champion must be scored with the challenger's window. {error}") from error
