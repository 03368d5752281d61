"""A TensorFlow trace of a few steps, for TensorBoard's profiler."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from segtrial.networks.runtime import tf

_STEPS = 5


@contextmanager
def tracing(folder: Path) -> Iterator[Callable[[], None]]:
    """Yields a function to call after each step. The first step, which builds the graph, is left out."""
    steps = 0

    def after_step() -> None:
        nonlocal steps
        steps += 1
        if steps == 1:
            tf.profiler.experimental.start(str(folder))
        elif steps == 1 + _STEPS:
            tf.profiler.experimental.stop()

    try:
        yield after_step
    finally:
        if 1 <= steps <= _STEPS:
            tf.profiler.experimental.stop()
