"""Training patches. A batch is a pure function of the seed and the step, so a run repeats and resumes exactly."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from segtrial.data.cache import PreparedCase
from segtrial.data.facts import undrawn_classes
from segtrial.data.labels import UNKNOWN_CLASS
from segtrial.models.card import ModelCard
from segtrial.networks.devices import resident_scan_bytes
from segtrial.networks.runtime import has_gpu
from segtrial.settings import Augment
from segtrial.training.methods import find_method
from segtrial.training.patches import on_host
from segtrial.training.patches.augment import IntensityChange, draw_control_points
from segtrial.training.patches.choices import GroupSpec, MaskCrop, PatchPlacement, PatchSource, PatchSpec
from segtrial.training.patches.group import Group
from segtrial.training.patches.on_device import Augmenter
from segtrial.training.patches.organ import OrganPrior
from segtrial.training.patches.packing import GroupCrops, ResidentScans, cut_group
from segtrial.training.records import FoundPoints, Recipe, TeacherFindings
from segtrial.training.stream import Feed

_LABELLED, _UNLABELLED, _METHOD = range(3)
_JITTER, _OVERHANG = 1 / 4, 1 / 8
_PATCHES_TO_MEMORISE, _HEAD_START = 50, 1000
_RECENT_SEARCHES = 16
_MANY_SCANS = 20
_UNLABELLED_INTENSITY = 0.5
"""A fraction of `augment.intensity`. Unlabelled scans already differ, and more change only blurs the pseudo-labels."""


class PatchSampler(Feed):
    variable_length_fields = ("voxels",)

    def __init__(
        self,
        labelled: Sequence[PreparedCase],
        unlabelled: Sequence[PreparedCase],
        card: ModelCard,
        recipe: Recipe,
        on_device: bool | None = None,
    ) -> None:
        """`on_device` warps and changes patches in TensorFlow. By default a GPU does that; on a CPU NumPy is faster."""
        self.labelled, self.unlabelled = [*map(PatchSource, labelled)], [*map(PatchSource, unlabelled)]
        self.card, self.settings, self.method = card, recipe.request, find_method(recipe.method)
        self._scans = len({case.facts.name for case in labelled})
        self.intensity = self.settings.augment.intensity
        if len(card.organs) < len(card.labels) and self._scans > _MANY_SCANS:
            # A lesion often differs from its surroundings only in brightness, and many scans vary enough by themselves.
            self.intensity = min(self.intensity, self.settings.augment.lesion_intensity)
        self.patch = np.array(card.plan.patch)
        self._partial = any(case.facts.mask and case.facts.mask.partial for case in labelled)
        complete = [case for case in labelled if not undrawn_classes(case.facts, card.labels).any()]
        # What lies far from the organ is taught as background, which a second lesion must never be.
        one_organ = unlabelled and self.settings.one_organ and len(card.organs) == len(card.labels)
        self.organ = OrganPrior.learned_from(complete, card.plan.resampling) if one_organ else None
        self._augmenter = None
        if has_gpu() if on_device is None else on_device:
            self._augmenter = Augmenter(
                ResidentScans.of(self.labelled, self.unlabelled, resident_scan_bytes()), card.plan.patch
            )

    def samples_per_batch(self, guidance: TeacherFindings) -> int:
        return self.card.plan.batch * (2 if self._draws_unlabelled(guidance) else 1)

    def draw(self, index: int, guidance: TeacherFindings) -> Group | GroupCrops:
        if self._augmenter:
            return cut_group(self._choose(index, guidance), self.card, self._augmenter.cohort)
        return self.group(index, guidance)

    def finish(self, drawn: Sequence[Any]) -> Sequence[Group]:
        return self._augmenter.groups(drawn) if self._augmenter else drawn

    def group(self, index: int, guidance: TeacherFindings | None = None) -> Group:
        """The NumPy arrays of one group. Its labelled patches are the same whatever the method."""
        return on_host.make_group(self._choose(index, guidance or TeacherFindings()), self.card)

    def _draws_unlabelled(self, guidance: TeacherFindings) -> bool:
        """A method that learns from the teacher's whole masks gets no unlabelled patches before there are any."""
        return bool(guidance.masks if self.method.whole_masks else self.unlabelled)

    def _choose(self, index: int, guidance: TeacherFindings) -> GroupSpec:
        batch = self.card.plan.batch
        samples = range(index * batch, (index + 1) * batch)
        labelled = [self._labelled(sample) for sample in samples]
        unlabelled = [
            self._masked(sample, guidance) if guidance.masks else self._unlabelled(sample, guidance.points)
            for sample in (samples if self._draws_unlabelled(guidance) else ())
        ]
        draws = self._rng(_METHOD, index).random((2 * batch, 3), np.float32)
        undrawn = np.stack([undrawn_classes(each.source.case.facts, self.card.labels) for each in labelled])
        return GroupSpec(labelled, unlabelled, draws, undrawn if self._partial else undrawn[:, :0])

    def _labelled(self, sample: int) -> PatchSpec:
        rng = self._rng(_LABELLED, sample)
        source = self.labelled[rng.integers(len(self.labelled))]
        at_foreground = self._at_foreground(sample) and source.structures
        points = source.structures[rng.integers(len(source.structures))] if at_foreground else source.known
        strength, full = self._strength(sample), self.settings.augment
        augment = full.model_copy(update={"spatial_share": strength * full.spatial_share})
        place = self._place(rng, source, points, augment)
        # As background, the padding would outweigh a few drawn slices.
        outside = UNKNOWN_CLASS if source.case.has_unknown_voxels else 0
        mask = MaskCrop(source.case.classes(), place.start, outside)
        return PatchSpec(source, place, self._change(rng, strength * self.intensity), mask)

    def _strength(self, sample: int) -> float:
        """The fraction of the full augmentation, which rises with the patches drawn per scan.

        Before overfitting can begin, it only slows learning.
        """
        return min(1.0, (sample + _HEAD_START) / (_PATCHES_TO_MEMORISE * self._scans))

    def _unlabelled(self, sample: int, searched: FoundPoints) -> PatchSpec:
        rng, augment = self._rng(_UNLABELLED, sample), self.settings.augment
        if self._at_foreground(sample) and (found := [index for index, points in searched.items() if points]):
            index = found[rng.integers(len(found))]
            source, points = self.unlabelled[index], np.array(searched[index])
        else:
            source = self.unlabelled[index := int(rng.integers(len(self.unlabelled)))]
            points = source.body
        place, reach = self._place(rng, source, points, augment), None
        if self.organ and searched.get(index) and _is_recent(index, searched):
            # A teacher that sees one patch takes look-alikes for the organ, and a student would learn them.
            reach = self.organ.reach(np.array(searched[index]) - place.start, self.patch, source.case)
        return PatchSpec(source, place, self._change(rng, _UNLABELLED_INTENSITY * self.intensity), reach=reach)

    def _masked(self, sample: int, guidance: TeacherFindings) -> PatchSpec:
        """Like `_unlabelled`, from a scan of which the teacher has drawn a mask."""
        rng, augment = self._rng(_UNLABELLED, sample), self.settings.augment
        index = list(guidance.masks)[rng.integers(len(guidance.masks))]
        source, points = self.unlabelled[index], np.array(guidance.points[index])
        place = self._place(rng, source, points if self._at_foreground(sample) else None, augment)
        mask = MaskCrop(guidance.masks[index], place.start - points.min(axis=0), 0)
        return PatchSpec(source, place, self._change(rng, self.intensity), mask)

    def _at_foreground(self, sample: int) -> bool:
        # Foreground patches come at regular intervals, so that even batches of two get their share.
        fraction = self.settings.foreground_share
        return int((sample + 1) * fraction) > int(sample * fraction)

    def _place(
        self, rng: np.random.Generator, source: PatchSource, points: np.ndarray | None, augment: Augment
    ) -> PatchPlacement:
        """A patch near one of `points`, or anywhere."""
        start = self._start(rng, source.shape, points)
        control = draw_control_points(rng, self.card.plan.patch, self.card.plan.resampling, augment)
        mirrored = tuple(axis for axis, name in enumerate("xyz") if name in augment.flips and rng.random() < 0.5)
        return PatchPlacement(start, control, mirrored)

    def _change(self, rng: np.random.Generator, strength: float) -> IntensityChange | None:
        return IntensityChange.draw(rng, self.card.channels, self.card.plan.resampling, strength)

    def _start(self, rng: np.random.Generator, shape: np.ndarray, points: np.ndarray | None) -> np.ndarray:
        """The patch's first voxel. It may hang over the scan's edge a little, so that edges are seen too."""
        overhang = (self.patch * _OVERHANG).astype(int)
        least, most = (
            np.minimum(0, shape - self.patch) - overhang,
            np.maximum(0, shape - self.patch) + overhang,
        )
        if points is None:
            return rng.integers(least, most, endpoint=True)
        centred = points[rng.integers(len(points))] - self.patch // 2
        jitter = (self.patch * _JITTER).astype(int)
        low, high = np.clip(centred - jitter, least, most), np.clip(centred + jitter, least, most)
        return rng.integers(low, high, endpoint=True)

    def _rng(self, stream: int, index: int) -> np.random.Generator:
        return np.random.default_rng([self.settings.seed, stream, index])


def _is_recent(index: int, searched: FoundPoints) -> bool:
    """Whether the scan is among those searched last. An older search was made by a poorer teacher."""
    return index in list(searched)[-max(_RECENT_SEARCHES, len(searched) // 2) :]
