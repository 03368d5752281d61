"""The saved model: `model.json`, with all that prediction needs to know, and `weights.npz`. It holds no code."""

import hashlib
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from segtrial.config import Frozen, Window
from segtrial.data.arrays import read_arrays
from segtrial.data.intensity import Normalisation
from segtrial.data.labels import LabelEncoding
from segtrial.errors import FileError, InputError
from segtrial.inference import format_1
from segtrial.planning.plan import Plan
from segtrial.storage import Stored, atomic_write, digest

Range = tuple[float, float]
REGISTRATION_CARD = "registration.json"
"""What a registration model has in place of model.json."""
_LOCATOR = "@locator/"
"""What the names of a locator's weights begin with."""


class Stage(Frozen):
    """One network, with the grid and intensities that it sees and the windows in which it is run."""

    plan: Plan
    normalisation: Normalisation
    window: Window


class Usual(Frozen):
    """What a label or region was like in the training masks."""

    volumes_ml: Range
    """The least and the greatest, where it was present."""
    always: bool
    """It was in every mask."""
    at_edge: bool
    """It often touched the scan's edge."""


class ModelCard(Stored):
    VERSION = 2
    MIGRATIONS = {1: format_1.migrate_card}

    stages: Annotated[tuple[Stage, ...], Field(min_length=1, max_length=2)]
    """The last one draws the mask. One before it is the locator, which places the box in which the last one works."""
    labels: LabelEncoding
    flips: tuple[Literal["x", "y", "z"], ...]
    """The axes that training mirrored."""
    keep_largest: tuple[int, ...]
    """Mask values for which post-processing keeps only the largest cluster."""
    usual_spacing: tuple[float, ...]
    """The training scans' median voxel size in mm. An array that comes without an affine is taken to have it."""
    spacing_range: tuple[Range, ...]
    """The least and greatest voxel size in mm of the training scans, for their finest, middle and coarsest axis.

    Empty, like the next two, for a model that segtrial did not train.
    """
    contrast_range: tuple[Range, ...]
    """For each channel, the least and greatest spread of intensities among the training scans."""
    trained_on: tuple[str, ...]
    """Hashes that mark the cases, and their subjects, that this model and its ancestors learned from."""
    ct: tuple[bool, ...] = ()
    """Which channels of the training scans were CT, however they were normalised. Empty if that is unknown."""
    usual: dict[int, Usual] = {}
    """By the numbers of `labels.scored`. Models of format 1 and of other tools have none."""

    @property
    def plan(self) -> Plan:
        return self.stages[-1].plan

    @property
    def normalisation(self) -> Normalisation:
        return self.stages[-1].normalisation

    @property
    def window(self) -> Window:
        return self.stages[-1].window

    @property
    def channels(self) -> int:
        return len(self.normalisation)

    @property
    def kept_classes(self) -> list[int]:
        """The class indices of `keep_largest`."""
        return [index for index, label in enumerate(self.labels, start=1) if label.value in self.keep_largest]

    @property
    def locator(self) -> Self | None:
        """The first of two stages, as a model of its own."""
        return self.model_copy(update={"stages": self.stages[:1]}) if len(self.stages) > 1 else None

    @model_validator(mode="after")
    def _boxed(self) -> Self:
        if len(self.stages) > 1 and len(self.plan.box_mm or ()) != 3:
            raise ValueError("a second stage needs a box")
        return self

    def with_stage(self, **changes: Any) -> Self:
        """The card with these fields of its last stage changed."""
        return self.model_copy(update={"stages": (*self.stages[:-1], self.stages[-1].model_copy(update=changes))})

    def post_processing(self, keep_largest: Sequence[int]) -> Self:
        """The card with only these mask values' largest clusters kept."""
        values = [label.value for label in self.labels]
        if unknown := sorted(set(keep_largest) - set(values)):
            raise InputError(f"keep_largest names {unknown}, but the model's labels have the values {values}.")
        return self.model_copy(update={"keep_largest": tuple(keep_largest)})

    def caveats(self) -> list[str]:
        """What a reader of this model's scores should know."""
        if self.trained_on:
            return []
        return ["This model does not say what it learned from. It may have seen these cases."]


@dataclass(frozen=True)
class SavedModel:
    card: ModelCard
    weights: dict[str, np.ndarray]

    @classmethod
    def of_stages(cls, card: ModelCard, last: dict[str, np.ndarray], locator: "SavedModel | None") -> Self:
        first = locator.weights if locator else {}
        return cls(card, last | {_LOCATOR + name: weight for name, weight in first.items()})

    @property
    def locator(self) -> Self | None:
        """The first of two stages, as a model of its own."""
        if self.card.locator is None:
            return None
        own = {name.removeprefix(_LOCATOR): w for name, w in self.weights.items() if name.startswith(_LOCATOR)}
        return type(self)(self.card.locator, own)

    @property
    def last_weights(self) -> dict[str, np.ndarray]:
        """Those of the stage that draws the mask."""
        return {name: weight for name, weight in self.weights.items() if not name.startswith(_LOCATOR)}

    def digest(self) -> str:
        return digest(self.card, self.content())

    def content(self) -> str:
        """A hash of the weights. It is what tells models apart, whatever their names, versions or runs."""
        return weights_digest(self.weights)

    def write(self, folder: Path) -> None:
        with atomic_write(folder / "weights.npz") as file:
            np.savez(file, allow_pickle=False, **self.weights)
        self.card.write(folder / "model.json")

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read a model folder, or the MLflow model that wraps one."""
        folder = inner_folder(folder)
        if (folder / REGISTRATION_CARD).is_file():
            raise FileError(
                folder, "is a registration model, which draws no mask. Use it with `segtrial registration`."
            )
        if not (folder / "model.json").is_file():
            raise FileError(
                folder, "is not a segtrial model. Give an exported folder, a URI, or a .keras or .onnx file."
            )
        card = ModelCard.read(folder / "model.json")
        try:
            weights = read_arrays(folder / "weights.npz")
            if format_1.is_positional(weights):
                weights = format_1.by_name(weights, format_1.weight_names(len(weights)))
            return cls(card, weights)
        except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile) as error:
            raise FileError(folder / "weights.npz", f"cannot be read ({error}). Copy the model again.") from error


def weights_digest(weights: dict[str, np.ndarray]) -> str:
    return digest({name: hashlib.sha256(weight.tobytes()).hexdigest() for name, weight in weights.items()})


def inner_folder(folder: Path) -> Path:
    """The model's own folder, if `folder` is the MLflow model that wraps it."""
    return folder / "data" / "model" if (folder / "MLmodel").exists() else folder
