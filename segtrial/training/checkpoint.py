"""One file that holds all a run needs to go on."""

import math
import os
import time
import zipfile
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from segtrial.data.arrays import read_arrays
from segtrial.errors import FileError
from segtrial.models import format_1
from segtrial.storage.records import Stored, atomic_write, same_values
from segtrial.training.records import Epoch, FoundPoints

_LEAST_SECONDS, _MAX_WRITING_FRACTION = 5.0, 0.05
"""The shortest time between checkpoints, and the largest fraction of the time that writing them may take."""


class Checkpoint(Stored):
    VERSION = 2
    MIGRATIONS = {1: same_values}
    """Only the arrays beside this record changed: format 1 had them by position."""

    epochs: tuple[Epoch, ...] = ()
    train_seconds: float = 0.0
    sightings: FoundPoints = {}

    @property
    def step(self) -> int:
        return self.epochs[-1].step if self.epochs else 0


class CheckpointWriter:
    """Writes an epoch's checkpoint in another thread if one is due, and the last epoch's however training ends.

    `on_saved` is told of each new epoch once a checkpoint holds it, so nothing is logged that a resumed run repeats.
    """

    def __init__(self, path: Path, on_saved: Callable[[Epoch], None]) -> None:
        self._path, self._on_saved = path, on_saved
        self._thread, self._due = ThreadPoolExecutor(1, "checkpoint"), 0.0
        self._unsaved: tuple[Checkpoint, Mapping[str, ArrayLike], list[Epoch]] | None = None
        self._writing: Future[list[Epoch]] | None = None

    def __enter__(self) -> Self:
        return self

    def offer(self, checkpoint: Checkpoint, state: Mapping[str, ArrayLike]) -> None:
        """Call this at each epoch's end. `state` must not change afterwards, and may lie on a GPU."""
        earlier = self._unsaved[2] if self._unsaved else []
        self._unsaved = (checkpoint, state, [*earlier, checkpoint.epochs[-1]])
        self.announce()
        if not self._writing and time.monotonic() >= self._due:
            self._start()

    def announce(self, wait: bool = False) -> None:
        """If a checkpoint has been written, pass its epochs on, or raise the error that writing it met."""
        if (writing := self._writing) and (wait or writing.done()):
            self._writing = None
            for epoch in writing.result():
                self._on_saved(epoch)

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        # An error that ended the training is the one to show, even if it also prevents the checkpoint.
        with self._thread, suppress(*[Exception] if error else []):
            self.announce(wait=True)
            self._start()
            self.announce(wait=True)

    def _start(self) -> None:
        if self._unsaved:
            self._writing, self._unsaved = self._thread.submit(self._write, *self._unsaved), None

    def _write(self, checkpoint: Checkpoint, state: Mapping[str, ArrayLike], epochs: list[Epoch]) -> list[Epoch]:
        started = time.monotonic()
        write_checkpoint(self._path, checkpoint, {name: np.asarray(value) for name, value in state.items()})
        self._due = started + max(_LEAST_SECONDS, (time.monotonic() - started) / _MAX_WRITING_FRACTION)
        return epochs


def write_checkpoint(path: Path, checkpoint: Checkpoint, state: dict[str, np.ndarray]) -> None:
    with atomic_write(path) as file:
        np.savez(file, allow_pickle=False, **state, record=np.frombuffer(checkpoint.dumps().encode(), np.uint8))
        # On disk before the rename, or a power cut could replace a whole checkpoint with an empty one.
        file.flush()
        os.fsync(file.fileno())


def read_checkpoint(path: Path) -> tuple[Checkpoint, dict[str, np.ndarray]]:
    try:
        stored = read_arrays(path)
        checkpoint = Checkpoint.loads(stored.pop("record").tobytes(), path)
        if format_1.is_positional(stored):
            stored = format_1.by_name(stored, _format_1_names(len(stored)))
        return checkpoint, stored
    except (EOFError, ValueError, KeyError, zipfile.BadZipFile) as error:
        raise FileError(path, f"is damaged ({error}). Delete it to train this run from the start.") from error


def _format_1_names(count: int) -> list[str]:
    """It held four arrays for each weight, and two numbers of the optimiser, or six with float16's loss scale."""
    # A U-Net has 12 weights for each level, less 4. Rounding up passes over the loss scale's numbers.
    levels = math.ceil((count - 2) / 4 / 12)
    weights = format_1.weight_names(12 * levels - 4)
    scaling = ("iteration", "learning_rate", "step_counter", "dynamic_scale") if count > 4 * len(weights) + 2 else ()
    return [
        *(f"{owner}/{name}" for owner in ("student", "teacher") for name in weights),
        *(f"loss_scale/{name}" for name in scaling),
        *("optimiser/iteration", "optimiser/learning_rate"),
        *(f"{moment}/{name}" for name in weights for moment in ("momentum", "velocity")),
    ]
