"""A TensorFlow trace of a few steps, for TensorBoard's profiler."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from segtrial.networks.runtime import tf
from segtrial.training.loop import Listener
from segtrial.training.records import Epoch

_STEPS = 5


class _Tracer(Listener):
    def __init__(self, folder: Path, inner: Listener) -> None:
        self.folder, self.inner, self.steps = folder, inner, 0

    def on_step(self, progress: float) -> None:
        self.inner.on_step(progress)
        self.steps += 1
        if self.steps == 1:
            tf.profiler.experimental.start(str(self.folder))
        elif self.steps == 1 + _STEPS:
            tf.profiler.experimental.stop()

    def on_epoch(self, epoch: Epoch) -> None:
        self.inner.on_epoch(epoch)


@contextmanager
def tracing(folder: Path, listener: Listener) -> Iterator[Listener]:
    """A listener that also traces a few steps into `folder`. The first step, which builds the graph, is left out."""
    tracer = _Tracer(folder, listener)
    try:
        yield tracer
    finally:
        if 1 <= tracer.steps <= _STEPS:
            tf.profiler.experimental.stop()
