"""One stage or two, and the size of the second one's box. Of all masks, this reads only the run's labelled ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from segtrial.data.boxes import grown
from segtrial.data.components import in_one_piece, largest_cluster, largest_cluster_fraction
from segtrial.data.facts import CaseFacts, cached_mask, undrawn_classes, volume_ml
from segtrial.data.geometry import body_scale, bounding_box
from segtrial.data.labels import LabelEncoding
from segtrial.data.layers import top
from segtrial.data.organs import LabelKind, organ_values
from segtrial.data.partial import completed
from segtrial.data.resampling import THICK, slice_order
from segtrial.data.splits import Split
from segtrial.errors import InputError
from segtrial.planning.budget import SHORT_MINUTES, SHORT_STEPS, Budget
from segtrial.planning.plan import BoxSize, fingerprint, training_images
from segtrial.planning.sizing import plan_run
from segtrial.settings import Settings
from segtrial.storage.workspace import Workspace
from segtrial.text import format_size

_MOST_INSPECTED, _ENOUGH_FOR_LESIONS = 30, 10
_ROOM_FACTOR, _ROOM_MM = 1.15, 40.0
"""The box is the largest foreground times this factor, plus these mm, for larger patients and locator error."""
_ROUNDING_MM = 16
_MOST_OF_SCAN = 0.35
_LEAST_OF_FOREGROUND = 0.05
"""A label under this fraction of the foreground counts as scattered if it lies apart, since the box ignores it."""


@dataclass(frozen=True)
class StageChoice:
    box_mm: BoxSize | None
    """None for one stage."""
    reason: str


@dataclass(frozen=True)
class _Foreground:
    extent_mm: np.ndarray
    """Of the box round all its labels, in the model's axis order."""
    compact: float
    """The fraction of its most scattered label that lies in one cluster: the label's own, or that of all labels."""
    lesions_at_organs: bool
    """Whether every lesion lies so near the organs that a box round those holds it too."""


def choose_stages(
    split: Split,
    labels: LabelEncoding,
    kinds: Sequence[LabelKind],
    settings: Settings,
    budget: Budget,
    workspace: Workspace,
) -> StageChoice:
    if reason := _reason_for_one_stage(settings, budget):
        return StageChoice(None, reason)
    scans = fingerprint(training_images(split), settings)
    if scans.slice_axis is not None and not settings.stages:
        return StageChoice(None, "A 2D model sees whole slices at full resolution.")
    scale = body_scale(scans.spacing_mm)
    inspected = [case for case in split.labelled if foreground_ml([case], labels)]
    if not inspected:
        raise InputError("The labelled training cases hold no foreground. Raise --labelled, or try another --seed.")
    complete = [case for case in inspected if not undrawn_classes(case, labels).any()][:_MOST_INSPECTED]
    if not complete:
        reason = "No mask has every label drawn, so none shows how large a box must be."
        whole_scan = tuple((np.ceil(scans.largest_mm / scale) * scale).tolist())
        return StageChoice(whole_scan, f"Set by you. {reason}") if settings.stages == 2 else StageChoice(None, reason)
    organs = organ_values(kinds)
    if not (organs or settings.stages):
        return StageChoice(None, "No label is known to be an organ, and a box could leave a lesion out.")
    found = [_foreground(case, labels, organs, scans.slices_last, workspace) for case in complete]
    largest = np.max([each.extent_mm for each in found], axis=0)
    box_mm = tuple(
        (np.ceil((_ROOM_FACTOR * largest / scale + _ROOM_MM) / _ROUNDING_MM) * _ROUNDING_MM * scale).tolist()
    )
    of_scan = np.prod(np.minimum(box_mm, scans.extent_mm) / scans.extent_mm)
    size = format_size(box_mm)
    box = f"A box of {size} mm holds the labelled structures with room to spare, and is {of_scan:.0%} of a scan"
    if settings.stages == 2:
        return StageChoice(box_mm, f"Set by you. {box}.")
    if not in_one_piece([each.compact for each in found]):
        return StageChoice(None, "The labelled structures are scattered, so a box could leave some of them out.")
    if len(organs) < len(kinds) and len(found) < _ENOUGH_FOR_LESIONS:
        return StageChoice(None, f"{len(found)} mask(s) cannot show that a box round the organs holds every lesion.")
    if not all(each.lesions_at_organs for each in found):
        return StageChoice(None, "Some lesions lie apart from the organs, so a box could leave them out.")
    if of_scan > _MOST_OF_SCAN:
        return StageChoice(None, f"{box}, so locating them first would save little.")
    whole = plan_run(split, settings, budget, workspace, None, math.inf).resampling.spacing
    if (sizes := [size for size in whole if size]) and max(sizes) > THICK * min(sizes):
        reason = f"Whole scans can be seen at {format_size(whole)} mm, where the slices' thickness limits the detail"
        return StageChoice(None, f"{reason}, so a finer grid in a box would gain little.")
    return StageChoice(box_mm, f"{box}. A coarse locator places that box, and a fine network draws the mask inside it.")


def foreground_ml(cases: Sequence[CaseFacts], labels: LabelEncoding) -> float:
    """The median volume of all labels together, over the cases that have any."""
    values = [value for label in labels for value in label.values]
    volumes = [volume for case in cases if (volume := volume_ml(case, values))]
    return float(np.median(volumes)) if volumes else 0.0


def _reason_for_one_stage(settings: Settings, budget: Budget) -> str | None:
    """A reason for one stage that needs no look at the masks."""
    if settings.stages:
        return "Set by you." if settings.stages == 1 else None
    if settings.spacing or settings.patch:
        return "You set the spacing or the patch, which are taken to be for whole scans. Set stages=2 for a box."
    if budget.is_short:
        return f"A budget under {SHORT_STEPS} steps or {SHORT_MINUTES} minutes is too small to divide."
    return None


def _foreground(
    case: CaseFacts, labels: LabelEncoding, organs: Sequence[int], slices_last: bool, workspace: Workspace
) -> _Foreground:
    spacing = case.image.spacing
    mask = completed(*cached_mask(case, workspace), spacing)
    classes = labels.to_classes(mask[bounding_box(top(mask))])
    classes = classes[bounding_box(classes)]
    largest = largest_cluster(foreground := classes > 0, spacing)
    fractions = []
    for own in (np.isin(classes, labels.classes_of([label.value])) for label in labels):
        if not own.any():
            continue
        noticed = own.sum() >= _LEAST_OF_FOREGROUND * foreground.sum()
        fractions.append(max(largest[own].mean(), largest_cluster_fraction(own, spacing) if noticed else 0))
    order = slice_order(spacing) if slices_last else (0, 1, 2)
    room = _ROOM_MM * body_scale(spacing) / 2 / np.asarray(spacing)
    of_organs = bounding_box(np.isin(classes, labels.classes_of(organs)))
    held = of_organs is not None and classes[grown(of_organs, room, room, classes.shape)].shape == classes.shape
    return _Foreground(np.multiply(classes.shape, spacing)[list(order)], min(fractions), held)
