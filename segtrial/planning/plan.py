"""The plan: the grid, patch, batch and network of a run, from its training images and the cost of a step.

It reads no mask. Two runs of a fold get the same plan unless their labelled scans call for different boxes.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from segtrial.data.facts import ImageFacts
from segtrial.data.resampling import THICK, Resampling, slice_order
from segtrial.data.splits import Split
from segtrial.errors import InputError
from segtrial.networks.spec import NetworkSpec, abilities_of
from segtrial.planning.architecture import (
    NETWORK_SIZES,
    RESNET_STRIDE,
    RESNET_VOXEL_FLOPS,
    NetworkSize,
    design_levels,
    require_multiple,
    total_stride,
    training_bytes,
    training_flops,
)
from segtrial.plugins.catalogue import find_network
from segtrial.settings import AUTO, UNET, Level, Network, Settings
from segtrial.settings.types import Frozen, Size
from segtrial.text import format_size

CONTEXT_FRACTION, CONTEXT_MM = 0.45, 200.0
"""A patch should span this fraction of the scan on each axis, but need not exceed these millimetres."""
CONTEXT_VOXELS, CONTEXT_SLICES = 64, 4
"""It should also span this many of the finest voxels, or of thick slices."""
_LARGE_PATCH = 112**3
"""A wider network is worth more than a patch of over this many voxels, which is two thirds of nnU-Net's."""
_ROUNDING_SLACK = 1.1
_BATCH = {2: (8, 64), 3: (2, 8)}
"""The least and the greatest batch, by dimensions."""
_MOST_SLICE_SIDE = 1024

BoxSize = tuple[float, ...]
"""In mm, in the model's axis order."""


class Plan(Frozen):
    resampling: Resampling
    patch: Size
    batch: int
    network: NetworkSpec
    box_mm: BoxSize | None = None
    """The size of the box in which this stage works, which the stage before it places. None for the whole scan."""

    @property
    def levels(self) -> tuple[Level, ...]:
        return self.network.levels

    @property
    def is_2d(self) -> bool:
        return None in self.resampling.spacing and 1 in self.patch

    def as_settings(self) -> dict[str, Any]:
        """The values of the settings that ask for this plan."""
        return {
            "stages": 2 if self.box_mm else 1,
            "spacing": self.resampling.spacing,
            "slices_last": self.resampling.slices_last,
            "patch": self.patch,
            "batch": self.batch,
            "network": Network(name=self.network.name, levels=self.levels or None, norm=self.network.norm),
        }

    def with_keep_negative(self, keep: bool) -> "Plan":
        """The plan with this `keep_negative` on its grid."""
        return self.model_copy(update={"resampling": self.resampling.model_copy(update={"keep_negative": keep})})


@dataclass(frozen=True)
class Fingerprint:
    """The training images' geometry, in the model's axis order. Each array has an entry for each axis."""

    spacing_mm: np.ndarray
    """The median."""
    extent_mm: np.ndarray
    """The median."""
    largest_mm: np.ndarray
    slice_axis: int | None
    """The axis that a 2D model steps along; None in 3D."""
    slices_last: bool
    channels: int


def fingerprint(images: Sequence[ImageFacts], settings: Settings, box_mm: BoxSize | None = None) -> Fingerprint:
    """Summarise the training images' spacings and sizes. With a box, each size is clipped to the box's."""
    slices_last = _slices_disagree(images) if settings.slices_last is None else settings.slices_last
    orders = np.array([slice_order(image.spacing) if slices_last else (0, 1, 2) for image in images])
    spacings = np.take_along_axis(np.array([image.spacing for image in images]), orders, axis=1)
    shapes = np.take_along_axis(np.array([image.shape for image in images]), orders, axis=1)
    spacing, flat = np.median(spacings, axis=0), np.flatnonzero(np.median(shapes, axis=0) == 1)
    stepped = slice_order(spacing.tolist())[2] if settings.dimensions == 2 else None
    extents = np.minimum(shapes * spacings, box_mm or np.inf)
    return Fingerprint(
        spacing_mm=spacing,
        extent_mm=np.median(extents, axis=0),
        largest_mm=np.max(extents, axis=0),
        slice_axis=int(flat[-1]) if len(flat) else stepped,
        slices_last=slices_last,
        channels=len(images[0].channels),
    )


