"""Training patches. A batch is a pure function of the seed and the step, so a run repeats and resumes exactly."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from segtrial.config import Augment, Settings
from segtrial.data.cache import PreparedCase
from segtrial.data.facts import undrawn_classes
from segtrial.data.intensity import background, normalise
from segtrial.data.labels import UNKNOWN_CLASS, LabelEncoding
from segtrial.inference.model import ModelCard
from segtrial.networks.runtime import tf
from segtrial.plugins.catalogue import find_method
from segtrial.training.patches.augment import change_intensity, draw_offsets
from segtrial.training.patches.organ import Organ
from segtrial.training.patches.sampling import BACKGROUND, Warp, crop, nearest_voxels
from segtrial.training.patches.streams import stream
from segtrial.training.records import PseudoLabels, Sightings

VIEWS = 2
_LABELLED, _UNLABELLED, _METHOD = range(3)
_JITTER, _OVERHANG = 1 / 4, 1 / 8
_PATCHES_TO_MEMORISE, _HEAD_START = 50, 1000
_RECENT_SEARCHES = 16
_KNOWN_POINTS = 512
_UNLABELLED_INTENSITY = 0.5
"""A fraction of `augment.intensity`. Unlabelled scans already differ, and more change only blurs the pseudo-labels."""


class Group(NamedTuple):
    """Patches that a method may mix with each other, and the random numbers for doing so."""

    images: tf.Tensor
    """(batch, x, y, z, channels), normalised and augmented."""
    classes: tf.Tensor
    """(batch, x, y, z) uint8. An unknown voxel has `UNKNOWN_CLASS`."""
    views: tf.Tensor
    """(2, batch, x, y, z, channels): unlabelled patches as they are, and augmented."""
    lookup: tf.Tensor
    """(batch, x, y, z) int32: each augmented voxel's index in the flat plain view, or a code of `sampling`."""
    draws: tf.Tensor
    """(2 * batch, 3) uniform numbers from 0 to 1. They come from NumPy, so they are the same on every device."""
    undrawn: tf.Tensor = np.zeros((0, 0), bool)
    """(batch, classes) bool: the classes that a labelled patch's background may hide. Empty unless `partial`."""

    @property
    def partial(self) -> bool:
        """Whether any of the run's masks is partial. If none is, a step skips all that such masks need."""
        return self.undrawn.shape[-1] > 0

    @property
    def valid(self) -> tf.Tensor:
        """(batch, x, y, z) float32: 1 where a labelled patch's class is known."""
        return tf.ones(self.classes.shape) if not self.partial else tf.cast(self.classes != UNKNOWN_CLASS, "float32")

    @property
    def pseudo_labels(self) -> tf.Tensor:
        """(batch, x, y, z) int32, for a method with `whole_masks`: the classes to teach on the augmented views."""
        return BACKGROUND - self.lookup


class _Source:
    """A prepared case with the places at which patches are drawn."""

    def __init__(self, case: PreparedCase) -> None:
        self.case, self.shape = case, np.array(case.image().shape[:3])
        entry = case.image_entry()
        self.intensities = entry.intensities
        self.body = np.array(entry.body)
        points = case.classes_entry().points if case.classes_path else {}
        self.structures = [np.array(found) for found in points.values()]
        self.known = _known_points(case.classes()) if case.has_unknown_voxels else None


