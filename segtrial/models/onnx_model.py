"""A model that segtrial exported as one ONNX file. It predicts without TensorFlow."""

import functools
import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from segtrial.errors import FileError
from segtrial.models.card import ModelCard
from segtrial.models.predictors import Predictor, in_smaller_batches
from segtrial.models.runtimes import Runtime, require_window
from segtrial.settings import Window
from segtrial.storage.records import file_hash

CARD_KEY = "segtrial"
"""The key in the file's metadata under which it holds what model.json does."""
SOURCE_KEY = "segtrial.source"
"""The key for the hash of the exported model's weights, and then that of the file as it was written."""
UNSEALED = "?" * 64
"""What stands in the file for its own hash while that is computed."""
LOCATE = "locate"
"""The optional input of a two-stage file. If it is true, the locator runs in place of the last stage."""


@dataclass(frozen=True)
class OnnxModel:
    path: Path
    card: ModelCard
    network: Runtime

    @classmethod
    def read(cls, path: Path, network: Runtime) -> Self:
        card = ModelCard.loads(network.metadata[CARD_KEY], path)
        if network.shape[4] != card.channels:
            raise FileError(path, "has a network that does not fit its metadata. Export the model again.")
        return cls(path, card, network)

    @property
    def fixed_roi(self) -> tuple[int, ...] | None:
        """A plug-in's network is converted for one size of window."""
        return None if self.card.plan.network.abilities.any_window else self.card.window.roi or self.card.plan.patch

    @property
    def locator(self) -> Self | None:
        """The first of two stages, as a model of its own."""
        if self.card.locator is None:
            return None
        run = functools.partial(self.network.run, **{LOCATE: np.array(True)})
        return type(self)(self.path, self.card.locator, replace(self.network, run=run))

    def content(self) -> str:
        """The hash of the model that was exported, unless the file was changed since, or does not name it."""
        source, _, seal = self.network.metadata.get(SOURCE_KEY, "").partition(" ")
        if (
            seal
            and hashlib.sha256(self.path.read_bytes().replace(seal.encode(), UNSEALED.encode())).hexdigest() == seal
        ):
            return source
        return file_hash(self.path)[:20]

    def predictor(self, window: Window) -> Predictor:
        require_window(self.path, window, self.fixed_roi)
        return in_smaller_batches(self.network.run, self.network.memory_errors)
