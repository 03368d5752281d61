"""One file that holds all a run needs to go on."""

import math
import os
import zipfile
from pathlib import Path

import numpy as np

from segtrial.data.arrays import read_arrays
from segtrial.errors import FileError
from segtrial.models import format_1
from segtrial.storage.records import Stored, atomic_write, same_values
from segtrial.training.records import Epoch, Sightings


class Checkpoint(Stored):
    VERSION = 2
    MIGRATIONS = {1: same_values}
    """Only the arrays beside this record changed: format 1 had them by position."""

    epochs: tuple[Epoch, ...] = ()
    train_seconds: float = 0.0
    sightings: Sightings = {}

    @property
    def step(self) -> int:
        return self.epochs[-1].step if self.epochs else 0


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
