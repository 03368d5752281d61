"""From a budget and a machine to the cost of a step, and to the plans that follow."""

import math

import numpy as np

from segtrial.data.splits import Split
from segtrial.networks.devices import step_memory_bytes
from segtrial.planning.architecture import training_flops
from segtrial.planning.budget import Budget
from segtrial.planning.plan import BoxSize, Plan, fingerprint, make_plan, training_images
from segtrial.planning.speed import device, measured_speed
from segtrial.settings import Settings
from segtrial.storage.workspace import Workspace

_CPU_MINUTES = 10.0
_GPU_STEPS, _GPU_MINUTES = 25_000, (10.0, 15.0, 20.0, 30.0, 45.0, 60.0, 90.0, 120.0)
"""A GPU's default budget is the shortest of these times that allows this many steps of the largest plan."""
_CONTEXT_FLOPS = {"cpu": 14e9, "gpu": 300e9}
"""The operations that a supervised step may cost however small the budget, so that a patch sees enough."""
_MOST_FLOPS = {"cpu": 250e9, "gpu": 4500e9}
"""On a GPU, that is a step of nnU-Net's size: its widths, on two patches of 128 voxels a side."""
_FLOPS_PER_STEP_SQUARED = {"cpu": 12e6, "gpu": 500e6}
"""A GPU reaches the largest plan at 9,000 steps, which is about what a data centre's card makes in ten minutes."""
_EFFICIENCY = {"cpu": 0.6, "gpu": 0.25}
"""The fraction of a plain matrix product's speed that a training step reaches.

The GPU's is not measured. It is a little below what NVIDIA's published rate for nnU-Net on an A100 implies.
"""
_RUN_SECONDS, _STEP_SECONDS = 25.0, 0.03
"""What a run and a step take besides their arithmetic."""
_LOCATOR_COST = 0.5
"""A step of the locator costs this fraction of the second stage's cheapest."""
_LEAST_FOREGROUND_VOXELS = 300


def choose_budget(request: Settings, workspace: Workspace) -> Budget:
    """The budget that was asked for, or else the default for this machine."""
    if request.steps or request.minutes:
        return Budget(steps=request.steps, minutes=request.minutes)
    return Budget(minutes=_CPU_MINUTES if device() == "cpu" else default_gpu_minutes(measured_speed(workspace)))


def default_gpu_minutes(speed: float) -> float:
    needed = _GPU_STEPS * _MOST_FLOPS["gpu"] / (_EFFICIENCY["gpu"] * speed) / 60
    return next((minutes for minutes in _GPU_MINUTES if minutes >= needed), _GPU_MINUTES[-1])


def plan_run(
    split: Split, fixed: Settings, budget: Budget, workspace: Workspace, box_mm: BoxSize | None, memory_bytes: float
) -> Plan:
    """The plan of the stage that draws the mask, in whole scans or in a box. All methods get the same."""
    if box_mm:
        _, budget = budget.divided()
    flops = step_flops(budget, device(), measured_speed(workspace) if budget.minutes else None)
    return make_plan(training_images(split), fixed, flops, _CONTEXT_FLOPS[device()], box_mm, memory_bytes)


def plan_locator(split: Split, slices_last: bool, foreground_ml: float) -> Plan:
    """The plan of a locator: the smallest U-Net, on as coarse a grid as leaves the foreground visible."""
    images, settings = training_images(split), Settings(slices_last=slices_last)
    flops = _LOCATOR_COST * _CONTEXT_FLOPS[device()]
    plan = make_plan(images, settings, 0, flops, memory_bytes=step_memory_bytes())
    coarsest_mm = (1000 * foreground_ml / _LEAST_FOREGROUND_VOXELS) ** (1 / 3)
    limits = np.maximum(fingerprint(images, settings).spacing_mm, coarsest_mm).round(1)
    spacing = tuple(
        size and min(size, limit) for size, limit in zip(plan.resampling.spacing, limits.tolist(), strict=True)
    )
    if spacing == plan.resampling.spacing:
        return plan
    return make_plan(
        images, settings.model_copy(update={"spacing": spacing}), 0, flops, memory_bytes=step_memory_bytes()
    )


def step_flops(budget: Budget, kind: str, speed: float | None) -> float:
    """The operations that one step may cost. Four times the budget buys twice the steps, each twice as large."""
    slope = _FLOPS_PER_STEP_SQUARED[kind]
    steps = budget.steps or math.sqrt(_EFFICIENCY[kind] * (speed or 0) * 60 * budget.amount / slope)
    # A GPU takes as long over a tiny step as over a small one.
    least = _CONTEXT_FLOPS[kind] if budget.steps and kind == "gpu" else 0
    return min(max(slope * steps, least), _MOST_FLOPS[kind])


def expected_seconds(plan: Plan, channels: int, budget: Budget, method_cost: float, workspace: Workspace) -> float:
    """A rough estimate for a whole run of a comparison, with its start, its validation and its logging."""
    if not budget.steps:
        return _RUN_SECONDS + 60 * budget.amount
    # The cost of a plug-in's network is unknown, so it is taken to be that of the U-Net that it replaces.
    planned = max(step_flops(budget, device(), None), _CONTEXT_FLOPS[device()])
    step = plan.batch * training_flops(plan.patch, plan.levels, channels) if plan.levels else planned
    seconds = _STEP_SECONDS + step / (_EFFICIENCY[device()] * measured_speed(workspace))
    return _RUN_SECONDS + budget.steps * method_cost * seconds
