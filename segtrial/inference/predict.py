"""Masks for scans on disk, from one model or the mean of several."""

import logging
import math
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import numpy as np
from threadpoolctl import threadpool_limits

from segtrial.config import MaskFormat, Window
from segtrial.data.cache import resample_scan
from segtrial.data.cases import case_name
from segtrial.data.facts import ImageFacts, image_facts
from segtrial.data.findings import Finding, summed
from segtrial.data.layouts.scans_only import find_scans
from segtrial.data.scans import Scan, read_image
from segtrial.errors import FileError, InputError
from segtrial.inference.locating import Search
from segtrial.inference.outputs import (
    Edited,
    Origin,
    is_done,
    mask_name,
    prepare_targets,
    require_writable,
    write_output,
)
from segtrial.inference.restore import restore_classes, restore_probabilities
from segtrial.inference.segmenter import Segmenter
from segtrial.machine import Progress, ahead, free_memory
from segtrial.tabular import Records, Tabular

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prediction:
    """Arrays in the axis order of the scan's file."""

    mask: np.ndarray
    probabilities: np.ndarray | None
    """(i, j, k, classes): background first, then the labels by value."""
    warnings: list[Finding]


class Predictions(Tabular):
    outputs: tuple[Path, ...]
    probabilities: tuple[Path, ...]
    errors: tuple[Finding, ...]
    warnings: tuple[Finding, ...]
    windows: tuple[Window, ...]
    """Each model's scan windows and shortcuts."""
    reused: int = 0
    """How many of the masks an earlier call had written."""

    def headline(self) -> str:
        return f"{len(self.outputs)} mask(s), {len(self.warnings)} warning(s), {len(self.errors)} error(s)"

    def tables(self) -> dict[str, Records]:
        return {
            "outputs": [{"mask": str(path)} for path in self.outputs],
            "warnings": [finding.model_dump() for finding in self.warnings],
            "errors": [finding.model_dump() for finding in self.errors],
        }

    @classmethod
    def joined(cls, parts: Sequence["Predictions"]) -> "Predictions":
        lists = ("outputs", "probabilities", "errors", "warnings")
        merged = {name: sorted((item for part in parts for item in getattr(part, name)), key=str) for name in lists}
        return cls.model_validate(merged | {"windows": parts[0].windows, "reused": sum(p.reused for p in parts)})


@dataclass(frozen=True)
class Loaded:
    """A scan without its own voxels, which are large, and with those on each model's grid."""

    scan: Scan
    facts: ImageFacts
    voxels: list[np.ndarray]


def load_scan(models: Sequence[Segmenter], scan: Scan) -> Loaded:
    facts = image_facts(scan, hashed=False)
    for model in models:
        model.require_channels(facts, str(scan.source))
    voxels = [resample_scan(scan, facts, model.card.plan.resampling) for model in models]
    return Loaded(replace(scan, voxels=np.empty(0)), facts, voxels)


def predict_scan(models: Sequence[Segmenter], loaded: Loaded, probabilities: bool = False) -> Prediction:
    scan, facts, first = loaded.scan, loaded.facts, models[0]
    searches: list[Search] = []
    if probabilities or models[1:]:
        pairs = zip(models, loaded.voxels, strict=True)
        scores = [model.scores(voxels, facts, searches.append) for model, voxels in pairs]
        # A model whose locator found nothing is sure of the background, and would outvote the others.
        scores = [each for each in scores if each[..., 1:].any()] or scores
        classes = first.post_processed(restore_classes(scores, facts.shape), facts)
    else:
        classes = first.classes(loaded.voxels[0], facts, searches.append)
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
    )


