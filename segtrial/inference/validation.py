"""Whole-volume scores of a model on prepared cases, on their original grids."""

import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from isal import isal_zlib

from segtrial.data.boxes import rescaled
from segtrial.data.cache import Cache, PreparedCase
from segtrial.data.facts import CaseFacts, cached_mask, undrawn_classes
from segtrial.data.folds import subject_groups
from segtrial.data.labels import Region
from segtrial.data.layers import top
from segtrial.data.learned import leakage_doubts
from segtrial.evaluation.lesions import lesion_numbers
from segtrial.evaluation.pictures import CaseVolumes, draw_case
from segtrial.evaluation.scores import BoxScore, CaseScore, Scores, score_case
from segtrial.evaluation.suspicions import score_warnings
from segtrial.inference.locating import Search
from segtrial.inference.segmenter import Segmenter
from segtrial.storage.workspace import Workspace
from segtrial.system.machine import Progress, map_scans

_SCANS_AT_ONCE = 2
"""While one scan is blended and measured, which takes one core, the other keeps the network busy."""
_ClassMaps = tuple[np.ndarray, np.ndarray, np.ndarray | None]
"""The predicted classes, the reference's mask, and the reference's known voxels if not all are."""


class Validator:
    """Segments prepared cases with one model, and scores the masks against their references."""

    def __init__(self, segmenter: Segmenter, workspace: Workspace, regions: Sequence[Region] = ()) -> None:
        """`regions` are scored in place of the model's own, if they consist of its labels."""
        self.segmenter, self.workspace = segmenter, workspace
        self.labels = segmenter.card.labels.with_regions(regions)
        self.seconds = 0.0
        """Spent on predicting so far."""
        self.searches: dict[str, BoxScore] = {}
        """By the case's name, for a model of two stages."""

    def score(
        self,
        cases: Sequence[PreparedCase],
        tolerance_mm: float,
        progress: Progress | None = None,
        *,
        pictures: bool = False,
        on_mask: Callable[[CaseFacts, np.ndarray], None] | None = None,
    ) -> Scores:
        """`on_mask` is given each case with its predicted mask."""
        regions = self.labels.scored
        packed: dict[str, bytes] = {}

        def rows_of(case: PreparedCase) -> list[CaseScore]:
            maps = self._class_maps(case)
            if on_mask:
                on_mask(case.facts, self.labels.to_values(maps[0]))
            if pictures:
                # Which cases are drawn is known only at the end. A mask packs to a few kilobytes.
                packed[case.facts.name] = isal_zlib.compress(maps[0].tobytes("F"))
            return self._rows(case, maps, regions, tolerance_mm)

        scores = self._scores(cases, regions, map_scans(rows_of, cases, progress, _SCANS_AT_ONCE))
        drawn = self.pictures(cases, scores, packed) if pictures else {}
        return scores.model_copy(update={"warnings": tuple(score_warnings(scores)), "pictures": drawn})

    def overlap_scores(self, cases: Sequence[PreparedCase], regions: bool = True) -> Scores:
        """Dice and lesion counts of each region or else each label, without the cost of the distances."""
        scored = (self.labels if regions else replace(self.labels, regions=())).scored
        return self._scores(cases, scored, [self._rows(case, self._class_maps(case), scored, None) for case in cases])

    def dice_by_label(self, cases: Sequence[PreparedCase], regions: bool = True) -> dict[int, float]:
        """One figure for each region or else each label, by which to choose between two ways of predicting.

        It is the mean Dice, with 0 for each scan that is marked though its reference lacks the label. The reported Dice
        leaves those scans out, so a choice by that would ignore their false positives.
        """
        found: dict[int, list[float]] = {}
        for row in self.overlap_scores(cases, regions).cases:
            found.setdefault(row.label, []).append(row.dice or 0.0)
        return {value: float(np.mean(overlaps)) for value, overlaps in found.items()}

    def pictures(
        self, cases: Sequence[PreparedCase], scores: Scores, packed: Mapping[str, bytes] | None = None
    ) -> dict[str, bytes]:
        """PNGs of the worst, median and best case. Those that `packed` lacks are predicted again."""
        ranked, by_name = scores.ranked_cases(), {case.facts.name: case for case in cases}
        pictures = {}
        for rank, position in ({"worst": 0, "median": len(ranked) // 2, "best": -1} if ranked else {}).items():
            name, overlap = ranked[position]
            case, predicted = by_name[name], None
            if packed and name in packed:
                predicted = np.frombuffer(isal_zlib.decompress(packed[name]), np.uint8).reshape(
                    case.facts.image.shape, order="F"
                )
            pictures[rank] = draw_case(f"{name}\n{rank} case, Dice {overlap:.3f}", self.volumes(case, predicted))
        return pictures

    def volumes(self, case: PreparedCase, predicted: np.ndarray | None = None) -> CaseVolumes:
        """`predicted` is the case's class map, if that is known already."""
        card, spacing = self.segmenter.card, case.facts.image.spacing
        predicted = self._class_maps(case)[0] if predicted is None else predicted
        # Where labels overlap, a picture shows the smallest.
        masks = self.labels.to_values(predicted), self.labels.relabelled(cached_mask(case.facts, self.workspace).layers)
        predicted, reference = (self.labels.to_classes(top(mask)) for mask in masks)
        image = case.image()[..., 0].transpose(np.argsort(card.plan.resampling.axes(spacing)))
        if window := card.normalisation[0]:
            image = image.clip(window.low, window.high)
        return CaseVolumes(image, reference, predicted, spacing, [label.name for label in self.labels])

    def _rows(
        self, case: PreparedCase, maps: _ClassMaps, regions: Sequence[Region], tolerance_mm: float | None
    ) -> list[CaseScore]:
        classes, reference, known = maps
        predicted = self.labels.to_values(classes)
        drawn, spacing = self._drawn_in(case, regions), case.facts.image.spacing
        return score_case(case.facts.name, predicted, reference, drawn, spacing, tolerance_mm, known)

    def _scores(
        self, cases: Sequence[PreparedCase], regions: Sequence[Region], rows: Sequence[Sequence[CaseScore]]
    ) -> Scores:
        names, drawn = tuple(case.facts.name for case in cases), [self._drawn_in(case, regions) for case in cases]
        subjects = subject_groups([case.facts for case in cases])
        return Scores(
            cases=tuple(row.model_copy(update={"subject": subjects[row.case]}) for own in rows for row in own),
            label_names={region.number: region.name for region in regions},
            scored_cases=names,
            boxes=tuple(self.searches[name] for name in names if name in self.searches),
            undrawn={region.number: sum(region not in each for each in drawn) for region in regions},
            lesion_labels=lesion_numbers(regions, self.segmenter.card.organs),
        )

    def _drawn_in(self, case: PreparedCase, regions: Sequence[Region]) -> list[Region]:
        undrawn = undrawn_classes(case.facts, self.labels)[1:]
        hidden = {label.value for label in itertools.compress(self.labels, undrawn)}
        return [region for region in regions if hidden.isdisjoint(region.values)]

    def _class_maps(self, case: PreparedCase) -> _ClassMaps:
        started, searches = time.perf_counter(), list[Search]()
        predicted = self.segmenter.classes(case.image(), case.facts.image, searches.append)
        self.seconds += time.perf_counter() - started
        values, known = cached_mask(case.facts, self.workspace)
        reference = self.labels.relabelled(values)
        for search in searches:
            self.searches[case.facts.name] = self._box_score(case, search, top(reference))
        return predicted, reference, known

    def _box_score(self, case: PreparedCase, search: Search, reference: np.ndarray) -> BoxScore:
        turned = reference.transpose(self.segmenter.card.plan.resampling.axes(case.facts.image.spacing))
        total, outside = np.count_nonzero(turned), turned > 0
        for box in filter(None, (search.box, *search.lesion_boxes)):
            outside[rescaled(box, case.image().shape[:3], turned.shape)] = False
        inside = total - np.count_nonzero(outside)
        return BoxScore(case=case.facts.name, reference_in_box=inside / total if total else None, note=search.note)


def validate_model(
    segmenter: Segmenter,
    cases: Sequence[PreparedCase],
    tolerance_mm: float,
    workspace: Workspace,
    progress: Progress,
    regions: Sequence[Region] = (),
) -> Scores:
    """Scores and pictures for a model that may have been trained on other data, with warnings where that shows."""
    card = segmenter.card
    notes = leakage_doubts(card.trained_on, workspace)
    for case in cases:
        notes += [f"{case.facts.case.images[0]}: {message}" for message in segmenter.unfamiliar(case.facts.image)]
    found = {value for case in cases if case.facts.mask for value in case.facts.mask.counts}
    if unknown := sorted(found - {value for label in card.labels for value in label.values}):
        notes.append(f"The masks hold values that the model does not predict, scored as background: {unknown}.")
    scores = Validator(segmenter, workspace, regions).score(cases, tolerance_mm, progress, pictures=True)
    return scores.model_copy(update={"warnings": (*notes, *scores.warnings)})


def prepare_cases(
    segmenter: Segmenter, cases: Sequence[CaseFacts], workspace: Workspace, progress: Progress | None = None
) -> list[PreparedCase]:
    """The cases on a model's grid. One with other channels than the model's is refused first."""
    for case in cases:
        segmenter.require_channels(case.image, str(case.case.images[0]))
    return Cache(workspace, segmenter.card.plan.resampling, segmenter.card.labels).prepare(cases, progress)
