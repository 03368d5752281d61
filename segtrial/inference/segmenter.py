"""A model at work: from a scan to class scores and a mask."""

from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from segtrial.config import Window
from segtrial.data.architecture import require_divisible
from segtrial.data.cache import model_spacing, resample_scan
from segtrial.data.components import main_cluster
from segtrial.data.facts import ImageFacts
from segtrial.data.intensity import background, describe, normalise
from segtrial.data.scans import Scan
from segtrial.errors import FileError, InputError
from segtrial.inference.model import ModelCard, SavedModel
from segtrial.inference.restore import restore_classes
from segtrial.inference.windows import Predictor, flip_averaged, scan_windows
from segtrial.networks.runtime import tf
from segtrial.networks.unet import UNet
from segtrial.text import by

_FAR_SPACING, _FAR_CONTRAST = 2.0, 10.0


def build_network(card: ModelCard, sliced: bool = True, precision: str = "float32") -> UNet:
    return UNet(card.plan.levels, len(card.normalisation), len(card.labels) + 1, card.plan.norm, sliced, precision)


class Segmenter:
    """A network with its preprocessing, scan windows and clean-up."""

    def __init__(self, card: ModelCard, network: UNet, window: Window | None = None) -> None:
        self.card, self.window = card, window or card.window
        self.roi = self.window.roi or card.plan.patch
        require_divisible("window", self.roi, card.plan.levels)
        traced = tf.function(lambda windows: tf.nn.softmax(network(windows)), autograph=False)
        self.predictor: Predictor = lambda windows: traced(windows).numpy()
        if self.window.flip_average:
            require_flips(card.flips)
            self.predictor = flip_averaged(self.predictor, sorted({"xyz".index(axis) for axis in card.flips}))

    @classmethod
    def load(cls, model: SavedModel, window: Window | None = None) -> Self:
        network = build_network(model.card)
        network.set_weights(model.weights)
        return cls(model.card, network, window)

    def scores(self, voxels: np.ndarray, facts: ImageFacts) -> np.ndarray:
        """Cleaned (x, y, z, classes) probabilities, in RAS order, for raw voxels on the model's grid."""
        axes = self.card.plan.resampling.axes(facts.spacing)
        return self.grid_scores(voxels, facts).transpose(*np.argsort(axes), 3)

    def grid_scores(self, voxels: np.ndarray, facts: ImageFacts) -> np.ndarray:
        """The same in the axis order of `voxels`."""
        own, resampling = describe(voxels), self.card.plan.resampling
        volume = normalise(voxels, own, self.card.normalisation)
        padding = normalise(background(own), own, self.card.normalisation)
        scores = scan_windows(volume, self.predictor, self.roi, self.window.overlap, self.window.batch, padding)
        self._keep_largest(scores, model_spacing(facts, resampling))
        return scores

    def scan_scores(self, scan: Scan, facts: ImageFacts) -> np.ndarray:
        self.require_channels(facts, str(scan.source))
        return self.scores(resample_scan(scan, facts, self.card.plan.resampling), facts)

    def classes(self, voxels: np.ndarray, facts: ImageFacts) -> np.ndarray:
        """The (x, y, z) class map on the scan's original grid, for raw voxels on the model's grid."""
        return restore_classes([self.scores(voxels, facts)], facts.shape)

    def require_channels(self, facts: ImageFacts, file: str) -> None:
        if len(facts.channels) != len(self.card.normalisation):
            raise FileError(
                file,
                f"has {len(facts.channels)} channel(s), but the model takes {len(self.card.normalisation)}. "
                "Give it the channels that it was trained on.",
            )

    def unfamiliar(self, facts: ImageFacts) -> Iterator[str]:
        """Warnings for a scan that is far from all that the model was trained on."""
        advice = "Check the mask with care."
        least, most = np.transpose(self.card.spacing_range)
        sizes = np.sort(facts.spacing)
        if (sizes < least / _FAR_SPACING).any() or (sizes > most * _FAR_SPACING).any():
            yield f"has voxels of {by(sizes)} mm; the model was trained on {by(least)} to {by(most)}. {advice}"
        channels = zip(facts.channels, self.card.normalisation, self.card.contrast_range, strict=True)
        for channel, window, (least, most) in channels:
            if window:
                far = channel.high <= window.low or channel.low >= window.mean or channel.high > 10_000
                far = far or channel.high - channel.low < least / _FAR_CONTRAST
            else:
                far = not least / _FAR_CONTRAST <= channel.high - channel.low <= most * _FAR_CONTRAST
            if far:
                expected = "CT in Hounsfield units" if window else f"spreads of {least:.4g} to {most:.4g}"
                found = f"has intensities from {channel.low:.4g} to {channel.high:.4g}"
                yield f"{found}; the model was trained on {expected}. {advice}"

    def _keep_largest(self, scores: np.ndarray, spacing: Sequence[float]) -> None:
        """Share the scores of stray clusters among the other classes, in place."""
        chosen = [i for i, label in enumerate(self.card.labels, 1) if label.value in self.card.keep_largest]
        if not chosen:
            return
        classes = scores.argmax(axis=-1)
        for index in chosen:
            mask = classes == index
            stray = mask & ~main_cluster(mask, spacing, weights=scores[..., index])
            rest = scores[stray]
            rest[:, index] = 0
            rest[:, 0] += np.finfo(np.float32).eps
            scores[stray] = rest / rest.sum(axis=1, keepdims=True)


def require_flips(flips: Sequence[str]) -> None:
    if not flips:
        raise InputError(
            "Flip averaging needs a model that was trained with flips. "
            "Train with augment.flips=[x] (or y, z), or leave flip averaging off."
        )
