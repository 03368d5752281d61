"""Train a prepared run, from its checkpoint if it has one, and save the averaged weights."""

import logging
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from segtrial.inference.model import SavedModel
from segtrial.inference.predictor import as_predictor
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
from segtrial.training.tracing import tracing
from segtrial.training.validation import PeriodicValidation, Validator

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Reporter:
    log: RunLog
    update: Progress
    after_step: Callable[[], None]

    def on_step(self, progress: float) -> None:
        self.update(progress)
        self.after_step()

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
        validator = Validator(Segmenter(card, as_predictor(learner.teacher)), run.workspace)
        watch = PeriodicValidation(validator, run.prepared(card, split.validation), settings)
        if run.checkpoint.exists():
            logger.info("Resuming from the last checkpoint.")
        with progress(f"Training {settings.method}") as update, tracing(trace := folder / "profile") as after_step:
            reporter = _Reporter(log, update, after_step if settings.profile else lambda: None)
            done = fit(learner, patches, run.checkpoint, reporter, watch)
        if trace.exists():
            log.files({str(path.relative_to(folder)): path.read_bytes() for path in trace.rglob("*.pb")})
            shutil.rmtree(trace)
        if split.tuning and record.requested.keep_largest is None:
            card = choose_clean_up(card, learner.teacher, run.prepared(card, split.tuning), run.workspace)
        SavedModel(card, learner.teacher.get_weights()).write(run.model)
        run.update(steps=done.step, train_seconds=done.train_seconds, epochs=done.epochs)
        log.metrics({"steps": done.step, "train_seconds": done.train_seconds})
        log.tags({"model.keep_largest": list(card.keep_largest)})
        logger.info("Trained %s for %d steps in %.0f seconds.", settings.method, done.step, done.train_seconds)
