"""Measure a predicted mask, and flag what a person should look at."""

import base64
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from segtrial.data.components import pieces_of
from segtrial.data.formats import holds_overlaps
from segtrial.data.geometry import Box, bounding_box, slice_areas, turn
from segtrial.data.layers import top
from segtrial.data.predicted import Trace
from segtrial.evaluation.slices import CaseVolumes
from segtrial.evaluation.thumbnails import draw_views
from segtrial.inference.confidence import volume_plausibility
from segtrial.inference.familiarity import unfamiliar
from segtrial.inference.locating import CUT_OFF
from segtrial.models.card import LabelStatistics, ModelCard
from segtrial.prediction.one_scan import LoadedScan, Prediction
from segtrial.prediction.records import Assessment, Flag, LabelReview
from segtrial.text import decimals_for, format_amount

_MUCH_REMOVED = 0.05
"""What post-processing removed is always reported, and flagged if it is over this fraction of what is left."""
_BROAD = 0.2
"""A structure is cut if it meets the scan's edge with over this fraction of its largest cross-section.

In a tight crop, whole structures touch the edge with less.
"""


def review_case(case: str, target: Path, card: ModelCard, loaded: LoadedScan, prediction: Prediction) -> Assessment:
    """`card` is that of the first model, and `target` is the mask's file."""
    mask, spacing = turn(prediction.mask, loaded.scan.orientation), loaded.facts.spacing
    box = bounding_box(top(mask)) or (slice(0, 1),) * 3
    is_unfamiliar = any(unfamiliar(card, loaded.facts))
    is_cut_off = any(CUT_OFF in warning.message for warning in prediction.warnings)
    rows, notes = [], [warning.message for warning in prediction.warnings]
    for index, region in enumerate(card.labels.scored):
        own, usual = region.of(mask[box]), card.usual.get(region.number)
        voxels = np.count_nonzero(own)
        volume_ml = voxels * math.prod(spacing) / 1000
        expected = np.mean([each.expected_dice(index, voxels / top(mask).size) for each in prediction.certainties])
        is_cut = is_cut_off or (_ends_at_edge(own, box, mask.shape[:3]) and not (usual and usual.at_edge))
        flags = list(_flags(volume_ml, usual, is_cut, is_unfamiliar))
        removed_ml = sum(prediction.removed_ml.get(value, 0.0) for value in region.values)
        if removed_ml > _MUCH_REMOVED * volume_ml:
            flags.append("pieces removed")
        if usual and "unusual volume" in flags:
            own_ml, least, most = (format_amount(each, 1) for each in (volume_ml, *usual.volumes_ml))
            notes.append(f"has {own_ml} ml of '{region.name}'; the training masks had {least} to {most}.")
        rows.append(
            LabelReview(
                case=case,
                label=region.number,
                label_name=region.name,
                volume_ml=round(volume_ml, decimals_for(volume_ml, 4, figures=4)),
                pieces=int(pieces_of(own[part]).max()) if (part := bounding_box(own)) else 0,
                removed_ml=round(removed_ml, decimals_for(removed_ml, 4, figures=4)),
                confidence=round(expected * volume_plausibility(volume_ml, usual), 5),
                flags=tuple(flags),
            )
        )
    return Assessment(
        labels=tuple(rows),
        legend=card.labels.names,
        members={region.number: region.values for region in card.labels.scored},
        usual_ml={number: usual.volumes_ml for number, usual in card.usual.items()},
        notes=tuple(notes),
        picture=base64.b64encode(_picture(card, loaded, top(mask))).decode(),
        trace=Trace.of(case, mask if holds_overlaps(target) else top(mask)),
        may_overlap=bool(card.labels.overlaps) and holds_overlaps(target),
    )


def _ends_at_edge(own: np.ndarray, box: Box, shape: Sequence[int]) -> bool:
    """Whether a boolean mask, which is this box of its scan, has a broad face on the scan's edge."""
    for axis, part in enumerate(box):
        ends = [end for end, is_edge in ((0, part.start == 0), (-1, part.stop == shape[axis])) if is_edge]
        if ends and shape[axis] > 1:
            areas = slice_areas(own, axis)
            if areas[ends].max() > _BROAD * areas.max():
                return True
    return False


def _flags(volume_ml: float, usual: LabelStatistics | None, is_cut: bool, is_unfamiliar: bool) -> Iterator[Flag]:
    if not volume_ml:
        yield "empty"
    elif volume_plausibility(volume_ml, usual) < 1:
        yield "unusual volume"
    if volume_ml and is_cut:
        yield "cut by the edge"
    if is_unfamiliar:
        yield "unfamiliar scan"


def _picture(card: ModelCard, loaded: LoadedScan, mask: np.ndarray) -> bytes:
    spacing, classes = loaded.facts.spacing, card.labels.to_classes(mask)
    image = loaded.voxels[0][..., 0].transpose(np.argsort(card.plan.resampling.axes(spacing)))
    if window := card.normalisation[0]:
        image = image.clip(window.low, window.high)
    return draw_views(CaseVolumes(image, classes, classes, spacing))