class Patches:
    def __init__(
        self,
        labelled: Sequence[PreparedCase],
        unlabelled: Sequence[PreparedCase],
        card: ModelCard,
        settings: Settings,
    ) -> None:
        self.labelled, self.unlabelled = [*map(_Source, labelled)], [*map(_Source, unlabelled)]
        self.card, self.settings = card, settings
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
    ) -> tf.data.Dataset:
        """An endless, ordered stream of each step's groups, from `first_step` on."""
        batch, channels = self.card.plan.batch, self.card.channels
        unlabelled = batch if self.draws_unlabelled(masks) else 0
        specs = [
            tf.TensorSpec((batch, *self.patch, channels), tf.float32),
            tf.TensorSpec((batch, *self.patch), tf.uint8),
            tf.TensorSpec((VIEWS, unlabelled, *self.patch, channels), tf.float32),
            tf.TensorSpec((unlabelled, *self.patch), tf.int32),
            tf.TensorSpec((2 * batch, 3), tf.float32),
            tf.TensorSpec((batch, self.card.labels.classes if self._partial else 0), tf.bool),
        ]
        return stream(
            lambda index: self.group(index, sightings, masks), Group, specs, first_step, self.settings.groups or 1
        )

    def group(self, index: int, sightings: Sightings | None = None, masks: PseudoLabels | None = None) -> Group:
        """The NumPy arrays of one group. Its labelled patches are the same whatever the method."""
        batch = self.card.plan.batch
        samples = range(index * batch, (index + 1) * batch)
        images, classes, undrawn = (np.stack(part) for part in zip(*map(self._labelled, samples), strict=True))
        if self.draws_unlabelled(masks):
            known = sightings or {}
            drawn = (self._masked(each, known, masks) if masks else self._unlabelled(each, known) for each in samples)
            pairs, lookups = zip(*drawn, strict=True)
            views, lookup = np.stack(pairs, axis=1), np.stack(lookups)
        else:
            views, lookup = np.empty((VIEWS, 0, *images.shape[1:]), np.float32), np.empty((0, *self.patch), np.int32)
        draws = self._rng(_METHOD, index).random((2 * batch, 3), np.float32)
        return Group(images, classes, views, lookup, draws, undrawn if self._partial else undrawn[:, :0])

    def _labelled(self, sample: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rng = self._rng(_LABELLED, sample)
        source = self.labelled[rng.integers(len(self.labelled))]
        at_foreground = self._at_foreground(sample) and source.structures
        points = source.structures[rng.integers(len(source.structures))] if at_foreground else source.known
        augment = self._augment_for(sample)
        start, offsets, mirrored = self._place(rng, source, points, augment)
        warp, classes = self._warp(start, offsets), source.case.classes()
        # As background, the padding would outweigh a few drawn slices.
        outside = UNKNOWN_CLASS if source.case.has_unknown_voxels else 0
        classes = warp.nearest(classes, outside) if warp else crop(classes, start, self.patch, outside)
        image = np.flip(self._image(source, start, warp), mirrored)
        image = change_intensity(rng, image, self.card.plan.resampling, augment.intensity)
        return image, np.flip(classes, mirrored), undrawn_classes(source.case.facts, self.card.labels)

    def _augment_for(self, sample: int) -> Augment:
        """Until cases come round often enough to be memorised, changing them only slows learning."""
        full = self.settings.augment
        fraction = min(1.0, (sample + _HEAD_START) / (_PATCHES_TO_MEMORISE * self._scans))
        return full.model_copy(
            update={"spatial_share": fraction * full.spatial_share, "intensity": fraction * full.intensity}
        )

    def _unlabelled(self, sample: int, sightings: Sightings) -> tuple[np.ndarray, np.ndarray]:
        rng = self._rng(_UNLABELLED, sample)
        if self._at_foreground(sample) and (found := [index for index, points in sightings.items() if points]):
            index = found[rng.integers(len(found))]
            source, points = self.unlabelled[index], np.array(sightings[index])
        else:
            source = self.unlabelled[index := int(rng.integers(len(self.unlabelled)))]
            points = source.body
        augment = self.settings.augment
        start, offsets, mirrored = self._place(rng, source, points, augment)
        plain, warped = self._image(source, start, None), self._image(source, start, self._warp(start, offsets))
        lookup = nearest_voxels(offsets, self.patch)
        if self.organ and sightings.get(index) and _is_recent(index, sightings):
            # A teacher that sees one patch takes look-alikes for the organ, and a student would learn them.
            far = self.organ.out_of_reach(np.array(sightings[index]) - start, self.patch, source.case)
            lookup = np.where((lookup >= 0) & far.ravel()[lookup], BACKGROUND, lookup)
        strength = _UNLABELLED_INTENSITY * augment.intensity
        strong = change_intensity(rng, np.flip(warped, mirrored), self.card.plan.resampling, strength)
        return np.stack([plain, strong]), np.flip(lookup, mirrored)

    def _masked(self, sample: int, sightings: Sightings, masks: PseudoLabels) -> tuple[np.ndarray, np.ndarray]:
        """Like `_unlabelled`, from a scan of which the teacher has drawn a mask."""
        rng, augment = self._rng(_UNLABELLED, sample), self.settings.augment
        index = list(masks)[rng.integers(len(masks))]
        source, points = self.unlabelled[index], np.array(sightings[index])
        start, offsets, mirrored = self._place(rng, source, points if self._at_foreground(sample) else None, augment)
        in_mask = start - points.min(axis=0)
        warp = self._warp(in_mask, offsets)
        classes = warp.nearest(masks[index], 0) if warp else crop(masks[index], in_mask, self.patch, 0)
        plain, warped = self._image(source, start, None), self._image(source, start, self._warp(start, offsets))
        strong = change_intensity(rng, np.flip(warped, mirrored), self.card.plan.resampling, augment.intensity)
        return np.stack([plain, strong]), BACKGROUND - np.flip(classes, mirrored).astype(np.int32)

    def _at_foreground(self, sample: int) -> bool:
        # Counted, not drawn, so that even a batch of two has its fraction of foreground.
        fraction = self.settings.foreground_share
        return int((sample + 1) * fraction) > int(sample * fraction)

    def _place(
        self, rng: np.random.Generator, source: _Source, points: np.ndarray | None, augment: Augment
    ) -> tuple[np.ndarray, np.ndarray | None, tuple[int, ...]]:
        """A patch near one of `points`, or anywhere: its first voxel, its warp's offsets, and the axes to mirror."""
        start = self._start(rng, source.shape, points)
        offsets = draw_offsets(rng, self.card.plan.patch, self.card.plan.resampling, augment)
        return start, offsets, tuple(i for i, name in enumerate("xyz") if name in augment.flips and rng.random() < 0.5)

    def _warp(self, start: np.ndarray, offsets: np.ndarray | None) -> Warp | None:
        centre = (start + (self.patch - 1) / 2).astype(np.float32)
        return None if offsets is None else Warp(offsets + centre[:, None, None, None])

    def _image(self, source: _Source, start: np.ndarray, warp: Warp | None) -> np.ndarray:
        volume = source.case.image()
        channels = [
            warp.linear(volume[..., index], fill) if warp else crop(volume[..., index], start, self.patch, fill)
            for index, fill in enumerate(background(source.intensities))
        ]
        return normalise(np.stack(channels, axis=-1), source.intensities, self.card.normalisation)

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


def _known_points(classes: np.ndarray) -> np.ndarray | None:
    """An (n, 3) sample of the known voxels of an (x, y, z) class map, or None if it has none."""
    known = np.flatnonzero(classes != UNKNOWN_CLASS)
    if not len(known):
        return None
    return np.transpose(np.unravel_index(np.random.default_rng(0).choice(known, _KNOWN_POINTS), classes.shape))


def _is_recent(index: int, sightings: Sightings) -> bool:
    """In a large pool, a scan may not have been searched since early in the run, when the teacher was poor."""
    return index in list(sightings)[-max(_RECENT_SEARCHES, len(sightings) // 2) :]
