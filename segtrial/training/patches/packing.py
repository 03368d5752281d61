"""Pack patch choices into arrays for the GPU, with the voxels that they read unless the GPU holds the scans."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike

from segtrial.data.boxes import box_between, corners
from segtrial.data.intensity import background
from segtrial.models.card import ModelCard
from segtrial.training.patches.augment import IntensityChange, blur_weights, identity_control_points
from segtrial.training.patches.choices import GroupSpec, PatchSource, PatchSpec

Array = Any
"""A NumPy array on the host, and a tensor on the device. Unless stated, the first axis is the batch."""


class PackedCrops(NamedTuple):
    """A box of a volume for each patch. They differ in size, so they lie end to end."""

    voxels: Array
    """(voxels of all the boxes, channels), in the cache's own number type. Empty if the device holds the scans."""
    first: Array
    """The index in `voxels` at which each box begins."""
    sizes: Array
    centres: Array
    """(batch, 3): where the patch's centre lies in its box."""
    fill: Array
    """(batch, channels): what lies outside the volume."""


class IntensityParameters(NamedTuple):
    """A batch's `IntensityChange`s as arrays. A change that a patch does not get has neutral values."""

    blur: Array
    """(batch, 3, taps): the weights of the blur along each axis."""
    gamma: Array
    contrast: Array
    brightness: Array
    noise_deviation: Array
    noise_seed: Array
    """(2,), for the whole batch."""


class BatchCrops(NamedTuple):
    images: PackedCrops
    masks: tuple[PackedCrops, ...]
    """Empty for unlabelled patches of which no mask is known, and otherwise one."""
    control: Array
    """(batch, 3, 4, 4, 4) offsets from the centre at the control points, already mirrored."""
    normalisation: Array
    """(batch, 4, channels): the lowest and highest value, the mean and the deviation."""
    changes: IntensityParameters
    reach: Array
    """(batch, 2, 3): the corners of each choice's `reach`."""


class GroupCrops(NamedTuple):
    labelled: BatchCrops
    unlabelled: tuple[BatchCrops, ...]
    """Empty, or one."""
    draws: Array
    undrawn: Array


@dataclass(frozen=True)
class ResidentScans:
    """A run's scans, and their places when they lie end to end in a device's memory."""

    dtype: np.dtype
    """A number type that holds the voxels of every scan."""
    first: dict[PatchSource, int]
    """The index of each scan's first voxel. Empty if the scans do not fit, and so stay on the host."""

    @classmethod
    def of(cls, labelled: Sequence[PatchSource], unlabelled: Sequence[PatchSource], most_bytes: float) -> Self:
        # The labelled scans come first, so that their masks have the same places.
        sources = [*labelled, *unlabelled]
        dtype, sizes = np.result_type(*{each.dtype for each in sources}), [int(each.shape.prod()) for each in sources]
        needed = sum(sizes) * len(sources[0].intensities) * dtype.itemsize + sum(sizes[: len(labelled)])
        places = zip(sources, itertools.accumulate(sizes, initial=0), strict=False)
        return cls(dtype, dict(places) if needed <= most_bytes else {})

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """All scans as (voxels, channels), and all masks as (voxels, 1)."""
        images = [source.case.image() for source in self.first]
        masks = [source.case.classes()[..., None] for source in self.first if source.case.classes_path]
        return _end_to_end(images, self.dtype), _end_to_end(masks, np.uint8)


class _Read(NamedTuple):
    """What one patch reads."""

    volume: np.ndarray
    """(x, y, z, channels)."""
    start: np.ndarray
    """The unwarped patch's first voxel."""
    fill: Any
    first: int | None
    """The volume's place in the cohort, if the device holds it."""


def cut_group(choices: GroupSpec, card: ModelCard, cohort: ResidentScans) -> GroupCrops:
    unlabelled = (_batch(choices.unlabelled, card, cohort, own_masks=False),) if choices.unlabelled else ()
    return GroupCrops(
        _batch(choices.labelled, card, cohort, own_masks=True), unlabelled, choices.draws, choices.undrawn
    )


