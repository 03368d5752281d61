"""The mask of one scan, from one model or the mean of several."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from segtrial.data.cache import resample_scan
from segtrial.data.facts import ImageFacts, image_facts
from segtrial.data.findings import Finding
from segtrial.data.scans import Scan
from segtrial.errors import FileError
from segtrial.inference.confidence import Certainty
from segtrial.inference.locating import Search
from segtrial.inference.restore import restore_classes, restore_probabilities
from segtrial.inference.segmenter import Segmenter
from segtrial.system.machine import free_memory

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prediction:
    """Arrays in the axis order of the scan's file."""

    mask: np.ndarray
    """(i, j, k), with layers where labels overlap."""
    probabilities: np.ndarray | None
    """(i, j, k, classes): background first, then the labels by value, then their overlaps."""
    warnings: list[Finding]
    certainties: Sequence[Certainty] = ()
    """For each model, the sums from which the mask's confidence is computed."""
    removed_ml: Mapping[int, float] = field(default_factory=dict)
    """What post-processing took from each label, by its mask value."""


@dataclass(frozen=True)
class LoadedScan:
    """A scan that is resampled to each model's grid. Its original voxels are dropped, since they are large."""

    scan: Scan
    facts: ImageFacts
    voxels: list[np.ndarray]


def load_scan(models: Sequence[Segmenter], scan: Scan) -> LoadedScan:
    facts = image_facts(scan, hashed=False)
    for model in models:
        model.require_channels(facts, str(scan.source))
    voxels = [resample_scan(scan, facts, model.card.plan.resampling) for model in models]
    return LoadedScan(replace(scan, voxels=np.empty(0)), facts, voxels)


def predict_scan(models: Sequence[Segmenter], loaded: LoadedScan, probabilities: bool = False) -> Prediction:
    scan, facts, first = loaded.scan, loaded.facts, models[0]
    searches: list[Search] = []
    certainties = [Certainty(first.card.labels) for _ in models]
    if probabilities or models[1:]:
        pairs = zip(models, loaded.voxels, certainties, strict=True)
        scores = [model.scores(voxels, facts, searches.append, own) for model, voxels, own in pairs]
        # A model whose locator found nothing is sure of the background, and would outvote the others.
        scores = [each for each in scores if each[..., 1:].any()] or scores
        classes = restore_classes(scores, facts.shape)
    else:
        classes = first.raw_classes(loaded.voxels[0], facts, searches.append, certainties[0])
    removed_ml = first.post_process(classes, facts)
    messages = [message for model in models for message in model.unfamiliar(facts)]
    member = "for one model of the ensemble, " if models[1:] else ""
    messages += [member + search.note for search in searches if search.note]
    warnings = [*scan.warnings, *(Finding(file=str(scan.source), message=text) for text in dict.fromkeys(messages))]
    for warning in warnings:
        logger.warning("%s", warning)
    return Prediction(
        scan.as_stored(first.card.labels.to_values(classes)),
        scan.as_stored(restore_probabilities(scores, facts.shape)) if probabilities else None,
        warnings,
        certainties,
        removed_ml,
    )


def require_memory(models: Sequence[Segmenter], loaded: LoadedScan, probabilities: bool) -> None:
    """Ensembles and probabilities hold every class's float32 scores for the whole scan."""
    if not probabilities and len(models) == 1:
        return
    # Joining a model's slabs copies them once, and so does turning the restored scores into the file's order.
    voxels = sum(math.prod(each.shape[:3]) for each in loaded.voxels)
    if probabilities:
        voxels += math.prod(loaded.facts.shape)
    needed, free = 2 * 4 * voxels * models[0].card.labels.classes, free_memory()
    if needed > free:
        option = "--probabilities" if probabilities else "--ensemble"
        raise FileError(
            loaded.scan.source,
            f"needs {needed / 1e9:.1f} GB for the scores of all its labels, and {free / 1e9:.1f} GB are free. "
            f"Leave {option} out, or crop the scan.",
        )
