"""Training patches. A batch is a pure function of the seed and the step, so a run repeats and resumes exactly."""

from collections.abc import Iterable, Sequence

import numpy as np

from segtrial.data.cache import PreparedCase
from segtrial.data.facts import undrawn_classes
from segtrial.data.labels import UNKNOWN_CLASS, LabelEncoding
from segtrial.models.card import ModelCard
from segtrial.networks.runtime import has_gpu, tf
from segtrial.plugins.catalogue import find_method
from segtrial.settings import Augment, Settings
from segtrial.training.patches import on_host
from segtrial.training.patches.augment import IntensityChange, draw_control
from segtrial.training.patches.choices import Choice, Choices, Mask, Place, Source
from segtrial.training.patches.cutting import Cuts, cut_group
from segtrial.training.patches.group import VIEWS, Group
from segtrial.training.patches.on_device import Augmenter, specs_like
from segtrial.training.patches.organ import Organ
from segtrial.training.patches.streams import stream
from segtrial.training.records import PseudoLabels, Sightings

_LABELLED, _UNLABELLED, _METHOD = range(3)
_JITTER, _OVERHANG = 1 / 4, 1 / 8
_PATCHES_TO_MEMORISE, _HEAD_START = 50, 1000
_RECENT_SEARCHES = 16
_UNLABELLED_INTENSITY = 0.5
"""A fraction of `augment.intensity`. Unlabelled scans already differ, and more change only blurs the pseudo-labels."""


