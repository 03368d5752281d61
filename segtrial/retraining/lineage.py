"""What a challenger must have in common with the champion."""

from collections.abc import Sequence

from segtrial.data.labels import LabelEncoding
from segtrial.data.splits import content_hashes
from segtrial.data.survey import Survey
from segtrial.errors import InputError
from segtrial.inference.segmenter import require_flips
from segtrial.models.card import ModelCard
from segtrial.planning.architecture import require_multiple
from segtrial.planning.plan import Plan
from segtrial.settings import Window
from segtrial.text import some


def require_same_task(champion: ModelCard, survey: Survey, labels: LabelEncoding, ct: Sequence[bool] | None) -> None:
    """Refuse data that has nothing to do with the champion. `ct` tells which channels are CT, if that is known."""
    remedy = "Give another --name, or remove the champion alias in MLflow to start anew."
    names = {label.values: label.name for label in labels}
    for label in champion.labels:
        # Earlier versions called a part of a region by the region's name alone.
        part = f" (value {label.value})"
        both = label.name.removesuffix(part), names.get(label.values, label.name).removesuffix(part)
        # A label that was never named is called after its value.
        if f"label {label.value}" not in both and both[0].casefold() != both[1].casefold():
            raise InputError(f"The champion's label {label.value} is '{both[0]}', but here it is '{both[1]}'. {remedy}")
    if ct and any(window and not is_ct for window, is_ct in zip(champion.normalisation, ct, strict=False)):
        raise InputError(f"The champion learned from CT, which {survey.dataset.source} is not. {remedy}")
    known = set(champion.trained_on)
    if not any(content_hashes(case) & known for case in survey.cases):
        raise InputError(
            f"{survey.dataset.source} holds no scan or mask that the champion learned from, so it is another data "
            f"set. {remedy}"
        )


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
