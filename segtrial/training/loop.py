"""The one training loop. Between the ends of epochs it reads nothing from the device, so a GPU never runs dry."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Protocol

import numpy as np
from threadpoolctl import threadpool_limits

from segtrial.errors import SegtrialError
from segtrial.networks.runtime import has_gpu
from segtrial.planning.budget import Budget
from segtrial.system import time_limit
from segtrial.training.base_learner import BaseLearner, StepMetrics
from segtrial.training.checkpoint import Checkpoint, CheckpointWriter, read_checkpoint
from segtrial.training.records import Epoch, TeacherFindings
from segtrial.training.stream import Feed, Stream

_WARM_UP_STEPS = 50
_MIN_STEPS_PER_MINUTE = 300
"""The warm-up takes at most a tenth of a run. For a budget of minutes, this estimates the run's steps."""


class Listener:
    """Follows a training. This one does nothing; a subclass may show progress, or log."""

    def on_step(self, progress: float) -> None:
        """Called after each step, with the fraction of the run that is done."""

    def on_epoch(self, epoch: Epoch) -> None:
        """Called once the epoch is safe in a checkpoint, which may be seconds later, and again when a run resumes."""


class SearchHook(Protocol):
    """Looks for foreground in the unlabelled scans between epochs."""

    def first_masks_due(self, before: float, progress: float) -> bool: ...
    def __call__(self, guidance: TeacherFindings, progress: float) -> TeacherFindings: ...


def learning_rate(peak: float, budget: Budget, step: int, progress: float) -> float:
    """A warm-up and a cosine decay."""
    steps = budget.steps or _MIN_STEPS_PER_MINUTE * budget.amount
    warm_up = min(_WARM_UP_STEPS, steps / 10)
    decay = (1 + math.cos(math.pi * progress)) / 2
    return peak * min(1.0, (step + 1) / warm_up) * decay


class _Clock:
    """Training time in seconds. It stands still while the model is validated."""

    def __init__(self, seconds: float) -> None:
        # One tuple, so that the threads that draw batches never see half a change.
        self._state: tuple[float, float | None] = (seconds, time.perf_counter())

    def start(self) -> None:
        self._state = (self.seconds(), time.perf_counter())

    def stop(self) -> None:
        self._state = (self.seconds(), None)

    @contextmanager
    def stopped(self) -> Iterator[None]:
        self.stop()
        yield
        self.start()

    def seconds(self) -> float:
        counted, since = self._state
        return counted if since is None else counted + time.perf_counter() - since


