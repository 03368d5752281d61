"""Resample whatever the cache lacks, and log what the run is about to do."""

import logging

from segtrial.orchestration.runs import OpenRun
from segtrial.orchestration.stage import progress, uncached_task
from segtrial.text import by
from segtrial.tracking.params import log_preparation
from segtrial.training.recipe import case_counts
from segtrial.training.records import PreparedRun

logger = logging.getLogger(__name__)


@uncached_task
def prepare(run: OpenRun) -> PreparedRun:
    settings, plan = run.spec.settings, run.plan
    if run.spec.variant:
        run.log.tags({"segtrial.variant": run.spec.variant})
    with progress("Preparing") as update:
        prepared = run.prepare(update)
    log_preparation(run.log, prepared)
    counts = ", ".join(f"{count} {part}" for part, count in case_counts(run.data.split, settings).items() if count)
    spacing, patch = by(plan.resampling.spacing), by(plan.patch)
    logger.info("Plan: %s mm, %d patches of %s a step; %s.", spacing, plan.batch, patch, counts)
    if locator := prepared.recipe.card.locator:
        coarse = by(locator.plan.resampling.spacing)
        logger.info("That is inside a box of %s mm, which a locator at %s mm places.", by(plan.box_mm or ()), coarse)
    return prepared
