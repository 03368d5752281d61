"""A run's budget, the cost of a step that suits it, and the plan that follows."""

import logging
import math
import time

import numpy as np

from segtrial.data.facts import ImageFacts
from segtrial.data.splits import Split
from segtrial.networks.devices import step_memory, warn_of_idle_gpu
from segtrial.networks.runtime import has_gpu, tf
from segtrial.planning.architecture import training_flops
from segtrial.planning.plan import BoxSize, Plan, fingerprint, make_plan
from segtrial.plugins.catalogue import find_method
from segtrial.settings import Settings
from segtrial.storage.records import Stored, digest
from segtrial.storage.workspace import Workspace
from segtrial.system.machine import processor_name, usable_cores

logger = logging.getLogger(__name__)

_DEFAULT_MINUTES = {"cpu": 10.0, "gpu": 120.0}
_CONTEXT_FLOPS = {"cpu": 14e9, "gpu": 300e9}
"""The operations that a supervised step may cost however small the budget, so that a patch sees enough."""
_MOST_FLOPS = {"cpu": 250e9, "gpu": 4500e9}
_FLOPS_PER_STEP_SQUARED = {"cpu": 12e6, "gpu": 100e6}
_EFFICIENCY = 0.6
"""The fraction of a plain matrix product's speed that a training step reaches."""
_RUN_SECONDS, _STEP_SECONDS = 25.0, 0.03
"""What a run and a step take besides their arithmetic."""
_PROBE_SECONDS = 0.7
_LOCATOR_COST = 0.5
"""A step of the locator costs this fraction of the second stage's cheapest."""
_LOCATOR_STEPS, _LOCATOR_MINUTES = 0.2, 0.15
"""The locator's fraction of a budget of steps, and of one of minutes."""
_MOST_LOCATOR_STEPS, _MOST_LOCATOR_MINUTES = 4000, 10.0
_LEAST_FOREGROUND_VOXELS = 300


class Speed(Stored):
    VERSION = 1

    flops: float
    """Operations a second in a large float32 matrix product."""


def device() -> str:
    warn_of_idle_gpu()
    return "gpu" if has_gpu() else "cpu"


def with_budget(settings: Settings) -> Settings:
    if settings.steps or settings.minutes:
        return settings
    return settings.model_copy(update={"minutes": _DEFAULT_MINUTES[device()]})


def plan_run(split: Split, settings: Settings, workspace: Workspace, box_mm: BoxSize | None = None) -> Plan:
    """The plan of the stage that draws the mask, in whole scans or in a box. All methods get the same."""
    settings = with_budget(settings)
    if box_mm:
        _, settings = divide_budget(settings)
    speed = measured_speed(workspace) if settings.minutes else None
    flops = step_flops(settings, device(), speed)
    return make_plan(plan_images(split), settings, flops, _CONTEXT_FLOPS[device()], box_mm, step_memory())


def plan_locator(split: Split, slices_last: bool, foreground_ml: float) -> Plan:
    """The plan of a locator: the smallest U-Net, on as coarse a grid as leaves the foreground visible."""
    images, settings = plan_images(split), Settings(slices_last=slices_last)
    flops = _LOCATOR_COST * _CONTEXT_FLOPS[device()]
    plan = make_plan(images, settings, 0, flops, memory_bytes=step_memory())
    coarsest_mm = (1000 * foreground_ml / _LEAST_FOREGROUND_VOXELS) ** (1 / 3)
    limits = np.maximum(fingerprint(images, settings).spacing_mm, coarsest_mm).round(1)
    spacing = tuple(
        size and min(size, limit) for size, limit in zip(plan.resampling.spacing, limits.tolist(), strict=True)
    )
    if spacing == plan.resampling.spacing:
        return plan
    return make_plan(images, settings.model_copy(update={"spacing": spacing}), 0, flops, memory_bytes=step_memory())


def divide_budget(settings: Settings) -> tuple[Settings, Settings]:
    """The settings with the locator's part of the budget, and with the second stage's."""
    if settings.steps:
        first = min(math.ceil(_LOCATOR_STEPS * settings.steps), _MOST_LOCATOR_STEPS)
        return settings.model_copy(update={"steps": first}), settings.model_copy(
            update={"steps": settings.steps - first}
        )
    total = settings.minutes or 0
    minutes = min(_LOCATOR_MINUTES * total, _MOST_LOCATOR_MINUTES)
    return settings.model_copy(update={"minutes": minutes}), settings.model_copy(update={"minutes": total - minutes})


def plan_images(split: Split) -> list[ImageFacts]:
    return [case.image for case in split.labelled + split.unlabelled + split.tuning]


def step_flops(settings: Settings, kind: str, speed: float | None) -> float:
    """The operations that one step may cost. Four times the budget buys twice the steps, each twice as large."""
    slope = _FLOPS_PER_STEP_SQUARED[kind]
    steps = settings.steps or math.sqrt(_EFFICIENCY * (speed or 0) * 60 * (settings.minutes or 0) / slope)
    # A GPU takes as long over a tiny step as over a small one.
    least = _CONTEXT_FLOPS[kind] if settings.steps and kind == "gpu" else 0
    return min(max(slope * steps, least), _MOST_FLOPS[kind])


def expected_seconds(plan: Plan, channels: int, settings: Settings, workspace: Workspace) -> float:
    """A rough estimate for a whole run of a comparison, with its start, its validation and its logging."""
    if not settings.steps:
        return _RUN_SECONDS + 60 * (with_budget(settings).minutes or 0)
    # The cost of a plug-in's network is unknown, so it is taken to be that of the U-Net that it replaces.
    planned = max(step_flops(settings, device(), None), _CONTEXT_FLOPS[device()])
    step = plan.batch * training_flops(plan.patch, plan.levels, channels) if plan.levels else planned
    seconds = _STEP_SECONDS + step / (_EFFICIENCY * measured_speed(workspace))
    return _RUN_SECONDS + settings.steps * find_method(settings.method).cost * seconds


def measured_speed(workspace: Workspace) -> float:
    """Measured once for each machine and kept, so that all runs of a workspace are planned alike."""
    gpus = [tf.config.experimental.get_device_details(gpu) for gpu in tf.config.get_visible_devices("GPU")]
    path = workspace.root / "machines" / f"{digest(processor_name(), usable_cores(), gpus)}.json"
    with workspace.lock("speed"):
        if not path.exists():
            worked = time.process_time()
            Speed(flops=_probe(4096 if gpus else 1024)).write(path)
            if not gpus and time.process_time() - worked < 0.5 * _PROBE_SECONDS * min(usable_cores(), 4):
                logger.warning("The machine was busy while its speed was measured. Delete %s to measure again.", path)
        return Speed.read(path).flops


def _probe(side: int) -> float:
    matrix, fastest = tf.ones([side, side]), math.inf
    tf.matmul(matrix, matrix)
    end = time.perf_counter() + _PROBE_SECONDS
    # The fastest of many short tries is the one that other programs disturbed least.
    while (started := time.perf_counter()) < end:
        tf.matmul(matrix, matrix)[0, 0].numpy()
        fastest = min(fastest, time.perf_counter() - started)
    return 2 * side**3 / fastest