# NumPy's idle BLAS threads spin, which takes cores from TensorFlow.
@threadpool_limits.wrap(limits=1, user_api="blas")
def predict_files(
    models: Sequence[Segmenter],
    source: Path,
    out: Path,
    probabilities: bool = False,
    progress: Progress | None = None,
    part: slice = slice(None),
    format: MaskFormat = "same",
) -> Predictions:
    """Write a mask for a file, or for each scan of a folder. A bad scan becomes an error and the rest go on.

    One scan is read, and another written, while a third is computed. `part` picks some of the folder's scans.
    """
    _require_alike(models)
    found, errors, unused = find_scans(source, models[0].card.channels, skip=[out.resolve()])
    scans = dict(list(found.items())[part])
    errors, warnings = ([], []) if part.start else (errors, list(summed(unused)))
    for warning in warnings:
        logger.warning("%s", warning)
    targets = [out / mask_name(name, files, format) for name, files in scans.items()]
    if case_name(out) and [*found.values()] == [(source,)]:
        targets = [out] * len(scans)
    extras = [path.parent / "probabilities" / f"{case_name(path)}.nii.gz" for path in targets]
    written = targets + extras if probabilities else targets
    prepare_targets(written, [path for files in found.values() for path in files], Origin.of_models(models))
    wanted = [[mask, extra] if probabilities else [mask] for mask, extra in zip(targets, extras, strict=True)]

    def load(job: tuple[tuple[Path, ...], list[Path]]) -> tuple[Loaded, Origin] | Finding | None:
        """None for a scan whose outputs are there already."""
        files, paths = job
        try:
            origin = Origin.of_scan(models, files)
        except FileError as error:
            return Finding.of(error)
        except OSError as error:
            return Finding(file=str(files[0]), message=f"cannot be opened ({error.strerror}). Check its permissions.")
        if all(is_done(path, origin) for path in paths):
            return None
        try:
            loaded = load_scan(models, read_image(files))
            require_writable(paths[0], loaded.scan)
            _require_memory(models, loaded, probabilities)
        except FileError as error:
            return Finding.of(error)
        return loaded, origin

    done, reused, names = [], 0, models[0].card.labels.names
    writing: dict[Path, Future] = {}

    def finish_writing() -> None:
        while writing:
            path, pending = writing.popitem()
            try:
                pending.result()
                done.append(path)
            except Edited:
                errors.append(Finding(file=str(path), message="was edited while predict ran, and is kept as it is."))
            except FileError as error:
                # A scan's fault costs one mask, but another model's masks in the folder stop the command.
                if error.file == str(path):
                    raise
                errors.append(Finding.of(error))

    with ThreadPoolExecutor(1) as writer:
        for index, outcome in enumerate(ahead(load, list(zip(scans.values(), wanted, strict=True)))):
            if outcome is None:
                done += wanted[index]
                reused += 1
            elif isinstance(outcome, Finding):
                errors.append(outcome)
            else:
                loaded, origin = outcome
                prediction = predict_scan(models, loaded, probabilities)
                finish_writing()
                for path, voxels in zip(wanted[index], (prediction.mask, prediction.probabilities), strict=False):
                    writing[path] = writer.submit(
                        write_output, path, cast(np.ndarray, voxels), loaded.scan, names, origin
                    )
                warnings += prediction.warnings
            if progress:
                progress((index + 1) / len(scans))
        finish_writing()
    if reused:
        logger.info("%d mask(s) were there already, from the same scans, models and settings.", reused)
    finished = set(done)
    return Predictions(
        outputs=tuple(path for path in targets if path in finished),
        probabilities=tuple(path for path in extras if path in finished),
        errors=tuple(errors),
        warnings=tuple(warnings),
        windows=tuple(model.window.model_copy(update={"roi": model.roi}) for model in models),
        reused=reused,
    )


def _require_memory(models: Sequence[Segmenter], loaded: Loaded, probabilities: bool) -> None:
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


def _require_alike(models: Sequence[Segmenter]) -> None:
    kinds = [([label.values for label in m.card.labels], m.card.channels) for m in models]
    for labels, channels in kinds[1:]:
        if (labels, channels) != kinds[0]:
            raise InputError(
                f"An ensemble's models must share labels and channels, but one has {kinds[0][0]} and {kinds[0][1]} "
                f"channel(s), another {labels} and {channels}. Leave one out."
            )
