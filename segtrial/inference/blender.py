"""Normalise voxels, run one network's scan windows over them and blend those, with NumPy or on a GPU."""

import copy
import logging
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from segtrial.data.intensity import Intensity, background, normalise
from segtrial.data.labels import Rule
from segtrial.errors import InputError
from segtrial.inference.shortcuts import near_foreground, not_air
from segtrial.inference.windows import Output, WindowGrid, blend, flip_averaged
from segtrial.models.card import ModelCard
from segtrial.models.predictors import DevicePredictor, Predictor
from segtrial.planning.architecture import require_multiple
from segtrial.settings import Window
from segtrial.text import format_size

logger = logging.getLogger(__name__)


class Blender:
    """One stage's predictor on volumes of any size. It knows nothing of boxes or of the scan's original grid.

    Its methods take raw (x, y, z, channels) voxels on the model's grid. `own` describes the whole scan's intensities,
    since the voxels may be only a part of it.
    """

    def __init__(self, card: ModelCard, predictor: Predictor, window: Window) -> None:
        self.card, self.predictor = card, predictor
        self.roi = window.roi or card.plan.patch
        require_multiple("window", self.roi, card.plan.network.multiple)
        flip_axes = sorted({"xyz".index(axis) for axis in card.flips}) if window.flip_average else []
        if window.flip_average:
            require_flips(card.flips)
            self.predictor = flip_averaged(predictor, flip_axes)
        self.device = None
        """What runs and blends the windows on a GPU, if one is used."""
        if isinstance(predictor, DevicePredictor):
            # Imported here, so that an ONNX file predicts without TensorFlow.
            from segtrial.inference.device import DeviceWindows

            self.device = DeviceWindows(predictor.logits, card.labels.classes, flip_axes)

    def slabs(self, voxels: np.ndarray, own: Sequence[Intensity], window: Window) -> Iterator[np.ndarray]:
        """The (x, y, z, classes) probabilities, a few z at a time, or all at once from a GPU."""
        if self.device and (results := self.on_device(voxels, own, window, [Output(same_grid(voxels.shape))])):
            return iter(results)
        return self.on_host(voxels, own, window)

    def voxelwise(self, rule: Rule, voxels: np.ndarray, own: Sequence[Intensity], window: Window) -> np.ndarray:
        """The (x, y, z) result of a rule that turns each voxel's probabilities into one value."""
        if self.device and (results := self.on_device(voxels, own, window, [Output(same_grid(voxels.shape), rule)])):
            return results[0]
        return np.concatenate([rule(slab, np) for slab in self.on_host(voxels, own, window)], axis=2)

    def on_host(self, voxels: np.ndarray, own: Sequence[Intensity], window: Window) -> Iterator[np.ndarray]:
        """The (x, y, z, classes) probabilities, blended by NumPy, a few z at a time."""
        grid, chosen = self._windows(voxels, own, window)
        if window.coarse_pass:
            chosen = near_foreground(grid, self.predictor, window.batch, chosen, window.skip_air)
        return blend(grid, self.predictor, window.batch, chosen)

    def on_device(
        self, voxels: np.ndarray, own: Sequence[Intensity], window: Window, outputs: Sequence[Output]
    ) -> list[np.ndarray] | None:
        """An array for each output. None if no GPU is used, or the voxels do not fit it."""
        if self.device is None:
            return None
        grid, chosen = self._windows(voxels, own, window)
        if (results := self.device.run(grid, window, chosen, outputs)) is None:
            logger.warning(
                "Blending %s voxels with %d classes does not fit the GPU's memory, so the CPU does it, more slowly.",
                format_size(voxels.shape[:3]),
                self.card.labels.classes,
            )
        return results

    def without_device(self) -> Self:
        plain = copy.copy(self)
        plain.device = None
        return plain

    def _windows(self, voxels: np.ndarray, own: Sequence[Intensity], window: Window) -> tuple[WindowGrid, np.ndarray]:
        """The windows over the normalised voxels, and which of them are not skipped as air."""
        normalisation = self.card.normalisation
        padding = normalise(background(own), own, normalisation)
        grid = WindowGrid(normalise(voxels, own, normalisation), self.roi, window.overlap, padding)
        return grid, not_air(grid) if window.skip_air else np.ones(grid.shape, bool)


def require_flips(flips: Sequence[str]) -> None:
    if not flips:
        raise InputError(
            "Flip averaging needs a model that was trained with flips. "
            "Train with augment.flips=[x] (or y, z), or leave flip averaging off."
        )


def same_grid(shape: Sequence[int]) -> list[np.ndarray]:
    """The matrices of an `Output` that is not resampled."""
    return [np.eye(side, dtype=np.float32) for side in shape[:3]]
