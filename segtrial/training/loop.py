"""The one training loop."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from threadpoolctl import threadpool_limits

from segtrial.data.labels import LabelEncoding
from segtrial.errors import SegtrialError
from segtrial.settings import Settings
from segtrial.system import time_limit
from segtrial.training.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from segtrial.training.descent import Descent
from segtrial.training.patches import Patches
from segtrial.training.patches.scouting import Scout
from segtrial.training.pseudo_labels import pseudo_label_metrics
from segtrial.training.records import Epoch, PseudoLabels, Sightings

_MASK = "pseudo_label/{}"
_WARM_UP_STEPS = 50
_LEAST_STEPS_A_MINUTE = 300
"""The warm-up takes at most a tenth of a run. For a budget of minutes, this estimates the run's steps."""


class Listener:
    """Follows a training. This one does nothing; a subclass may show progress, or log."""

    def on_step(self, progress: float) -> None:
        """Called after each step, with the fraction of the run that is done."""

    def on_epoch(self, epoch: Epoch) -> None:
        """Called once the epoch is safe in the checkpoint, and again for it when a run resumes."""


class Feed(Protocol):
    """What the loop learns from: patches, or a registration's pairs."""

    settings: Settings

    @property
    def labels(self) -> LabelEncoding: ...
    def samples_a_step(self, masks: PseudoLabels) -> int: ...
    def dataset(self, first_step: int, sightings: Sightings, masks: PseudoLabels) -> Iterable[Sequence[tuple]]: ...


@dataclass(frozen=True)
class Schedule:
    """A warm-up and a cosine decay, fitted to a budget of steps or of minutes."""

    settings: Settings

    def progress(self, step: int, seconds: float) -> float:
        if self.settings.steps:
            return step / self.settings.steps
        assert self.settings.minutes is not None
        return seconds / (60 * self.settings.minutes)

    def learning_rate(self, step: int, progress: float) -> float:
        steps = self.settings.steps or _LEAST_STEPS_A_MINUTE * (self.settings.minutes or math.inf)
        warm_up = min(_WARM_UP_STEPS, steps / 10)
        decay = (1 + math.cos(math.pi * progress)) / 2
        return self.settings.learning_rate * min(1.0, (step + 1) / warm_up) * decay


# NumPy's idle BLAS threads spin, which takes cores from TensorFlow.
@threadpool_limits.wrap(limits=1, user_api="blas")
def fit(
    learner: Descent,
    patches: Feed,
    checkpoint_path: Path,
    listener: Listener,
    validate: Callable[[int], float | None] = lambda epoch: None,
    validation_cases: int = 0,
) -> Checkpoint:
    """Train until the budget is spent, from the checkpoint if there is one.

    `validate` gets each epoch's number and may return a Dice over that many cases. Its time is outside the budget.
    """
    settings, done, masks = patches.settings, Checkpoint(), PseudoLabels()
    if checkpoint_path.exists():
        done, state = read_checkpoint(checkpoint_path)
        masks = {index: state.pop(_MASK.format(index)) for index in done.sightings if _MASK.format(index) in state}
        learner.restore(state)
        for epoch in done.epochs:
            listener.on_epoch(epoch)
    schedule, scout = Schedule(settings), Scout(patches, learner.teacher) if isinstance(patches, Patches) else None
    stream = iter(patches.dataset(done.step, done.sightings, masks))
    step, progress = done.step, schedule.progress(done.step, done.train_seconds)
    started = time.perf_counter()
    while progress < 1:
        totals: Counter[str] = Counter()
        tallied: Counter[str] = Counter()
        patches_a_step = patches.samples_a_step(masks)
        waiting, saving = 0.0, time.perf_counter() - started
        while True:
            asked = time.perf_counter()
            groups = next(stream)
            waiting += time.perf_counter() - asked
            rate = schedule.learning_rate(step, progress)
            losses, tallies = learner.step(groups, progress, rate)
            step += 1
            _require_finite(losses, step, rate)
            totals.update({**losses, "total": sum(losses.values())})
            tallied.update(tallies)
            before, progress = progress, schedule.progress(step, done.train_seconds + time.perf_counter() - started)
            listener.on_step(min(progress, 1.0))
            whole = step % settings.epoch_steps == 0 or (scout and scout.first_masks_due(before, progress))
            if whole or progress >= 1 or time_limit.near.is_set():
                break
        sightings, masks = scout(done.sightings, masks, progress) if scout and whole else (done.sightings, masks)
        if sightings is not done.sightings:
            # Groups that were drawn ahead knew only the old sightings, and a resumed run would not repeat them.
            stream = iter(patches.dataset(step, sightings, masks))
        seconds, steps = time.perf_counter() - started, step - done.step
        metrics = {f"loss/{name}": total / steps for name, total in totals.items()} | {
            "learning_rate": rate,
            "epoch/seconds": seconds,
            "epoch/patches_per_second": steps * patches_a_step / seconds,
            "epoch/input_wait_seconds": waiting,
            "epoch/logging_seconds": saving,
            **pseudo_label_metrics(tallied, steps, patches.labels),
        }
        paused = time.perf_counter()
        if not time_limit.near.is_set() and (dice := validate(len(done.epochs) + 1)) is not None:
            metrics |= {"validation/dice": dice, "validation/seconds": time.perf_counter() - paused}
            metrics["validation/cases"] = validation_cases
        started = time.perf_counter()
        epoch = Epoch(step=step, ended=time.time(), metrics=metrics)
        done = Checkpoint(epochs=(*done.epochs, epoch), train_seconds=done.train_seconds + seconds, sightings=sightings)
        named_masks = {_MASK.format(index): mask for index, mask in masks.items()}
        write_checkpoint(checkpoint_path, done, learner.state() | named_masks)
        listener.on_epoch(epoch)
        progress = schedule.progress(step, done.train_seconds)
        if time_limit.near.is_set():
            raise time_limit.TimeLimit
    return done


def _require_finite(losses: dict[str, float], step: int, rate: float) -> None:
    for name, loss in losses.items():
        if not math.isfinite(loss):
            raise SegtrialError(
                f"The {name} loss became {loss} at step {step}, at a learning rate of {rate:.3g}, so training "
                "stopped. Lower learning_rate or unlabelled_weight, and look at the intensities with "
                "`segtrial check`."
            )