def make_plan(
    images: Sequence[ImageFacts],
    settings: Settings,
    step_flops: float,
    needed_flops: float = 0,
    box_mm: BoxSize | None = None,
    memory_bytes: float = math.inf,
) -> Plan:
    """Spend a step's operations on context first, then on resolution, then on the network, patch and batch.

    Even if `step_flops` is lower, a step may cost up to `needed_flops` to give the smallest network enough context.
    What is planned stays within `memory_bytes`, unless even one patch of the given size or one whole slice exceeds it.
    """
    found = fingerprint(images, settings, box_mm)
    if settings.dimensions == 2 and settings.patch and settings.patch[found.slice_axis or 0] != 1:
        axis = "xyz"[found.slice_axis or 0]
        raise InputError(f"dimensions=2 needs a patch of 1 on {axis}; received {list(settings.patch)}.")
    least_batch, most_batch = _BATCH[3 if found.slice_axis is None else 2]

    slice_by_slice = abilities_of(settings.network.name).pretrained

    def flops_per_voxel(levels: Sequence[Level]) -> float:
        return RESNET_VOXEL_FLOPS if slice_by_slice else training_flops((1, 1, 1), levels, found.channels)

    def design(spacing: np.ndarray, tier: NetworkSize) -> tuple[tuple[Level, ...], np.ndarray, float]:
        """The levels, the wanted patch, and how many voxels a patch may have."""
        wanted = np.array(settings.patch) if settings.patch else _wanted_patch(found, spacing)
        levels = settings.network.levels or design_levels(wanted.tolist(), spacing.tolist(), tier, bool(settings.patch))
        voxel_flops = (settings.batch or least_batch) * flops_per_voxel(levels)
        needed = min(wanted.prod(), needed_flops / voxel_flops) if tier is NETWORK_SIZES[0] else 0
        room = memory_bytes / (_ROUNDING_SLACK * (settings.batch or least_batch) * training_bytes((1, 1, 1), levels))
        return levels, wanted, min(max(step_flops / voxel_flops, needed), room)

    def fits(spacing: np.ndarray, tier: NetworkSize, enough_voxels: float = math.inf) -> bool:
        _, wanted, voxels = design(spacing, tier)
        return bool(min(wanted.prod(), enough_voxels) <= voxels)

    spacings = list(_spacings(found, settings))
    spacing = next((spacing for spacing in spacings if fits(spacing, NETWORK_SIZES[0])), spacings[-1])
    affordable = [tier for tier in NETWORK_SIZES if spacing is spacings[0] and fits(spacing, tier, _LARGE_PATCH)]
    levels, wanted, voxels = design(spacing, affordable[-1] if affordable else NETWORK_SIZES[0])
    network = _network(settings, levels, found)
    if found.slice_axis is not None and network.multiple[found.slice_axis] > 1 and not network.abilities.planned_levels:
        raise InputError(
            f"A 2D model takes single slices, but the network '{network.name}' needs multiples of "
            f"{format_size(network.multiple)}. Give it a multiple of 1 on {'xyz'[found.slice_axis]}, or train in 3D."
        )
    # A plug-in's network gets the U-Net's patch wherever it can take that, so that the two compare fairly.
    stride = np.array(network.multiple) if slice_by_slice else np.lcm(total_stride(levels), network.multiple)
    if found.slice_axis is None:
        sides = _grown_patch(wanted, np.minimum(2 * wanted, found.extent_mm / spacing), stride, voxels)
    else:
        sides = np.ceil(wanted / stride).astype(int) * stride
    patch = settings.patch or tuple(sides.tolist())
    require_multiple("patch", patch, network.multiple)
    require_multiple("window", settings.window.roi or patch, network.multiple)
    x, y, z = (None if axis == found.slice_axis else float(size) for axis, size in enumerate(spacing))
    batch = np.clip(step_flops // (math.prod(patch) * flops_per_voxel(levels)), least_batch, most_batch)
    return Plan(
        resampling=Resampling(spacing=settings.spacing or (x, y, z), slices_last=found.slices_last),
        patch=patch,
        batch=settings.batch or int(min(batch, max(1, memory_bytes / training_bytes(patch, levels)))),
        network=network,
        box_mm=box_mm,
    )


def _network(settings: Settings, levels: tuple[Level, ...], found: Fingerprint) -> NetworkSpec:
    name = UNET if settings.network.name == AUTO else settings.network.name
    if abilities_of(name).planned_levels:
        values = {"multiple": total_stride(levels), "levels": levels, "norm": settings.network.norm or "instance"}
    elif abilities_of(name).pretrained:
        # A given spacing decides, so that a model which is trained further keeps its plane.
        spacing = [size or np.inf for size in settings.spacing] if settings.spacing else found.spacing_mm.tolist()
        across = slice_order(spacing)[2] if found.slice_axis is None else found.slice_axis
        values = {"multiple": tuple(1 if axis == across else RESNET_STRIDE for axis in range(3))}
    else:
        values = {"multiple": find_network(name).multiple}
    return NetworkSpec.model_validate({"name": name, **values})


def _spacings(found: Fingerprint, settings: Settings) -> Iterator[np.ndarray]:
    """Spacings from the median to ever coarser ones, rounded so that other folds and new scans share the cache."""
    native = np.array([_rounded(size) for size in found.spacing_mm])
    if settings.spacing:
        yield np.array([size or own for size, own in zip(settings.spacing, native, strict=True)])
        return
    yield native
    # A fixed patch costs the same at any spacing, and a 2D model keeps its slices at full size.
    if settings.patch or found.slice_axis is not None:
        return
    for rung in itertools.islice(itertools.count(math.floor(6 * math.log2(native.min())) + 2), 40):
        yield np.maximum(native, _rounded(2 ** (rung / 6)))


def _wanted_patch(found: Fingerprint, spacing: np.ndarray) -> np.ndarray:
    """The unrounded patch in voxels that holds enough context."""
    if found.slice_axis is not None:
        size = np.minimum(found.largest_mm / spacing, _MOST_SLICE_SIDE)
        size[found.slice_axis] = 1
        return size
    finest = found.spacing_mm.min()
    least = np.where(spacing > THICK * finest, CONTEXT_SLICES * spacing, CONTEXT_VOXELS * finest)
    context = np.maximum(np.minimum(CONTEXT_FRACTION * found.extent_mm, CONTEXT_MM), least)
    return np.minimum(context, found.extent_mm) / spacing


def _grown_patch(wanted: np.ndarray, limit: np.ndarray, stride: np.ndarray, voxels: float) -> np.ndarray:
    """Grow the side that is furthest from `wanted`, a stride at a time, until none can grow."""
    patch = stride.copy()
    while True:
        room = (patch + stride / 2 <= limit) & (patch.prod() * (1 + stride / patch) <= _ROUNDING_SLACK * voxels)
        if not room.any():
            return patch
        axis = np.argmin(np.where(room, (patch + stride / 2) / wanted, np.inf))
        patch[axis] += stride[axis]


def _slices_disagree(images: Sequence[ImageFacts]) -> bool:
    """Whether the scans are stacks of thick slices that lie nearest to different world axes."""
    axes = [int(np.argmax(image.spacing)) for image in images if max(image.spacing) > THICK * min(image.spacing)]
    return len(axes) > 0.8 * len(images) and np.bincount(axes).max() < 0.9 * len(axes)


def _rounded(size_mm: float) -> float:
    return float(f"{size_mm:.2g}")


def training_images(split: Split) -> list[ImageFacts]:
    return [case.image for case in split.labelled + split.unlabelled + split.tuning]
