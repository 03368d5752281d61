"""The grid and the network of a registration, from the training scans, the budget and the free memory."""

import itertools
import logging
import math
from collections.abc import Sequence

import numpy as np

from segtrial.data.facts import ImageFacts
from segtrial.data.resampling import Resampling
from segtrial.planning.architecture import NETWORK_SIZES, design_levels, total_stride, training_flops
from segtrial.planning.budget import Budget
from segtrial.planning.plan import Plan
from segtrial.planning.sizing import step_flops
from segtrial.planning.speed import device, measured_speed
from segtrial.settings import Settings
from segtrial.storage.workspace import Workspace
from segtrial.system.machine import free_memory
from segtrial.text import format_size

logger = logging.getLogger(__name__)

_LEAST_FLOPS = {"cpu": 14e9, "gpu": 600e9}
"""What a pair may cost however small the budget."""
_BYTES_A_VOXEL, _BYTES_A_LABEL = 1200, 150
"""In a training step, for each voxel of the grid."""
_MEMORY_FRACTION = 0.6
_EXTENT_PERCENTILE = 90


def plan_grid(
    images: Sequence[ImageFacts], labels: int, settings: Settings, budget: Budget, workspace: Workspace
) -> Plan:
    """The finest grid that suits the budget, or else the `spacing` that was asked for, as far as memory allows."""
    own = np.median([image.spacing for image in images], axis=0)
    extent = np.percentile([np.multiply(image.shape, image.spacing) for image in images], _EXTENT_PERCENTILE, axis=0)
    flat = np.median([image.shape for image in images], axis=0) == 1
    asked = zip(settings.spacing or (None,) * 3, own, strict=True)
    finest = np.array([size or float(f"{native:.2g}") for size, native in asked])
    speed = measured_speed(workspace) if budget.minutes else None
    affordable = math.inf if settings.spacing else max(step_flops(budget, device(), speed), _LEAST_FLOPS[device()])
    channels, memory = 2 * len(images[0].channels), _MEMORY_FRACTION * free_memory()
    too_large = False
    for rung in itertools.count():
        spacing = np.where(flat, finest, np.maximum(finest, float(f"{finest.min() * 2 ** (rung / 6):.2g}")))
        sides = np.where(flat, 1, extent / spacing)
        levels = settings.network.levels or design_levels(
            sides.tolist(), spacing.tolist(), NETWORK_SIZES[0], exact=False
        )
        stride = total_stride(levels)
        shape = tuple(max(1, round(side / step)) * step for side, step in zip(sides, stride, strict=True))
        voxels = (settings.batch or 1) * math.prod(shape)
        fits = voxels * (_BYTES_A_VOXEL + _BYTES_A_LABEL * labels) <= memory
        if shape == stride or (fits and training_flops(shape, levels, channels) <= affordable):
            break
        too_large = not fits
    if rung:
        remedy = "They would not fit in memory" if too_large else "Train longer, or set spacing, for a finer grid"
        logger.info(
            "The scans are registered at %s mm, not at %s. %s.", format_size(spacing), format_size(finest), remedy
        )
    network = {"multiple": stride, "levels": levels, "norm": settings.network.norm or "instance"}
    grid = Resampling(spacing=spacing.tolist(), thick_as_thin=True)
    return Plan.model_validate({"resampling": grid, "patch": shape, "batch": settings.batch or 1, "network": network})
