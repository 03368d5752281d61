"""The plan: the grid, patch, batch and network of a run, chosen from its training images."""

import math
from collections.abc import Sequence

import numpy as np

from segtrial.config import Frozen, Level, Settings, Size
from segtrial.data.facts import ImageFacts
from segtrial.data.resampling import Resampling
from segtrial.errors import InputError
from segtrial.text import by

_CHANNELS = (32, 64, 96)
_PATCH_VOXELS = 100_000


class Plan(Frozen):
    resampling: Resampling
    patch: Size
    batch: int
    levels: tuple[Level, ...]
    norm: str


def make_plan(images: Sequence[ImageFacts], settings: Settings, budget: float = 0) -> Plan:
    """Median spacing, and a patch of the median scan's proportions. Looks at no label."""
    median = np.median([image.spacing for image in images], axis=0)
    resampling = Resampling(spacing=settings.spacing or tuple(float(f"{size:.2g}") for size in median))
    shape = np.median([resampling.shape(image.shape, image.spacing) for image in images], axis=0)
    levels = settings.network.levels or tuple(Level(channels=channels) for channels in _CHANNELS)
    stride = total_stride(levels)
    shrink = min(1.0, (_PATCH_VOXELS / shape.prod()) ** (1 / 3))
    patch = settings.patch or tuple(
        max(1, int(size * shrink / step)) * step for size, step in zip(shape, stride, strict=True)
    )
    require_divisible("patch", patch, levels)
    require_divisible("window", settings.window.roi or patch, levels)
    norm = settings.network.norm or "instance"
    return Plan(resampling=resampling, patch=patch, batch=settings.batch or 2, levels=levels, norm=norm)


def total_stride(levels: Sequence[Level]) -> tuple[int, ...]:
    return tuple(math.prod(level.stride[axis] for level in levels) for axis in range(3))


def require_divisible(what: str, size: Sequence[int], levels: Sequence[Level]) -> None:
    stride = total_stride(levels)
    if any(side % step for side, step in zip(size, stride, strict=True)):
        below = [max(1, side // step) * step for side, step in zip(size, stride, strict=True)]
        above = [math.ceil(side / step) * step for side, step in zip(size, stride, strict=True)]
        nearest = " or ".join(dict.fromkeys(",".join(map(str, sides)) for sides in (below, above)))
        raise InputError(
            f"The network cannot take a {what} of {by(size)}: its sides must be multiples of {by(stride)}. "
            f"Use {nearest}."
        )
