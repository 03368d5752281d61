"""Train a prepared run, from its checkpoint if it has one, and save the averaged weights."""

import logging
from dataclasses import dataclass
from pathlib import Path

from segtrial.inference.model import SavedModel
from segtrial.inference.segmenter import Segmenter
from segtrial.machine import Progress
from segtrial.tasks.stage import progress, stage, uncached_task
from segtrial.tracking.outbox import RunLog
from segtrial.training.checkpoint import Epoch
from segtrial.training.clean_up import choose_clean_up
from segtrial.training.learner import Learner
from segtrial.training.loop import fit
from segtrial.training.patches import Patches
from segtrial.training.recipe import unlabelled_pool
from segtrial.training.run import Run
from segtrial.training.validation import PeriodicValidation, Validator

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Reporter:
    log: RunLog
    update: Progress

    def on_step(self, progress: float) -> None:
        self.update(progress)

    def on_epoch(self, epoch: Epoch) -> None:
        # With the epoch's own time, MLflow knows a repeat after a resumption for the same point.
        self.log.metrics(epoch.metrics, step=epoch.step, when=epoch.ended)


@uncached_task
def train(folder: Path) -> None:
    run = Run(folder)
    with stage(run, "train") as (record, log):
        card, settings, split = record.card, record.settings, record.split
        assert card and settings
        unlabelled = run.prepared(card, unlabelled_pool(split, settings))
        patches = Patches(run.prepared(card, split.labelled), unlabelled, card, settings)
        learner = Learner(card, settings, SavedModel.read(run.ancestor).weights if run.ancestor.exists() else None)
        validator = Validator(Segmenter(card, learner.teacher), run.workspace)
        watch = PeriodicValidation(validator, run.prepared(card, split.validation), settings)
        if run.checkpoint.exists():
            logger.info("Resuming from the last checkpoint.")
        with progress(f"Training {settings.method}") as update:
            done = fit(learner, patches, run.checkpoint, _Reporter(log, update), watch)
        if split.tuning and record.requested.keep_largest is None:
            card = choose_clean_up(card, learner.teacher, run.prepared(card, split.tuning), run.workspace)
        SavedModel(card, learner.teacher.get_weights()).write(run.model)
        run.update(steps=done.step, train_seconds=done.train_seconds)
        log.metrics({"steps": done.step, "train_seconds": done.train_seconds})
        log.tags({"model.keep_largest": list(card.keep_largest)})
        logger.info("Trained %s for %d steps in %.0f seconds.", settings.method, done.step, done.train_seconds)
