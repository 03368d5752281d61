"""Masks for scans on disk, from one model or the mean of several."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from segtrial.config import Frozen
from segtrial.data.cases import case_name, group_channels, list_scans
from segtrial.data.facts import image_facts
from segtrial.data.labels import to_values
from segtrial.data.nifti import voxel_file, write_nifti, written_by_segtrial
from segtrial.data.scans import Finding, Scan, read_image
from segtrial.errors import FileError, InputError
from segtrial.inference.restore import restore_classes, restore_probabilities
from segtrial.inference.segmenter import Segmenter
from segtrial.machine import Progress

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


def predict_scan(models: Sequence[Segmenter], scan: Scan, probabilities: bool = False) -> Prediction:
    facts = image_facts(scan)
    scores = [model.scan_scores(scan, facts) for model in models]
    unfamiliar = dict.fromkeys(message for model in models for message in model.unfamiliar(facts))
    warnings = [*scan.warnings, *(Finding(file=str(scan.source), message=message) for message in unfamiliar)]
    for warning in warnings:
        logger.warning("%s", warning)
    return Prediction(
        scan.as_stored(to_values(restore_classes(scores, facts.shape), models[0].card.labels)),
        scan.as_stored(restore_probabilities(scores, facts.shape)) if probabilities else None,
        warnings,
    )


def predict_files(
    models: Sequence[Segmenter],
    source: Path,
    out: Path,
    probabilities: bool = False,
    progress: Progress | None = None,
) -> Predictions:
    """Write a mask for a file, or for each scan of a folder. A bad scan becomes an error and the rest go on."""
    _require_alike(models)
    scans, errors = _inputs(source, len(models[0].card.normalisation))
    targets = [out] if source.is_file() and case_name(out) else [out / name for name in scans]
    extras = [path.parent / "probabilities" / f"{case_name(path)}.nii.gz" for path in targets]
    _refuse_overwrite(targets + extras * probabilities, [path for files in scans.values() for path in files])
    outputs, saved, warnings = [], [], []
    for done, (files, target, extra) in enumerate(zip(scans.values(), targets, extras, strict=False), start=1):
        try:
            scan = read_image(files)
            prediction = predict_scan(models, scan, probabilities)
        except FileError as error:
            errors.append(Finding.of(error))
        else:
            write_nifti(target, prediction.mask, scan.header)
            outputs.append(target)
            warnings += prediction.warnings
            if prediction.probabilities is not None:
                write_nifti(extra, prediction.probabilities, scan.header)
                saved.append(extra)
        if progress:
            progress(done / len(scans))
    return Predictions(
        outputs=tuple(outputs), probabilities=tuple(saved), errors=tuple(errors), warnings=tuple(warnings)
    )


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
            raise FileError(target, "exists and is not an untouched prediction of segtrial's. Give another output folder.")
    for folder in {target.parent for target in targets}:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except (PermissionError, FileExistsError, NotADirectoryError) as error:
            raise FileError(folder, f"cannot hold the masks ({error.strerror}). Give a writable folder.") from error


def _require_alike(models: Sequence[Segmenter]) -> None:
    kinds = [([label.values for label in m.card.labels], len(m.card.normalisation)) for m in models]
    for labels, channels in kinds[1:]:
        if (labels, channels) != kinds[0]:
            raise InputError(
                f"An ensemble's models must share labels and channels, but one has {kinds[0][0]} and {kinds[0][1]} "
                f"channel(s), another {labels} and {channels}. Leave one out."
            )
