"""Masks for scans on disk, from one model or the mean of several."""

import logging
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from segtrial.config import Frozen, Window
from segtrial.data.cache import resample_scan
from segtrial.data.cases import case_name, group_channels, list_scans
from segtrial.data.facts import ImageFacts, image_facts
from segtrial.data.formats import format_of
from segtrial.data.formats.nifti import voxel_file, write_nifti, written_by_segtrial
from segtrial.data.scans import Finding, Scan, read_image
from segtrial.errors import FileError, InputError
from segtrial.inference.locating import Search
from segtrial.inference.restore import restore_classes, restore_probabilities
from segtrial.inference.segmenter import Segmenter
from segtrial.machine import Progress, ahead

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prediction:
    """Arrays in the axis order of the scan's file."""

    mask: np.ndarray
    probabilities: np.ndarray | None
    """(i, j, k, classes): background first, then the labels by value."""
    warnings: list[Finding]


class Predictions(Frozen):
    outputs: tuple[Path, ...]
    probabilities: tuple[Path, ...]
    errors: tuple[Finding, ...]
    warnings: tuple[Finding, ...]
    windows: tuple[Window, ...]
    """Each model's scan windows and shortcuts."""

    @classmethod
    def joined(cls, parts: Sequence["Predictions"]) -> "Predictions":
        lists = ("outputs", "probabilities", "errors", "warnings")
        merged = {name: sorted((item for part in parts for item in getattr(part, name)), key=str) for name in lists}
        return cls.model_validate(merged | {"windows": parts[0].windows})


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
) -> Predictions:
    """Write a mask for a file, or for each scan of a folder. A bad scan becomes an error and the rest go on.

    One scan is read, and another written, while a third is computed. `part` picks some of the folder's scans.
    """
    _require_alike(models)
    found, errors = _inputs(source, models[0].card.channels)
    scans, errors = dict(list(found.items())[part]), [] if part.start else errors
    targets = [out] if source.is_file() and case_name(out) else [out / name for name in scans]
    extras = [path.parent / "probabilities" / f"{case_name(path)}.nii.gz" for path in targets]
    written = targets + extras if probabilities else targets
    _refuse_overwrite(written, [path for files in found.values() for path in files])

    def load(files: tuple[Path, ...]) -> Loaded | Finding:
        try:
            return load_scan(models, read_image(files))
        except FileError as error:
            return Finding.of(error)

    outputs, saved, warnings = [], [], []
    writing: list[Future] = []
    with ThreadPoolExecutor(1) as writer:
        for index, loaded in enumerate(ahead(load, list(scans.values()))):
            if isinstance(loaded, Finding):
                errors.append(loaded)
            else:
                prediction, header = predict_scan(models, loaded, probabilities), loaded.scan.header
                _finish(writing)
                writing.append(writer.submit(format_of(targets[index]).write, targets[index], prediction.mask, header))
                outputs.append(targets[index])
                warnings += prediction.warnings
                if prediction.probabilities is not None:
                    writing.append(writer.submit(write_nifti, extras[index], prediction.probabilities, header))
                    saved.append(extras[index])
            if progress:
                progress((index + 1) / len(scans))
        _finish(writing)
    return Predictions(
        outputs=tuple(outputs),
        probabilities=tuple(saved),
        errors=tuple(errors),
        warnings=tuple(warnings),
        windows=tuple(model.window.model_copy(update={"roi": model.roi}) for model in models),
    )


def _finish(writing: list[Future]) -> None:
    while writing:
        writing.pop().result()


def _inputs(source: Path, channels: int) -> tuple[dict[str, tuple[Path, ...]], list[Finding]]:
    """Each scan's files by the name of its mask."""
    if source.is_file():
        return {source.name if case_name(source) else f"{source.name}.nii.gz": (source,)}, []
    scans, errors = list_scans(source)
    if not scans and not errors:
        raise FileError(source, "holds no NIfTI file. Give a scan, or the folder that holds the scans themselves.")
    groups = group_channels(scans) if channels > 1 else {name: (path,) for name, path in scans.items()}
    return {f"{name}.nii.gz" if files[1:] else files[0].name: files for name, files in groups.items()}, errors


def _refuse_overwrite(targets: Sequence[Path], inputs: Sequence[Path]) -> None:
    resolved = {file.resolve() for path in inputs for file in (path, voxel_file(path))}
    for target in targets:
        if target.resolve() in resolved:
            raise FileError(target, "is an input, which predict never overwrites. Give another output folder.")
        if target.exists() and not written_by_segtrial(target):
            raise FileError(
                target, "exists and is not an untouched prediction of segtrial's. Give another output folder."
            )
    for folder in {target.parent for target in targets}:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except (PermissionError, FileExistsError, NotADirectoryError) as error:
            raise FileError(folder, f"cannot hold the masks ({error.strerror}). Give a writable folder.") from error


def _require_alike(models: Sequence[Segmenter]) -> None:
    kinds = [([label.values for label in m.card.labels], m.card.channels) for m in models]
    for labels, channels in kinds[1:]:
        if (labels, channels) != kinds[0]:
            raise InputError(
                f"An ensemble's models must share labels and channels, but one has {kinds[0][0]} and {kinds[0][1]} "
                f"channel(s), another {labels} and {channels}. Leave one out."
            )
