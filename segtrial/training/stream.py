"""What a training learns from, and the stream that draws each step's input while earlier steps run."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from segtrial.networks.runtime import tf
from segtrial.system.machine import usable_cores
from segtrial.training.records import TeacherFindings

_STEPS_AHEAD = 2


class Stream:
    """An endless iterator over `draw(first_step)`, `draw(first_step + 1)`, and so on, as tensors.

    Args:
        draw: Gives NumPy arrays in nested tuples. From step to step, only the arrays' first sides may differ, and
            only where `variable_length_fields` says so.
        device: Where the tensors are copied ahead of time, so that a step need not wait for the copy.
        variable_length_fields: The names of the fields whose length varies.
    """

    def __init__(
        self,
        draw: Callable[[int], tuple],
        first_step: int,
        device: str | None = None,
        variable_length_fields: tuple[str, ...] = (),
    ) -> None:
        example = draw(first_step)
        specs = tf.nest.flatten(_specs(example, variable_length_fields))
        # The reader must not refer to `self`, or the stream and its threads would never be freed.
        drawn_at: dict[int, float] = {}

        def arrays(step: np.int64) -> list[np.ndarray]:
            flat = tf.nest.flatten(draw(int(step)))
            drawn_at[int(step)] = time.perf_counter()
            return flat

        def read(step: tf.Tensor) -> tuple:
            tensors = tf.numpy_function(arrays, [step], [spec.dtype for spec in specs], stateful=False)
            shaped = [tf.ensure_shape(tensor, spec.shape) for tensor, spec in zip(tensors, specs, strict=True)]
            return tf.nest.pack_sequence_as(example, shaped)

        steps = tf.data.Dataset.range(first_step, 2**62)
        steps = _untuned(steps.map(read, num_parallel_calls=max(2, usable_cores() // 2), deterministic=True))
        if device:
            # This starts a new pipeline on the device, which does not inherit the options.
            self.dataset = _untuned(steps.apply(tf.data.experimental.prefetch_to_device(device, _STEPS_AHEAD)))
        else:
            self.dataset = steps.prefetch(_STEPS_AHEAD)
        self._steps, self._step, self._drawn_at = iter(self.dataset), first_step, drawn_at
        self.waited = 0.0
        """How many seconds the last step waited for its input to be drawn."""

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> Any:
        asked = time.perf_counter()
        tensors = next(self._steps)
        # Not the time that `next` took: when the host is ahead of a GPU, that is spent waiting for the GPU.
        self.waited = max(0.0, self._drawn_at.pop(self._step) - asked)
        self._step += 1
        return tensors


def _specs(example: Any, variable_length_fields: tuple[str, ...], name: str = "") -> list:
    if isinstance(example, tuple):
        names = getattr(example, "_fields", [name] * len(example))
        return [_specs(part, variable_length_fields, field) for field, part in zip(names, example, strict=True)]
    return [
        tf.TensorSpec((None, *example.shape[1:]) if name in variable_length_fields else example.shape, example.dtype)
    ]


def _untuned(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Nothing here needs tuning, and closing an iterator may wait a minute for the tuner's thread to wake."""
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)


class Feed(ABC):
    """What the loop learns from: patches, or a registration's pairs."""

    variable_length_fields: tuple[str, ...] = ()
    """The fields of what `draw` gives whose length varies."""

    @abstractmethod
    def draw(self, index: int, guidance: TeacherFindings) -> tuple:
        """The host's part of the run's `index`th batch, as NumPy arrays. It is called from other threads."""

    def finish(self, drawn: Sequence[Any]) -> Sequence[tuple]:
        """The devices' part of one step's batches."""
        return drawn

    @abstractmethod
    def samples_per_batch(self, guidance: TeacherFindings) -> int: ...
