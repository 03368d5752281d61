"""The saved model: `model.json`, with all that prediction needs to know, and `weights.npz`. It holds no code."""

import hashlib
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from segtrial.data.arrays import read_arrays
from segtrial.errors import FileError
from segtrial.models import format_1
from segtrial.models.card import ModelCard
from segtrial.storage.records import atomic_write, digest

REGISTRATION_CARD = "registration.json"
"""What a registration model has in place of model.json."""
_LOCATOR = "@locator/"
"""What the names of a locator's weights begin with."""
_MEMBER = "@member{}/"
"""The same for one network of an ensemble. In a locator's, it follows `_LOCATOR`."""


@dataclass(frozen=True)
class SavedModel:
    card: ModelCard
    weights: dict[str, np.ndarray]

    @classmethod
    def of_stages(cls, card: ModelCard, last: dict[str, np.ndarray], locator: "SavedModel | None") -> Self:
        first = locator.weights if locator else {}
        return cls(card, last | {_LOCATOR + name: weight for name, weight in first.items()})

    @classmethod
    def of_members(cls, card: ModelCard, members: Sequence["SavedModel"]) -> Self:
        weights = {}
        for index, member in enumerate(members):
            for name, weight in member.weights.items():
                stage = _LOCATOR if name.startswith(_LOCATOR) else ""
                weights[stage + _MEMBER.format(index) + name.removeprefix(stage)] = weight
        return cls(card, weights)

    def members(self) -> list[Self]:
        """Each network of an ensemble as a model of its own, with all its stages. Any other model is its own."""
        return [self._member(index) for index in range(len(self.card.stages[-1].members))] or [self]

    def _member(self, index: int) -> Self:
        stages = []
        for stage in self.card.stages:
            # The sample is the first member's, which is enough to tell that a plug-in has changed.
            network = stage.plan.network.model_copy(update={"sample_logits": ()} if index else {})
            own = {"plan": stage.plan.model_copy(update={"network": network}), "normalisation": stage.members[index]}
            stages.append(stage.model_copy(update=own | {"members": ()}))
        mark = _MEMBER.format(index)
        weights = {name.replace(mark, "", 1): weight for name, weight in self.weights.items() if mark in name}
        return type(self)(self.card.model_copy(update={"stages": tuple(stages)}), weights)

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
        write_weights(folder, self.weights)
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
        return cls(ModelCard.read(folder / "model.json"), read_weights(folder))


def write_weights(folder: Path, weights: dict[str, np.ndarray]) -> None:
    with atomic_write(folder / "weights.npz") as file:
        np.savez(file, allow_pickle=False, **weights)


def read_weights(folder: Path) -> dict[str, np.ndarray]:
    """The weights in a model's folder, by name."""
    try:
        weights = read_arrays(folder / "weights.npz")
        if format_1.is_positional(weights):
            return format_1.by_name(weights, format_1.weight_names(len(weights)))
        return weights
    except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile) as error:
        raise FileError(folder / "weights.npz", f"cannot be read ({error}). Copy the model again.") from error


def weights_digest(weights: dict[str, np.ndarray]) -> str:
    return digest({name: hashlib.sha256(weight.tobytes()).hexdigest() for name, weight in weights.items()})


def inner_folder(folder: Path) -> Path:
    """The model's own folder, if `folder` is the MLflow model that wraps it."""
    return folder / "data" / "model" if (folder / "MLmodel").exists() else folder
