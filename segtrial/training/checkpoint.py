"""One file that holds all a run needs to go on."""

import os
import zipfile
from pathlib import Path

import numpy as np

from segtrial.config import Frozen
from segtrial.data.arrays import in_order, read_arrays
from segtrial.errors import FileError
from segtrial.training.patches import Sightings
from segtrial.workspace import Stored, atomic_write


class Epoch(Frozen):
    step: int
    """Steps done at its end."""
    ended: float
    """Unix time in seconds."""
    metrics: dict[str, float]


class Checkpoint(Stored):
    epochs: tuple[Epoch, ...] = ()
    train_seconds: float = 0.0
    sightings: Sightings = {}  # noqa: RUF012 - pydantic copies defaults

    @property
    def step(self) -> int:
        return self.epochs[-1].step if self.epochs else 0


def write_checkpoint(path: Path, checkpoint: Checkpoint, state: list[np.ndarray]) -> None:
    with atomic_write(path) as file:
        np.savez(file, *state, record=np.frombuffer(checkpoint.dumps().encode(), np.uint8))
        # On disk before the rename, or a power cut could replace a whole checkpoint with an empty one.
        file.flush()
        os.fsync(file.fileno())


def read_checkpoint(path: Path) -> tuple[Checkpoint, list[np.ndarray]]:
    try:
        stored = read_arrays(path)
        checkpoint = Checkpoint.loads(stored.pop("record").tobytes(), path)
        return checkpoint, in_order(stored)
    except (EOFError, ValueError, KeyError, zipfile.BadZipFile) as error:
        raise FileError(path, f"is damaged ({error}). Delete it to train this run from the start.") from error
