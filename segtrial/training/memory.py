"""Make sure that a plan fits a GPU's memory, by trying a step of it before the run begins."""

import logging
import math
from collections.abc import Callable
from typing import Any

from segtrial.data.labels import LabelEncoding
from segtrial.models.card import ModelCard, Stage
from segtrial.networks.devices import resident_scan_bytes, step_memory_bytes
from segtrial.networks.runtime import has_gpu, tf
from segtrial.planning.architecture import training_bytes
from segtrial.planning.plan import Plan
from segtrial.settings import Window
from segtrial.system.processes import in_own_process
from segtrial.text import format_size
from segtrial.training.base_learner import OutOfMemory
from segtrial.training.learner import Learner
from segtrial.training.methods import find_method
from segtrial.training.patches.group import VIEWS, Group
from segtrial.training.records import Optimisation, Recipe

logger = logging.getLogger(__name__)

_MOST_DEMANDING = "mixmatch"
"""The built-in method that needs the most memory. All get the plan that fits it, so that they compare fairly."""
_SURELY_FITS = 1 / 3
"""A plan that is estimated at under this fraction of the memory is not tried, since compiling a step takes long."""
_BYTES_PER_SCORE, _MUCH_HELD = 60, 2**30
"""A step holds about fifteen float32 tensors with a value for each voxel and class."""
_SHRINKING, _LEAST_BYTES = 0.6, 2**24


def plan_that_fits(
    plan_within: Callable[[float], Plan], optimisation: Optimisation, method: str, labels: LabelEncoding, channels: int
) -> Plan:
    """The largest plan whose first steps do not run out of memory. `plan_within` plans for a number of bytes."""
    plan = plan_within(memory := step_memory_bytes())
    built_in = find_method(method).built_in
    estimated = built_in and plan.network.abilities.planned_levels
    scores = _BYTES_PER_SCORE * labels.classes * math.prod(plan.patch)
    estimate = plan.batch * (training_bytes(plan.patch, plan.levels) + scores)
    if not has_gpu() or (estimated and estimate < _SURELY_FITS * memory):
        return plan
    tried = _MOST_DEMANDING if built_in else method
    while not _trial(plan, optimisation, tried, labels, channels, int(resident_scan_bytes())):
        failed = plan
        while plan == failed:
            if (memory := _SHRINKING * memory) < _LEAST_BYTES:
                raise OutOfMemory(failed)
            plan = plan_within(memory)
        logger.warning(
            "A step of %d patches of %s ran out of the GPU's memory, so the plan is made smaller: %d of %s, at %s mm.",
            *(
                failed.batch,
                format_size(failed.patch),
                plan.batch,
                format_size(plan.patch),
                format_size(plan.resampling.spacing),
            ),
        )
    return plan


def _trial(*arguments: Any) -> bool:
    """TensorFlow never gives memory back. So `steps_fit` gets a process of its own, unless this one holds much."""
    if tf.config.experimental.get_memory_info("GPU:0")["peak"] > _MUCH_HELD:
        return steps_fit(*arguments)
    return in_own_process(steps_fit, *arguments)


def steps_fit(
    plan: Plan, optimisation: Optimisation, method: str, labels: LabelEncoding, channels: int, scan_bytes: int
) -> bool:
    """Make two steps on blank patches, while the device also holds a checkpoint's state and room for the scans."""
    loss, stage = optimisation.request.loss, Stage(plan=plan, normalisation=(None,) * channels, window=Window())
    recipe = Recipe(**dict(optimisation), method=method, loss=loss, plan=plan, locator=None, ct=(), inputs="")
    card = ModelCard.model_construct(stages=(stage,), labels=labels)
    patches, unlabelled = (plan.batch, *plan.patch), (plan.batch if find_method(method).unlabelled else 0, *plan.patch)
    try:
        held = [tf.zeros([scan_bytes // 4])]
        group = Group(
            images=tf.zeros([*patches, channels]),
            classes=tf.zeros(patches, tf.uint8),
            views=tf.zeros([VIEWS, *unlabelled, channels]),
            lookup=tf.zeros(unlabelled, tf.int64),
            draws=tf.zeros([2 * plan.batch, 3]),
            pseudo_labels=tf.zeros(unlabelled, tf.uint8),
        )
        learner = Learner(card, recipe)
        for _ in range(2):
            learner.read([learner.step([group] * recipe.groups, 0.5, 0.0)])
            held.append(learner.snapshot())
    except (OutOfMemory, tf.errors.ResourceExhaustedError):
        return False
    return True
