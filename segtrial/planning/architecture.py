"""A U-Net's levels for a patch and spacing, and what they cost."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from segtrial.errors import InputError
from segtrial.settings import Level
from segtrial.text import format_size


class NetworkSize(NamedTuple):
    channels: tuple[int, ...]
    folded: bool
    """Whether the stem folds voxels into channels, so that no convolution runs at full resolution."""


NETWORK_SIZES = (
    NetworkSize((32, 64, 96, 128, 160), folded=True),
    NetworkSize((16, 32, 64, 128, 192, 256), folded=False),
    NetworkSize((32, 64, 128, 256, 320, 320), folded=False),
)
"""From the cheapest network to one of nnU-Net's size. Full resolution gains more than a wider folded network does."""
RESNET_VOXEL_FLOPS, RESNET_STRIDE = 185e3, 16
"""The operations of `resnet18` for each voxel of a patch, forward and backward, and what it shrinks a slice by."""
_LEAST_FEATURE_SIDE = 3
_POOL_WITHIN, _CONVOLVE_WITHIN = 1.5, 2.05
_LEAST_LEVELS = 3
_BYTES_PER_FEATURE, _BYTES_PER_VOXEL = 70, 300
"""Bytes for each activation kept for the gradient, and for each voxel's patches, losses and augmentation."""


def design_levels(size: Sequence[float], spacing: Sequence[float], tier: NetworkSize, exact: bool) -> tuple[Level, ...]:
    """Levels for a patch of about `size` voxels, or of exactly that.

    A coarse axis is neither pooled nor convolved until the others have caught up with it.
    """
    sides, steps = list(size), list(spacing)
    axes = [axis for axis in range(3) if sides[axis] > 1]
    levels: list[Level] = []
    for channels in tier.channels:
        roomy = [axis for axis in axes if sides[axis] >= 2 * _LEAST_FEATURE_SIDE]
        if exact and len(levels) >= _LEAST_LEVELS:
            roomy = [axis for axis in roomy if sides[axis] % 2 == 0]
        if levels and len(roomy) < 2:
            break
        finest = min((steps[axis] for axis in roomy), default=0)
        pooled = [axis for axis in roomy if steps[axis] < _POOL_WITHIN * finest and (levels or tier.folded)]
        for axis in pooled:
            sides[axis], steps[axis] = sides[axis] / 2, steps[axis] * 2
        # Compare with the second finest axis, so that a kernel always spans at least two axes.
        fine = sorted(steps[axis] for axis in axes)[:2]
        kernel = [3 if axis in axes and steps[axis] <= _CONVOLVE_WITHIN * fine[-1] else 1 for axis in range(3)]
        stride = [2 if axis in pooled else 1 for axis in range(3)]
        levels.append(Level.model_validate({"channels": channels, "stride": stride, "kernel": kernel}))
    return tuple(levels)


def training_flops(patch: Sequence[int], levels: Sequence[Level], channels: int) -> float:
    """Operations of the convolutions for one patch, forward and backward."""
    voxels, products = float(math.prod(patch)), 0.0
    for index, level in enumerate(levels):
        folded = channels * math.prod(level.stride)
        voxels /= math.prod(level.stride)
        inputs = (level.channels if index else folded) + level.channels * (1 if index == len(levels) - 1 else 2)
        products += voxels * level.channels * (math.prod(level.kernel) * inputs + (2 * folded if index else 0))
        channels = level.channels
    return 6 * products


def training_bytes(patch: Sequence[int], levels: Sequence[Level]) -> float:
    """An estimate of the memory for one labelled patch in a step of the most demanding built-in method."""
    voxels, features = float(math.prod(patch)), 0.0
    for level in levels:
        voxels /= math.prod(level.stride)
        features += voxels * level.channels
    return _BYTES_PER_FEATURE * features + _BYTES_PER_VOXEL * math.prod(patch)


def total_stride(levels: Sequence[Level]) -> tuple[int, ...]:
    return tuple(math.prod(level.stride[axis] for level in levels) for axis in range(3))


def require_multiple(what: str, size: Sequence[int], stride: Sequence[int]) -> None:
    if any(side % step for side, step in zip(size, stride, strict=True)):
        below = [max(1, side // step) * step for side, step in zip(size, stride, strict=True)]
        above = [math.ceil(side / step) * step for side, step in zip(size, stride, strict=True)]
        nearest = " or ".join(dict.fromkeys(",".join(map(str, sides)) for sides in (below, above)))
        raise InputError(
            f"The network cannot take a {what} of {format_size(size)}: its sides must be multiples of "
            f"{format_size(stride)}. Use {nearest}."
        )
