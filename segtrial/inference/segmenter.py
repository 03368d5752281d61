"""Run all stages of a model on a scan, to get class probabilities or a mask."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np

from segtrial.data.boxes import corners
from segtrial.data.cache import model_spacing
from segtrial.data.components import keep_largest_of_labels
from segtrial.data.facts import ImageFacts
from segtrial.data.geometry import Box
from segtrial.data.intensity import Intensity, describe
from segtrial.data.resampling import axis_weights, reached
from segtrial.errors import FileError
from segtrial.inference.blender import Blender, same_grid
from segtrial.inference.confidence import Certainty, CertaintySums, volume_plausibility
from segtrial.inference.familiarity import unfamiliar
from segtrial.inference.locating import (
    BoxVerdict,
    Locator,
    Result,
    Search,
    choose_box,
    on_whole_grid,
    outline,
    with_distant_lesions,
)
from segtrial.inference.restore import restore_slabs
from segtrial.inference.windows import Output
from segtrial.models.card import ModelCard
from segtrial.models.loading import Model, read_model
from segtrial.models.predictors import Predictor
from segtrial.models.saved import SavedModel
from segtrial.planning.architecture import require_multiple
from segtrial.settings import Window, WindowChange

OnSearch = Callable[[Search], None]
"""Is told where a two-stage model looked."""


class _NotOnDevice(Exception):
    """A scan does not fit the GPU's memory, or has several boxes, which the host joins."""


