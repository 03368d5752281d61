"""A saved registration model: `registration.json` and `weights.npz`. It holds no code."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import numpy as np

from segtrial.data.intensity import Normalisation
from segtrial.errors import FileError
from segtrial.models.saved import REGISTRATION_CARD, inner_folder, read_weights, weights_digest, write_weights
from segtrial.planning.plan import Plan
from segtrial.storage.records import Stored, same_values

_TEMPLATE = "@template"


class RegistrationCard(Stored):
    VERSION = 2
    MIGRATIONS = {1: same_values}

    plan: Plan
    """Its patch is the whole grid, whose axes point right, front and head."""
    normalisation: Normalisation
    align: Literal["centres", "affine"]
    trained_on: tuple[str, ...]
    """As in `ModelCard`."""

    @property
    def spacing(self) -> np.ndarray:
        return np.array(self.plan.resampling.spacing, float)

    @property
    def coarsening(self) -> tuple[int, ...]:
        """By how much the field's grid is coarser than that of the scans."""
        return self.plan.levels[0].stride


@dataclass(frozen=True)
class RegistrationModel:
    card: RegistrationCard
    weights: dict[str, np.ndarray]
    template: np.ndarray | None = None
    """The (x, y, z) volume on the grid to which every scan is fitted, if they are aligned by an affine fit."""

    def content(self) -> str:
        return weights_digest(self.weights)

    def write(self, folder: Path) -> None:
        extra = {} if self.template is None else {_TEMPLATE: self.template}
        write_weights(folder, self.weights | extra)
        self.card.write(folder / REGISTRATION_CARD)

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read a model folder, or the MLflow model that wraps one."""
        folder = inner_folder(folder)
        if (folder / "model.json").is_file():
            raise FileError(
                folder,
                "is a segmentation model, which cannot register scans. Give one from `segtrial registration train`.",
            )
        if not (folder / REGISTRATION_CARD).is_file():
            raise FileError(folder, "is not a registration model. Give its URI, or an exported folder.")
        card, weights = RegistrationCard.read(folder / REGISTRATION_CARD), read_weights(folder)
        template = weights.pop(_TEMPLATE, None)
        return cls(card, weights, template)
