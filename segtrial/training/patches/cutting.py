"""The host's part in feeding a GPU: copy out the boxes that the chosen patches read, and tabulate the choices."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from segtrial.data.boxes import box_between, corners
from segtrial.data.intensity import background
from segtrial.models.card import ModelCard
from segtrial.training.patches.augment import IntensityChange, blur, straight_control
from segtrial.training.patches.choices import Choice, Choices

Array = Any
"""A NumPy array on the host, and a tensor on the device. Unless stated, the first axis is the batch."""


class Boxes(NamedTuple):
    """A box of a volume for each patch. They differ in size, so they lie end to end."""

    voxels: Array
    """(voxels of all the boxes, channels), in the cache's own number type."""
    first: Array
    """The index in `voxels` at which each box begins."""
    sizes: Array
    centres: Array
    """(batch, 3): where the patch's centre lies in its box."""
    fill: Array
    """(batch, channels): what lies outside the volume."""


class Changes(NamedTuple):
    """`IntensityChange`s. What a patch is spared has the values that change nothing."""

    blur: tuple[Array, ...]
    """For each axis, (batch, side, side) matrices."""
    gamma: Array
    contrast: Array
    brightness: Array
    noise_deviation: Array
    noise_seed: Array
    """(2,), for the whole batch."""


class Batch(NamedTuple):
    images: Boxes
    masks: tuple[Boxes, ...]
    """Empty for unlabelled patches of which no mask is known, and otherwise one."""
    control: Array
    """(batch, 3, 4, 4, 4) offsets from the centre at the control points, already mirrored."""
    normalisation: Array
    """(batch, 4, channels): the lowest and highest value, the mean and the deviation."""
    changes: Changes
    reach: Array
    """(batch, 2, 3): the corners of each choice's `reach`."""


class Cuts(NamedTuple):
    labelled: Batch
    unlabelled: tuple[Batch, ...]
    """Empty, or one."""
    draws: Array
    undrawn: Array


def cut_group(choices: Choices, card: ModelCard, dtype: np.dtype) -> Cuts:
    """`dtype` must hold the voxels of every scan."""
    unlabelled = (_batch(choices.unlabelled, card, dtype),) if choices.unlabelled else ()
    return Cuts(_batch(choices.labelled, card, dtype), unlabelled, choices.draws, choices.undrawn)


def _batch(choices: Sequence[Choice], card: ModelCard, dtype: np.dtype) -> Batch:
    patch = card.plan.patch
    control = np.array([_mirrored_control(each, patch) for each in choices], np.float32)
    images = [(each.source.case.image(), each.place.start, background(each.source.intensities)) for each in choices]
    masks = [(mask.classes[..., None], mask.start, [mask.outside]) for each in choices if (mask := each.mask)]
    return Batch(
        images=_boxes(images, control, patch, dtype),
        masks=(_boxes(masks, control, patch, np.uint8),) if masks else (),
        control=control,
        normalisation=np.array([_normalisation(each, card) for each in choices], np.float32),
        changes=_changes([each.change for each in choices], patch, card.channels),
        reach=np.array([corners(each.reach) if each.reach else ((0, 0, 0), patch) for each in choices], np.int64),
    )


def _mirrored_control(choice: Choice, patch: Sequence[int]) -> np.ndarray:
    control = straight_control(patch) if choice.place.control is None else choice.place.control
    return np.flip(control, tuple(1 + axis for axis in choice.place.mirrored if patch[axis] > 1))


def _boxes(
    volumes: Sequence[tuple[np.ndarray, np.ndarray, Any]], control: np.ndarray, patch: Sequence[int], dtype: DTypeLike
) -> Boxes:
    """Each volume comes as its (x, y, z, channels) voxels, the patch's first voxel in it, and its fill."""
    half, parts, centres = (np.array(patch) - 1) / 2, [], []
    for (volume, start, _), offsets in zip(volumes, control.reshape(len(control), 3, -1), strict=True):
        # No interpolated offset lies beyond the control points. The box also holds the unwarped patch.
        low = np.floor(start + half + np.minimum(offsets.min(axis=1), -half)).astype(int)
        high = np.ceil(start + half + np.maximum(offsets.max(axis=1), half)).astype(int) + 1
        # Even a patch that lies wholly outside gets one voxel, so that there is something to index.
        low = np.clip(low, 0, np.subtract(volume.shape[:3], 1))
        parts.append(volume[box_between(low, np.maximum(high, low + 1))])
        centres.append(start + half - low)
    sizes = np.array([part.shape[:3] for part in parts], np.int64)
    ends = np.cumsum([0, *sizes.prod(axis=1)])
    voxels = np.empty((ends[-1], parts[0].shape[3]), dtype)
    for part, (first, end) in zip(parts, itertools.pairwise(ends), strict=True):
        np.copyto(voxels[first:end].reshape(part.shape), part, casting="safe")
    fill = np.array([each for _, _, each in volumes], np.float32)
    return Boxes(voxels, ends[:-1], sizes, np.array(centres, np.float32), fill)


def _normalisation(choice: Choice, card: ModelCard) -> np.ndarray:
    rows = []
    for scan, window in zip(choice.source.intensities, card.normalisation, strict=True):
        limits = (window.low, window.high) if window else (-np.inf, np.inf)
        rows.append((*limits, (window or scan).mean, (window or scan).deviation or 1.0))
    return np.transpose(rows)


def _changes(changes: Sequence[IntensityChange | None], patch: Sequence[int], channels: int) -> Changes:
    ones = np.ones(channels, np.float32)
    drawn = [change or IntensityChange(None, None, ones, 0 * ones, None, 0) for change in changes]
    sigmas = np.array([(0, 0, 0) if each.sigma is None else each.sigma for each in drawn])
    deviations = np.array([each.noise_deviation() for each in drawn])
    noise = next((each.noise for each in drawn if each.noise), None)
    return Changes(
        blur=tuple(
            np.stack([blur(np.eye(side, dtype=np.float32), (sigma, 0)) for sigma in along])
            for side, along in zip(patch, sigmas.T, strict=True)
        ),
        gamma=np.stack([ones if each.gamma is None else each.gamma for each in drawn]),
        contrast=np.stack([each.contrast for each in drawn]),
        brightness=np.stack([each.brightness for each in drawn]),
        noise_deviation=deviations,
        noise_seed=noise.integers(2**31, size=2) if noise else np.zeros(2, np.int64),
    )