class Segmenter:
    """A predictor with its preprocessing, scan windows and post-processing, and with the locator of two stages.

    Its methods take raw (x, y, z, channels) voxels on the model's grid. If those are only a part of a scan, `own`
    describes the whole scan's intensities.
    """

    def __init__(
        self, card: ModelCard, predictor: Predictor, window: Window | None = None, locator: Locator | None = None
    ) -> None:
        self.card, self.window, self.locator = card, window or card.window, locator
        self.content = ""
        """A hash of the weights, once `load` has set it. It is unknown for a bare predictor."""
        self.name = ""
        """What people know the model by, such as its URI."""
        self.blender = Blender(card, predictor, self.window)
        self.roi = self.blender.roi
        if self.blender.device:
            self._certainty_sums = CertaintySums(card.labels)

    @classmethod
    def load(cls, model: Model, window: Window | None = None, keep_largest: Sequence[int] | None = None) -> Self:
        """`window` and `keep_largest` replace the model's own scan windows and post-processing."""
        if keep_largest is not None:
            model = replace(model, card=model.card.post_processing(keep_largest))
        card, window = model.card, window or model.card.window
        segmenter = cls(card, _predictor(model, window), window, load_locator(model.locator, card))
        segmenter.content = model.content()
        return segmenter

    def classes(self, voxels: np.ndarray, facts: ImageFacts, on_search: OnSearch | None = None) -> np.ndarray:
        """The post-processed (x, y, z) class map on the scan's original grid."""
        classes = self.raw_classes(voxels, facts, on_search)
        self.post_process(classes, facts)
        return classes

    def raw_classes(
        self,
        voxels: np.ndarray,
        facts: ImageFacts,
        on_search: OnSearch | None = None,
        certainty: Certainty | None = None,
    ) -> np.ndarray:
        """The same without post-processing. `certainty` is given the scan's sums."""
        axes = self.card.plan.resampling.axes(facts.spacing)
        shape = [facts.shape[axis] for axis in axes]
        if self.blender.device:
            classes = self._classes_on_device(voxels, facts, shape, on_search, certainty)
        else:
            classes = restore_slabs(self._all_stages(voxels, facts, on_search, certainty), voxels.shape[:3], shape)
        return classes.transpose(np.argsort(axes))

    def scores(
        self,
        voxels: np.ndarray,
        facts: ImageFacts,
        on_search: OnSearch | None = None,
        certainty: Certainty | None = None,
    ) -> np.ndarray:
        """All the (x, y, z, classes) probabilities on the model's grid, with the axes in RAS order."""
        axes = self.card.plan.resampling.axes(facts.spacing)
        slabs = self._all_stages(voxels, facts, on_search, certainty)
        return np.concatenate(list(slabs), axis=2).transpose(*np.argsort(axes), 3)

    def class_map(self, voxels: np.ndarray, own: Sequence[Intensity]) -> np.ndarray:
        """The last stage's uint8 (x, y, z) classes on the model's grid, without post-processing."""
        classes = self.blender.voxelwise(self.card.labels.likeliest_class, voxels, own, self.window)
        return classes.astype(np.uint8, copy=False)

    def foreground(self, voxels: np.ndarray, window: Window) -> np.ndarray:
        """The last stage's (x, y, z) probabilities of any label, with these scan windows."""
        return self.blender.voxelwise(self.card.labels.foreground_probability, voxels, describe(voxels), window)

    def lesion_mask(self, voxels: np.ndarray) -> np.ndarray:
        """Where the last stage marks any label that is not an organ, as (x, y, z) booleans."""
        return ~np.isin(self.class_map(voxels, describe(voxels)), [0, *self.card.organ_classes])

    def likeliest_labels(
        self, voxels: np.ndarray, own: Sequence[Intensity], select: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """A uint8 (x, y, z) class map in which the selected voxels have their likeliest label, however unlikely.

        `select` turns the (x, y, z) foreground probabilities into a boolean mask.
        """
        labels, same = self.card.labels, same_grid(voxels.shape)
        outputs = [Output(same, labels.foreground_probability), Output(same, labels.likeliest_label)]
        if results := self.blender.on_device(voxels, own, self.window, outputs):
            return results[1] * select(results[0])
        scores = np.concatenate(list(self.blender.on_host(voxels, own, self.window)), axis=2)
        selected, classes = select(labels.foreground_probability(scores)), np.zeros(scores.shape[:3], np.uint8)
        classes[selected] = labels.likeliest_label(scores[selected])
        return classes

    def searched_shape(self, facts: ImageFacts) -> tuple[int, ...]:
        """The voxels of a scan over which the last stage's windows go, before any widening."""
        plan = self.card.plan
        size = np.divide(plan.box_mm or np.inf, model_spacing(facts, plan.resampling))
        return tuple(np.minimum(np.ceil(size), plan.resampling.shape(facts.shape, facts.spacing)).astype(int).tolist())

    def _all_stages(
        self, voxels: np.ndarray, facts: ImageFacts, on_search: OnSearch | None, certainty: Certainty | None
    ) -> Iterator[np.ndarray]:
        """The (x, y, z, classes) probabilities of the whole scan, a few z at a time."""
        own, card, labels = describe(voxels), self.card, self.card.labels

        def segment(box: Box) -> tuple[np.ndarray, np.ndarray]:
            scores = np.concatenate(list(self.blender.slabs(voxels[box], own, self.window)), axis=2)
            return labels.likeliest_class(scores).astype(np.uint8), scores

        if self.locator:
            search, scores = self._in_box(self.locator, segment, voxels, facts, on_search)
            spacing, organs = model_spacing(facts, card.plan.resampling), card.organ_classes
            box, scores = with_distant_lesions(search, scores, segment, voxels.shape[:3], spacing, organs)
            slabs = on_whole_grid(box, scores, voxels.shape[:3], labels.classes)
        else:
            slabs = self.blender.slabs(voxels, own, self.window)
        for slab in slabs:
            if certainty:
                certainty.add(slab)
            yield slab

    def _classes_on_device(
        self,
        voxels: np.ndarray,
        facts: ImageFacts,
        shape: Sequence[int],
        on_search: OnSearch | None,
        certainty: Certainty | None,
    ) -> np.ndarray:
        """The class map of `shape`. With two stages, each box's own class map comes back in the same copy."""
        own, labels, source = describe(voxels), self.card.labels, voxels.shape[:3]
        matrices = list(map(axis_weights, source, shape))

        def segment(box: Box) -> tuple[np.ndarray, tuple[Box, dict[str, np.ndarray]]]:
            target, same = reached(matrices, box), same_grid(voxels[box].shape)
            restoring = [matrix[rows, columns] for matrix, rows, columns in zip(matrices, target, box, strict=True)]
            outputs = {"restored": Output(restoring, labels.likeliest_class)}
            if self.locator:
                outputs["in box"] = Output(same, labels.likeliest_class)
            if certainty:
                outputs["sums"] = Output(same, self._certainty_sums, is_summary=True)
            if not (arrays := self.blender.on_device(voxels[box], own, self.window, list(outputs.values()))):
                raise _NotOnDevice
            results = dict(zip(outputs, arrays, strict=True))
            return results.get("in box", arrays[0]), (target, results)

        try:
            if self.locator:
                search, found = self._in_box(self.locator, segment, voxels, facts, on_search)
                if search.lesion_boxes:
                    raise _NotOnDevice
            else:
                _, found = segment(tuple(slice(0, side) for side in source))
        except _NotOnDevice:
            slabs = self._without_device()._all_stages(voxels, facts, on_search, certainty)
            return restore_slabs(slabs, source, shape)
        classes = np.zeros(shape, np.uint8, order="F")
        if found:
            target, results = found
            classes[target] = results["restored"]
            if certainty:
                certainty.add_sums(results["sums"], math.prod(source))
        return classes

    def _in_box(
        self,
        locator: Locator,
        segment: Callable[[Box], tuple[np.ndarray, Result]],
        voxels: np.ndarray,
        facts: ImageFacts,
        on_search: OnSearch | None,
    ) -> tuple[Search, Result | None]:
        """Choose a box, and widen it as needed. Returns the search, and what `segment` gave for its last box."""
        card, shape = self.card, voxels.shape[:3]
        spacing, organs = model_spacing(facts, card.plan.resampling), card.organ_classes
        finds = locator.find(voxels, spacing, self.roi, bool(organs))
        usual_centre = np.multiply(card.usual_centre, shape) if card.usual_centre else None
        chosen = choose_box(finds, lambda box: self._judge_box(locator, box, voxels, spacing), usual_centre)
        search, result = outline(segment, chosen, shape, spacing, organs)
        if on_search:
            on_search(search)
        return search, result

    def _judge_box(self, locator: Locator, box: Box, voxels: np.ndarray, spacing_mm: Sequence[float]) -> BoxVerdict:
        """The mean confidence that the organs' masks would have in this box, and the lesions in it."""
        card, certainty = self.card, Certainty(self.card.labels)
        scores = np.concatenate(list(self.blender.slabs(voxels[box], describe(voxels), self.window)), axis=2)
        certainty.add(scores)
        classes = card.labels.likeliest_class(scores).astype(np.uint8)
        keep_largest_of_labels(classes, card.labels, card.organs, spacing_mm)
        mask, confidences = card.labels.to_values(classes), []
        for index, region in enumerate(card.labels.scored):
            if not set(region.values).isdisjoint(card.organs):
                count = np.count_nonzero(region.of(mask))
                likely = volume_plausibility(count * math.prod(spacing_mm) / 1000, card.usual.get(region.number))
                confidences.append(likely * certainty.expected_dice(index, count / classes.size) if count else 0.0)
        lesions = np.argwhere(~np.isin(classes, [0, *card.organ_classes])) + corners(box)[0]
        return BoxVerdict(float(np.mean(confidences)), locator.confirmed_lesions(lesions, voxels, spacing_mm))

    def _without_device(self) -> Self:
        plain = copy.copy(self)
        plain.blender = self.blender.without_device()
        return plain

    def post_process(self, classes: np.ndarray, facts: ImageFacts) -> dict[int, float]:
        """Change the class map in place, and return the ml that were taken from each label, by its mask value."""
        removed = keep_largest_of_labels(classes, self.card.labels, self.card.keep_largest, facts.spacing)
        voxel_ml = math.prod(facts.spacing) / 1000
        return {value: count * voxel_ml for value, count in removed.items()}

    def require_channels(self, facts: ImageFacts, file: str) -> None:
        if len(facts.channels) != self.card.channels:
            names = f": {', '.join(self.card.channel_names)}" if self.card.channel_names else ""
            raise FileError(
                file,
                f"has {len(facts.channels)} channel(s), but the model takes {self.card.channels}{names}. "
                "Give it the channels that it was trained on.",
            )

    def unfamiliar(self, facts: ImageFacts) -> Iterator[str]:
        """Warnings for a scan that is far from all that the model was trained on."""
        return (f"{difference}. Check the mask with care." for difference in unfamiliar(self.card, facts))


def load_locator(first: Model | None, card: ModelCard) -> Locator | None:
    """`first` is the locator of the model that `card` describes, if that has two stages."""
    if first is None or card.plan.box_mm is None:
        return None
    segmenter = Segmenter.load(first)
    return Locator(segmenter.foreground, first.card.plan.resampling, card.plan.box_mm, segmenter.lesion_mask)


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
    segmenter = Segmenter.load(model, window.on(model.card.window), keep_largest)
    segmenter.name = path.resolve().name
    return segmenter
