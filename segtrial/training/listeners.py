"""Listeners that stand between the training loop and a run's own listener."""

import logging
import math
import time
from dataclasses import dataclass

from segtrial.data.labels import LabelEncoding
from segtrial.evaluation.suspicions import collapse_warnings_by_label
from segtrial.training.loop import Listener
from segtrial.training.records import Epoch

logger = logging.getLogger(__name__)

_COLLAPSE_CHECK_START = 0.35
"""The fraction of a stage after which the teacher should find every label."""


@dataclass(frozen=True)
class StageListener(Listener):
    """Tells a run's listener of one stage, which lies between two fractions of the run."""

    inner: Listener
    start: float
    end: float
    prefix: str = ""
    """For the names of its metrics."""

    def on_step(self, progress: float) -> None:
        self.inner.on_step(self.start + (self.end - self.start) * progress)

    def on_epoch(self, epoch: Epoch) -> None:
        metrics = {self.prefix + name: value for name, value in epoch.metrics.items()}
        self.inner.on_epoch(epoch.model_copy(update={"metrics": metrics}))


class CollapseWarner(Listener):
    """Warns, once for each label and while the run still goes, when its pseudo-labels vanish or flood the scans."""

    def __init__(self, inner: Listener, labels: LabelEncoding, epoch_steps: int) -> None:
        self.inner, self.epoch_steps, self.progress = inner, epoch_steps, 0.0
        self.learned_at = math.inf
        self.not_warned = {label.value: label.name for label in labels}

    def on_step(self, progress: float) -> None:
        self.progress = progress
        if progress >= _COLLAPSE_CHECK_START:
            self.learned_at = min(self.learned_at, time.time())
        self.inner.on_step(progress)

    def on_epoch(self, epoch: Epoch) -> None:
        self.inner.on_epoch(epoch)
        # The run's own warnings cover its last epoch. One that was cut short has too few patches to judge by.
        if epoch.ended >= self.learned_at and self.progress < 1 and epoch.step % self.epoch_steps == 0:
            for value, doubt in collapse_warnings_by_label(epoch.metrics, self.not_warned).items():
                logger.warning("At step %d: %s", epoch.step, doubt)
                del self.not_warned[value]