# NumPy's idle BLAS threads spin, which takes cores from TensorFlow.
@threadpool_limits.wrap(limits=1, user_api="blas")
def fit(
    learner: BaseLearner,
    feed: Feed,
    checkpoint_path: Path,
    listener: Listener,
    validate: Callable[[int], float | None] = lambda epoch: None,
    validation_cases: int = 0,
    search: SearchHook | None = None,
) -> Checkpoint:
    """Train until the budget is spent, from the checkpoint if there is one.

    `validate` gets each epoch's number and may return a Dice over that many cases. Its time is outside the budget.
    """
    done, guidance = _resume(learner, checkpoint_path, listener)
    budget, epoch_steps = learner.optimisation.budget, learner.optimisation.request.epoch_steps
    clock, on_gpu = _Clock(done.train_seconds), has_gpu()
    stream = _stream(learner, feed, guidance, done.step, clock)
    step, progress, saving = done.step, budget.progress(done.step, done.train_seconds), 0.0
    first_step_seconds: float | None = None
    with CheckpointWriter(checkpoint_path, listener.on_epoch) as writer:
        while progress < 1:
            figures: list[StepMetrics] = []
            is_first_epoch = first_step_seconds is None
            samples, waiting = learner.groups * feed.samples_per_batch(guidance), 0.0
            for drawn, planned_progress, rate in stream:
                # On a GPU, the first step of an epoch may have to be compiled, which can outlast a short budget.
                with clock.stopped() if on_gpu and not figures else nullcontext():
                    figures.append(learner.step(feed.finish(drawn), planned_progress, rate))
                if first_step_seconds is None:
                    first_step_seconds = clock.seconds() - done.train_seconds
                else:
                    waiting += stream.waited
                step += 1
                before, progress = progress, budget.progress(step, clock.seconds())
                listener.on_step(min(progress, 1.0))
                writer.announce()
                whole = step % epoch_steps == 0 or (search and search.first_masks_due(before, progress))
                if whole or progress >= 1 or time_limit.near.is_set():
                    break
            losses, tallies = learner.read(figures)
            _require_finite(losses, done.step, float(rate))
            if search and whole and (found := search(guidance, progress)) is not guidance:
                # Batches that were drawn ahead followed the old guidance, and a resumed run would not repeat them.
                guidance, stream = found, _stream(learner, feed, found, step, clock)
            clock.stop()
            seconds = clock.seconds() - done.train_seconds
            start_up = _start_up(first_step_seconds or 0.0, seconds, len(figures)) if is_first_epoch else 0.0
            seconds -= start_up
            metrics = {f"loss/{name}": float(values.mean()) for name, values in losses.items()} | {
                "learning_rate": float(rate),
                "epoch/seconds": seconds,
                "epoch/start_up_seconds": start_up,
                "epoch/patches_per_second": len(figures) * samples / seconds,
                "epoch/input_wait_seconds": waiting,
                "epoch/logging_seconds": saving,
                **learner.tally_metrics(tallies),
            }
            paused = time.perf_counter()
            if not time_limit.near.is_set() and (dice := validate(len(done.epochs) + 1)) is not None:
                metrics |= {"validation/dice": dice, "validation/seconds": time.perf_counter() - paused}
                metrics["validation/cases"] = validation_cases
            epochs = (*done.epochs, Epoch(step=step, ended=time.time(), metrics=metrics))
            done = Checkpoint(epochs=epochs, train_seconds=clock.seconds(), sightings=guidance.points)
            clock.start()
            writer.offer(done, learner.snapshot() | guidance.named_masks())
            saving, progress = clock.seconds() - done.train_seconds, budget.progress(step, done.train_seconds)
            if time_limit.near.is_set():
                break
    if time_limit.near.is_set():
        raise time_limit.TimeLimit
    return done


def _start_up(first_step_seconds: float, epoch_seconds: float, steps: int) -> float:
    """How much longer than the epoch's other steps the first one took, which was traced and compiled."""
    return max(0.0, first_step_seconds - (epoch_seconds - first_step_seconds) / (steps - 1)) if steps > 1 else 0.0


def _resume(learner: BaseLearner, path: Path, listener: Listener) -> tuple[Checkpoint, TeacherFindings]:
    if not path.exists():
        return Checkpoint(), TeacherFindings()
    done, arrays = read_checkpoint(path)
    guidance = TeacherFindings.taken_from(done.sightings, arrays)
    learner.restore(arrays)
    for epoch in done.epochs:
        listener.on_epoch(epoch)
    return done, guidance


def _stream(learner: BaseLearner, feed: Feed, guidance: TeacherFindings, first: int, clock: _Clock) -> Stream:
    """Each step's batches, progress and learning rate.

    The two numbers travel with the batches, since copying them to a GPU at the step itself would wait for the step
    before. With a budget of minutes, they are therefore a few steps old.
    """
    groups, budget, peak = learner.groups, learner.optimisation.budget, learner.optimisation.request.learning_rate

    def draw(step: int) -> tuple:
        progress = min(1.0, budget.progress(step, clock.seconds()))
        batches = tuple(feed.draw(step * groups + group, guidance) for group in range(groups))
        return (
            batches,
            np.array(progress, np.float32),
            np.array(learning_rate(peak, budget, step, progress), np.float32),
        )

    return Stream(draw, first, learner.input_device, feed.variable_length_fields)


def _require_finite(losses: dict[str, np.ndarray], first_step: int, rate: float) -> None:
    """Stop the training if a loss is NaN or infinite. `losses` has a value for each step of an epoch."""
    if len(bad := np.flatnonzero(~np.isfinite(losses["total"]))):
        name = next(name for name, values in losses.items() if not np.isfinite(values[bad[0]]))
        raise SegtrialError(
            f"The {name} loss became {losses[name][bad[0]]} at step {first_step + bad[0] + 1}, with the learning rate "
            f"near {rate:.3g}, so training stopped. Lower learning_rate or unlabelled_weight, and look at the "
            "intensities with `segtrial check`."
        )