class Patches:
    def __init__(
        self,
        labelled: Sequence[PreparedCase],
        unlabelled: Sequence[PreparedCase],
        card: ModelCard,
        settings: Settings,
        on_device: bool | None = None,
    ) -> None:
        """`on_device` warps and changes patches in TensorFlow. By default a GPU does that; on a CPU NumPy is faster."""
        self._augmenter = Augmenter(card.plan.patch) if (has_gpu() if on_device is None else on_device) else None
        self.labelled, self.unlabelled = [*map(Source, labelled)], [*map(Source, unlabelled)]
        self.card, self.settings = card, settings
        self._dtype = np.result_type(*{source.dtype for source in (*self.labelled, *self.unlabelled)})
        self._scans = len({case.facts.name for case in labelled})
        self._needs_masks = find_method(settings.method).whole_masks
        self.patch = np.array(card.plan.patch)
        self._partial = any(case.facts.mask and case.facts.mask.partial for case in labelled)
        complete = [case for case in labelled if not undrawn_classes(case.facts, card.labels).any()]
        self.organ = Organ.learned_from(complete, card.plan.resampling) if unlabelled and settings.one_organ else None

    def draws_unlabelled(self, masks: PseudoLabels | None) -> bool:
        """A method that learns from the teacher's whole masks gets no unlabelled patches before there are any."""
        return bool(masks if self._needs_masks else self.unlabelled)

    @property
    def labels(self) -> LabelEncoding:
        return self.card.labels

    def samples_a_step(self, masks: PseudoLabels) -> int:
        return self.card.plan.batch * (self.settings.groups or 1) * (2 if self.draws_unlabelled(masks) else 1)

    def dataset(
        self, first_step: int, sightings: Sightings | None = None, masks: PseudoLabels | None = None
    ) -> Iterable[tuple[Group, ...]]:
        """An endless, ordered stream of each step's groups, from `first_step` on."""
        count = self.settings.groups or 1
        if self._augmenter:
            like = specs_like(self.cuts(0, sightings, masks))
            cuts = stream(lambda index: self.cuts(index, sightings, masks), like, first_step, count)
            return self._augmenter.groups(cuts)
        batch, channels = self.card.plan.batch, self.card.channels
        unlabelled = batch if self.draws_unlabelled(masks) else 0
        specs = Group(
            tf.TensorSpec((batch, *self.patch, channels), tf.float32),
            tf.TensorSpec((batch, *self.patch), tf.uint8),
            tf.TensorSpec((VIEWS, unlabelled, *self.patch, channels), tf.float32),
            tf.TensorSpec((unlabelled, *self.patch), tf.int32),
            tf.TensorSpec((2 * batch, 3), tf.float32),
            tf.TensorSpec((batch, self.card.labels.classes if self._partial else 0), tf.bool),
        )
        return stream(lambda index: self.group(index, sightings, masks), specs, first_step, count)

    def group(self, index: int, sightings: Sightings | None = None, masks: PseudoLabels | None = None) -> Group:
        """The NumPy arrays of one group. Its labelled patches are the same whatever the method."""
        return on_host.make_group(self._choose(index, sightings or {}, masks), self.card)

    def cuts(self, index: int, sightings: Sightings | None = None, masks: PseudoLabels | None = None) -> Cuts:
        """The host's part of a group that the device makes."""
        return cut_group(self._choose(index, sightings or {}, masks), self.card, self._dtype)

    def _choose(self, index: int, sightings: Sightings, masks: PseudoLabels | None) -> Choices:
        batch = self.card.plan.batch
        samples = range(index * batch, (index + 1) * batch)
        labelled = [self._labelled(sample) for sample in samples]
        unlabelled = [
            self._masked(sample, sightings, masks) if masks else self._unlabelled(sample, sightings)
            for sample in (samples if self.draws_unlabelled(masks) else ())
        ]
        draws = self._rng(_METHOD, index).random((2 * batch, 3), np.float32)
        undrawn = np.stack([undrawn_classes(each.source.case.facts, self.card.labels) for each in labelled])
        return Choices(labelled, unlabelled, draws, undrawn if self._partial else undrawn[:, :0])

    def _labelled(self, sample: int) -> Choice:
        rng = self._rng(_LABELLED, sample)
        source = self.labelled[rng.integers(len(self.labelled))]
        at_foreground = self._at_foreground(sample) and source.structures
        points = source.structures[rng.integers(len(source.structures))] if at_foreground else source.known
        augment = self._augment_for(sample)
        place = self._place(rng, source, points, augment)
        # As background, the padding would outweigh a few drawn slices.
        outside = UNKNOWN_CLASS if source.case.has_unknown_voxels else 0
        mask = Mask(source.case.classes(), place.start, outside)
        return Choice(source, place, self._change(rng, augment.intensity), mask)

    def _augment_for(self, sample: int) -> Augment:
        """Until cases come round often enough to be memorised, changing them only slows learning."""
        full = self.settings.augment
        fraction = min(1.0, (sample + _HEAD_START) / (_PATCHES_TO_MEMORISE * self._scans))
        return full.model_copy(
            update={"spatial_share": fraction * full.spatial_share, "intensity": fraction * full.intensity}
        )

    def _unlabelled(self, sample: int, sightings: Sightings) -> Choice:
        rng, augment = self._rng(_UNLABELLED, sample), self.settings.augment
        if self._at_foreground(sample) and (found := [index for index, points in sightings.items() if points]):
            index = found[rng.integers(len(found))]
            source, points = self.unlabelled[index], np.array(sightings[index])
        else:
            source = self.unlabelled[index := int(rng.integers(len(self.unlabelled)))]
            points = source.body
        place, reach = self._place(rng, source, points, augment), None
        if self.organ and sightings.get(index) and _is_recent(index, sightings):
            # A teacher that sees one patch takes look-alikes for the organ, and a student would learn them.
            reach = self.organ.reach(np.array(sightings[index]) - place.start, self.patch, source.case)
        return Choice(source, place, self._change(rng, _UNLABELLED_INTENSITY * augment.intensity), reach=reach)

    def _masked(self, sample: int, sightings: Sightings, masks: PseudoLabels) -> Choice:
        """Like `_unlabelled`, from a scan of which the teacher has drawn a mask."""
        rng, augment = self._rng(_UNLABELLED, sample), self.settings.augment
        index = list(masks)[rng.integers(len(masks))]
        source, points = self.unlabelled[index], np.array(sightings[index])
        place = self._place(rng, source, points if self._at_foreground(sample) else None, augment)
        mask = Mask(masks[index], place.start - points.min(axis=0), 0)
        return Choice(source, place, self._change(rng, augment.intensity), mask)

    def _at_foreground(self, sample: int) -> bool:
        # Counted, not drawn, so that even a batch of two has its fraction of foreground.
        fraction = self.settings.foreground_share
        return int((sample + 1) * fraction) > int(sample * fraction)

    def _place(self, rng: np.random.Generator, source: Source, points: np.ndarray | None, augment: Augment) -> Place:
        """A patch near one of `points`, or anywhere."""
        start = self._start(rng, source.shape, points)
        control = draw_control(rng, self.card.plan.patch, self.card.plan.resampling, augment)
        mirrored = tuple(axis for axis, name in enumerate("xyz") if name in augment.flips and rng.random() < 0.5)
        return Place(start, control, mirrored)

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


def _is_recent(index: int, sightings: Sightings) -> bool:
    """In a large pool, a scan may not have been searched since early in the run, when the teacher was poor."""
    return index in list(sightings)[-max(_RECENT_SEARCHES, len(sightings) // 2) :]
