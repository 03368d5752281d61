"""The saved model: `model.json`, with all that prediction needs to know, and `weights.npz`. It holds no code."""

import hashlib
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import numpy as np

from segtrial.config import Window
from segtrial.data.arrays import in_order, read_arrays
from segtrial.data.intensity import Normalisation
from segtrial.data.labels import Labels
from segtrial.data.plan import Plan
from segtrial.errors import FileError
from segtrial.workspace import Stored, atomic_write, digest

Range = tuple[float, float]


class ModelCard(Stored):
    plan: Plan
    labels: Labels
    normalisation: Normalisation
    window: Window
    flips: tuple[Literal["x", "y", "z"], ...]
    """The axes that training mirrored."""
    keep_largest: tuple[int, ...]
    """Mask values of which only the main cluster is kept."""
    usual_spacing: tuple[float, ...]
    """The training scans' median in mm, which a bare array is taken to have."""
    spacing_range: tuple[Range, ...]
    """Least and greatest voxel size in mm of the training scans: on their finest axis to their coarsest.

    Empty, like the next two, for a model that segtrial did not train.
    """
    contrast_range: tuple[Range, ...]
    """For each channel, the least and greatest spread of intensities among the training scans."""
    trained_on: tuple[str, ...]
    """Voxel hashes of the scans that this model and its ancestors learned from, and hashes of their subjects."""

    def caveats(self) -> list[str]:
        """What a reader of this model's scores should know."""
        return (
            [] if self.trained_on else ["This model does not say what it learned from. It may have seen these cases."]
        )


@dataclass(frozen=True)
class SavedModel:
    card: ModelCard
    weights: list[np.ndarray]

    def digest(self) -> str:
        return digest(self.card, [hashlib.sha256(weight.tobytes()).hexdigest() for weight in self.weights])

    def write(self, folder: Path) -> None:
        with atomic_write(folder / "weights.npz") as file:
            np.savez(file, *self.weights)
        self.card.write(folder / "model.json")

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read a model folder, or the MLflow model that wraps one."""
        folder = folder / "data" / "model" if (folder / "MLmodel").exists() else folder
        if not (folder / "model.json").is_file():
            raise FileError(
                folder, "is not a segtrial model. Give an exported folder, a URI, or a .keras or .onnx file."
            )
        card = ModelCard.read(folder / "model.json")
        try:
            return cls(card, in_order(read_arrays(folder / "weights.npz")))
        except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile) as error:
            raise FileError(folder / "weights.npz", f"cannot be read ({error}). Copy the model again.") from error