def _batch(choices: Sequence[PatchSpec], card: ModelCard, cohort: ResidentScans, own_masks: bool) -> BatchCrops:
    """Pack one batch. Without `own_masks`, its masks are pseudo-labels, which the device does not hold."""
    patch, dtype = card.plan.patch, cohort.dtype
    control = np.array([_mirrored_control(each, patch) for each in choices], np.float32)
    images, masks = [], []
    for choice in choices:
        source, first = choice.source, cohort.first.get(choice.source)
        images.append(_Read(source.case.image(), choice.place.start, background(source.intensities), first))
        if mask := choice.mask:
            masks.append(_Read(mask.classes[..., None], mask.start, [mask.outside], first if own_masks else None))
    return BatchCrops(
        images=_boxes(images, control, patch, dtype),
        masks=(_boxes(masks, control, patch, np.uint8),) if masks else (),
        control=control,
        normalisation=np.array([_normalisation(each, card) for each in choices], np.float32),
        changes=_changes([each.change for each in choices], card.channels),
        reach=np.array([corners(each.reach) if each.reach else ((0, 0, 0), patch) for each in choices], np.int64),
    )


def _mirrored_control(choice: PatchSpec, patch: Sequence[int]) -> np.ndarray:
    control = identity_control_points(patch) if choice.place.control is None else choice.place.control
    return np.flip(control, tuple(1 + axis for axis in choice.place.mirrored if patch[axis] > 1))


def _boxes(reads: Sequence[_Read], control: np.ndarray, patch: Sequence[int], dtype: DTypeLike) -> PackedCrops:
    half, parts = (np.array(patch) - 1) / 2, [read.volume for read in reads]
    centres = np.array([read.start + half for read in reads])
    if reads[0].first is not None:
        voxels, first = np.empty((0, parts[0].shape[3]), dtype), np.array([read.first for read in reads])
    else:
        for index, offsets in enumerate(control.reshape(len(control), 3, -1)):
            # No interpolated offset lies beyond the control points. The box also holds the unwarped patch.
            low = np.floor(centres[index] + np.minimum(offsets.min(axis=1), -half)).astype(int)
            high = np.ceil(centres[index] + np.maximum(offsets.max(axis=1), half)).astype(int) + 1
            # Even a patch that lies wholly outside gets one voxel, so that there is something to index.
            low = np.clip(low, 0, np.subtract(parts[index].shape[:3], 1))
            parts[index] = parts[index][box_between(low, np.maximum(high, low + 1))]
            centres[index] -= low
        voxels, first = _end_to_end(parts, dtype), np.cumsum([0, *(part[..., 0].size for part in parts[:-1])])
    sizes, fill = np.array([part.shape[:3] for part in parts]), np.array([read.fill for read in reads], np.float32)
    return PackedCrops(voxels, first, sizes, centres.astype(np.float32), fill)


def _end_to_end(volumes: Sequence[np.ndarray], dtype: DTypeLike) -> np.ndarray:
    """(x, y, z, channels) volumes as one (voxels, channels) array."""
    ends = np.cumsum([0, *(volume[..., 0].size for volume in volumes)])
    voxels = np.empty((ends[-1], volumes[0].shape[3]), dtype)
    for volume, (first, end) in zip(volumes, itertools.pairwise(ends), strict=True):
        np.copyto(voxels[first:end].reshape(volume.shape), volume, casting="safe")
    return voxels


def _normalisation(choice: PatchSpec, card: ModelCard) -> np.ndarray:
    rows = []
    for scan, window in zip(choice.source.intensities, card.normalisation, strict=True):
        limits = (window.low, window.high) if window else (-np.inf, np.inf)
        rows.append((*limits, (window or scan).mean, (window or scan).deviation or 1.0))
    return np.transpose(rows)


def _changes(changes: Sequence[IntensityChange | None], channels: int) -> IntensityParameters:
    ones = np.ones(channels, np.float32)
    drawn = [change or IntensityChange(None, None, ones, 0 * ones, None, 0) for change in changes]
    sigmas = np.array([(0, 0, 0) if each.sigma is None else each.sigma for each in drawn])
    deviations = np.array([each.noise_deviation() for each in drawn])
    noise = next((each.noise for each in drawn if each.noise), None)
    return IntensityParameters(
        blur=blur_weights(sigmas),
        gamma=np.stack([ones if each.gamma is None else each.gamma for each in drawn]),
        contrast=np.stack([each.contrast for each in drawn]),
        brightness=np.stack([each.brightness for each in drawn]),
        noise_deviation=deviations,
        noise_seed=noise.integers(2**31, size=2) if noise else np.zeros(2, np.int64),
    )
