"""A model at work: from a scan to class scores and a mask."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np

from segtrial.data.cache import model_spacing
from segtrial.data.components import drop_strays
from segtrial.data.facts import ImageFacts
from segtrial.data.geometry import Box
from segtrial.data.intensity import Intensity, background, describe, normalise
from segtrial.errors import FileError, InputError
from segtrial.inference.familiarity import unfamiliar
from segtrial.inference.locating import Locator, Search, on_whole_grid, outline
from segtrial.inference.restore import restore_slabs
from segtrial.inference.shortcuts import near_foreground, not_air
from segtrial.inference.windows import Lattice, blend, flip_averaged
from segtrial.models.card import ModelCard
from segtrial.models.loading import Model, read_model
from segtrial.models.predictors import Predictor
from segtrial.models.saved import SavedModel
from segtrial.planning.architecture import require_multiple
from segtrial.settings import Window, WindowChange

OnSearch = Callable[[Search], None]
"""Is told where a two-stage model looked."""
OnScores = Callable[[np.ndarray], None]
"""Is shown each slab of (x, y, z, classes) probabilities on the model's grid."""


class Segmenter:
    """A predictor with its preprocessing, scan windows and post-processing, and with the locator of two stages.

    Its methods take raw (x, y, z, channels) voxels on the model's grid.
    """

    def __init__(
        self, card: ModelCard, predictor: Predictor, window: Window | None = None, locator: Locator | None = None
    ) -> None:
        self.card, self.predictor, self.window, self.locator = card, predictor, window or card.window, locator
        self.content = ""
        """A hash of the weights, once `load` has set it. It is unknown for a bare predictor."""
        self.roi = self.window.roi or card.plan.patch
        require_multiple("window", self.roi, card.plan.network.multiple)
        if self.window.flip_average:
            require_flips(card.flips)
            self.predictor = flip_averaged(predictor, sorted({"xyz".index(axis) for axis in card.flips}))

    @classmethod
    def load(cls, model: Model, window: Window | None = None, keep_largest: Sequence[int] | None = None) -> Self:
        """`window` and `keep_largest` replace the model's own scan windows and post-processing."""
        if keep_largest is not None:
            model = replace(model, card=model.card.post_processing(keep_largest))
        card, window = model.card, window or model.card.window
        segmenter = cls(card, _predictor(model, window), window, load_locator(model.locator, card))
        segmenter.content = model.content()
        return segmenter

    def slabs(
        self, voxels: np.ndarray, own: Sequence[Intensity] | None = None, window: Window | None = None
    ) -> Iterator[np.ndarray]:
        """The last stage's (x, y, z, classes) probabilities for all of `voxels`, a few z at a time.

        If the voxels are only a part of a scan, `own` describes the whole scan's intensities.
        """
        own, normalisation, window = own or describe(voxels), self.card.normalisation, window or self.window
        padding = normalise(background(own), own, normalisation)
        lattice = Lattice(normalise(voxels, own, normalisation), self.roi, window.overlap, padding)
        chosen = not_air(lattice) if window.skip_air else np.ones(lattice.shape, bool)
        if window.coarse_pass:
            chosen = near_foreground(lattice, self.predictor, window.batch, chosen, window.skip_air)
        return blend(lattice, self.predictor, window.batch, chosen)

    def scores(
        self,
        voxels: np.ndarray,
        facts: ImageFacts,
        on_search: OnSearch | None = None,
        on_scores: OnScores | None = None,
    ) -> np.ndarray:
        """All the probabilities at once, in RAS order."""
        axes = self.card.plan.resampling.axes(facts.spacing)
        slabs = _watched(self._through_all_stages(voxels, facts, on_search), on_scores)
        return np.concatenate(list(slabs), axis=2).transpose(*np.argsort(axes), 3)

    def classes(
        self,
        voxels: np.ndarray,
        facts: ImageFacts,
        on_search: OnSearch | None = None,
        on_scores: OnScores | None = None,
    ) -> np.ndarray:
        """The post-processed (x, y, z) class map on the scan's original grid."""
        axes = self.card.plan.resampling.axes(facts.spacing)
        slabs = _watched(self._through_all_stages(voxels, facts, on_search), on_scores)
        classes = restore_slabs(slabs, voxels.shape[:3], [facts.shape[axis] for axis in axes])
        return self.post_processed(classes.transpose(np.argsort(axes)), facts)

    def searched_shape(self, facts: ImageFacts) -> tuple[int, ...]:
        """The voxels of a scan over which the last stage's windows go, before any widening."""
        plan = self.card.plan
        size = np.divide(plan.box_mm or np.inf, model_spacing(facts, plan.resampling))
        return tuple(np.minimum(np.ceil(size), plan.resampling.shape(facts.shape, facts.spacing)).astype(int).tolist())

    def _through_all_stages(
        self, voxels: np.ndarray, facts: ImageFacts, on_search: OnSearch | None
    ) -> Iterator[np.ndarray]:
        if self.locator is None:
            return self.slabs(voxels)
        own, shape, spacing = describe(voxels), voxels.shape[:3], model_spacing(facts, self.card.plan.resampling)

        def scores_in(box: Box) -> np.ndarray:
            return np.concatenate(list(self.slabs(voxels[box], own)), axis=2)

        search, scores = outline(scores_in, self.locator.place_box(voxels, spacing, self.roi), shape, spacing)
        if on_search:
            on_search(search)
        return on_whole_grid(search.box, scores, shape, self.card.labels.classes)

    def post_processed(self, classes: np.ndarray, facts: ImageFacts) -> np.ndarray:
        if chosen := self.card.kept_classes:
            drop_strays(classes, chosen, facts.spacing)
        return classes

    def require_channels(self, facts: ImageFacts, file: str) -> None:
        if len(facts.channels) != self.card.channels:
            raise FileError(
                file,
                f"has {len(facts.channels)} channel(s), but the model takes {self.card.channels}. "
                "Give it the channels that it was trained on.",
            )

    def unfamiliar(self, facts: ImageFacts) -> Iterator[str]:
        """Warnings for a scan that is far from all that the model was trained on."""
        return (f"{difference}. Check the mask with care." for difference in unfamiliar(self.card, facts))


def load_locator(first: Model | None, card: ModelCard) -> Locator | None:
    """`first` is the locator of the model that `card` describes, if that has two stages."""
    if first is None or card.plan.box_mm is None:
        return None
    return Locator(Segmenter.load(first).slabs, first.card.plan.resampling, card.plan.box_mm)


def require_flips(flips: Sequence[str]) -> None:
    if not flips:
        raise InputError(
            "Flip averaging needs a model that was trained with flips. "
            "Train with augment.flips=[x] (or y, z), or leave flip averaging off."
        )


def _watched(slabs: Iterator[np.ndarray], on_scores: OnScores | None) -> Iterator[np.ndarray]:
    for slab in slabs:
        if on_scores:
            on_scores(slab)
        yield slab


def _predictor(model: Model, window: Window) -> Predictor:
    if not isinstance(model, SavedModel):
        return model.predictor(window)
    # Imported here, so that an ONNX file predicts without TensorFlow.
    from segtrial.models.network import load_predictor

    require_multiple("window", window.roi or model.card.plan.patch, model.card.plan.network.multiple)
    return load_predictor(model, window)


def load_segmenter(path: Path, window: WindowChange, keep_largest: Sequence[int] | None = None) -> Segmenter:
    """Only the model's description and weights are read; code inside its folder never runs."""
    model = read_model(path)
    return Segmenter.load(model, window.on(model.card.window), keep_largest)
