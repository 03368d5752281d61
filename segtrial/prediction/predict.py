"""Masks for scans on disk, from one model or the mean of several."""

import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np
from threadpoolctl import threadpool_limits

from segtrial.data.cases import case_name
from segtrial.data.channels import ChannelMismatch, channel_order
from segtrial.data.findings import Finding, summed
from segtrial.data.layouts.scans_only import find_scans
from segtrial.data.scans import read_image
from segtrial.errors import FileError, InputError
from segtrial.inference.familiarity import require_units
from segtrial.inference.segmenter import Segmenter
from segtrial.models.card import ModelCard
from segtrial.prediction.flags import review_case
from segtrial.prediction.one_scan import LoadedScan, Prediction, load_scan, predict_scan, require_memory
from segtrial.prediction.outputs import (
    Edited,
    Origin,
    is_done,
    mask_name,
    prepare_targets,
    require_writable,
    write_output,
)
from segtrial.prediction.records import CaseReview, Predictions
from segtrial.prediction.review import with_review
from segtrial.settings import MaskFormat
from segtrial.storage.workspace import Workspace
from segtrial.system.machine import Progress, ahead

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Job:
    case: str
    scans: tuple[Path, ...]
    mask: Path
    probabilities: Path | None
    keeps_record: bool
    """A mask that the user named is written with nothing beside it."""

    @property
    def outputs(self) -> list[Path]:
        return [self.mask, self.probabilities] if self.probabilities else [self.mask]


def predict_and_review(
    models: Sequence[Segmenter],
    source: Path,
    out: Path,
    workspace: Workspace,
    progress: Progress | None = None,
    *,
    probabilities: bool = False,
    format: MaskFormat = "same",
    only: Mapping[str, str] | None = None,
    scheduled: str = "",
    part: slice | None = None,
) -> Predictions:
    """Write the masks, and then summary.csv and review.html. Every command that predicts files comes through here.

    See `predict_files` and `with_review` for the options. A worker that has only a `part` of the scans writes no
    review, since its flow writes one for all parts.
    """
    result = predict_files(models, source, out, probabilities, progress, part or slice(None), format, only)
    return result if part else with_review(result, out, workspace, scheduled)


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
    only: Mapping[str, str] | None = None,
) -> Predictions:
    """Write a mask for a file, or for each scan of a folder. A bad scan becomes an error and the rest go on.

    One scan is read, and another written, while a third is computed. `part` picks some of the folder's scans by
    position, and `only` by name, with the name that each one's mask gets.
    """
    _require_alike(models)
    found, errors, unused = find_scans(source, models[0].card.channels, [out.resolve()], _channel_names(models))
    errors, warnings = ([], []) if part.start else (errors, list(summed(unused)))
    for warning in warnings:
        logger.warning("%s", warning)
    is_file = bool(case_name(out)) and [*found.values()] == [(source,)]
    jobs = []
    for name, files in list(found.items())[part]:
        if only is None or name in only:
            case = only[name] if only else name
            mask = out if is_file else out / mask_name(case, files, format)
            extra = mask.parent / "probabilities" / f"{case_name(mask)}.nii.gz" if probabilities else None
            jobs.append(_Job(case, files, mask, extra, keeps_record=not is_file))
    inputs = [path for files in found.values() for path in files]
    prepare_targets([path for job in jobs for path in job.outputs], inputs, Origin.of_models(models))
    reviews: dict[_Job, CaseReview] = {}
    writing: dict[_Job, Future[CaseReview | Finding]] = {}
    reused = 0

    def finish_writing() -> None:
        while writing:
            job, pending = writing.popitem()
            if isinstance(outcome := pending.result(), Finding):
                errors.append(outcome)
            else:
                reviews[job] = outcome

    with ThreadPoolExecutor(1) as writer:
        for index, (job, outcome) in enumerate(zip(jobs, ahead(lambda job: _load(models, job), jobs), strict=True)):
            if isinstance(outcome, CaseReview):
                reviews[job] = outcome
                reused += 1
            elif isinstance(outcome, Finding):
                errors.append(outcome)
            else:
                loaded, origin = outcome
                prediction = predict_scan(models, loaded, probabilities)
                finish_writing()
                writing[job] = writer.submit(_write, models[0].card, job, loaded, prediction, origin)
                warnings += prediction.warnings
            if progress:
                progress((index + 1) / len(jobs))
        finish_writing()
    if reused:
        logger.info("%d mask(s) were there already, from the same scans, models and settings.", reused)
    done = [job for job in jobs if job in reviews]
    return Predictions(
        outputs=tuple(job.mask for job in done),
        probabilities=tuple(job.probabilities for job in done if job.probabilities),
        errors=tuple(errors),
        warnings=tuple(warnings),
        windows=tuple(model.window.model_copy(update={"roi": model.roi}) for model in models),
        reused=reused,
        cases=tuple(row for job in done for row in reviews[job].labels),
        marks=tuple(reviews[job].mark for job in done),
    )


def _load(models: Sequence[Segmenter], job: _Job) -> tuple[LoadedScan, Origin] | CaseReview | Finding:
    """The scan, or the record of a mask that is there already, or the scan's fault."""
    try:
        origin = Origin.of_scan(models, job.scans)
    except FileError as error:
        return Finding.of(error)
    except OSError as error:
        return Finding(file=str(job.scans[0]), message=f"cannot be opened ({error.strerror}). Check its permissions.")
    earlier = CaseReview.of_mask(job.mask)
    if earlier and earlier.origin == str(origin) and all(is_done(path, origin) for path in job.outputs):
        return earlier
    try:
        loaded = load_scan(models, read_image(job.scans))
        for model in models:
            require_units(model.card, loaded.facts, job.scans[0])
        require_writable(job.mask, loaded.scan)
        require_memory(models, loaded, bool(job.probabilities))
    except FileError as error:
        return Finding.of(error)
    return loaded, origin


def _write(
    card: ModelCard, job: _Job, loaded: LoadedScan, prediction: Prediction, origin: Origin
) -> CaseReview | Finding:
    for path, voxels in zip(job.outputs, (prediction.mask, prediction.probabilities), strict=False):
        try:
            write_output(path, cast(np.ndarray, voxels), loaded.scan, card.labels.names, origin)
        except Edited:
            return Finding(file=str(path), message="was edited while predict ran, and is kept as it is.")
        except FileError as error:
            # A scan's fault costs one mask, but another model's masks in the folder stop the command.
            if error.file == str(path):
                raise
            return Finding.of(error)
    review = review_case(job.case, job.scans, job.mask, origin, card, loaded, prediction)
    if job.keeps_record:
        review.write(CaseReview.path_for(job.mask))
    return review


def _channel_names(models: Sequence[Segmenter]) -> tuple[str, ...]:
    """The names of the models' channels, which must agree. Empty if no model knows any."""
    named = [model.card.channel_names for model in models if model.card.channel_names]
    for names in named[1:]:
        if names[1:] and not _in_same_order(named[0], names):
            raise InputError(
                f"An ensemble's models must take the same channels in the same order, but one takes "
                f"{', '.join(named[0])}, and another {', '.join(names)}. Leave one out."
            )
    if named and named[0][1:] and len(named) < len(models):
        logger.warning("A model of the ensemble knows no names for its channels, and gets %s.", ", ".join(named[0]))
    return named[0] if named else ()


def _in_same_order(names: Sequence[str], others: Sequence[str]) -> bool:
    try:
        return channel_order(names, others, in_stated_order=True) == list(range(len(names)))
    except ChannelMismatch:
        return False


def _require_alike(models: Sequence[Segmenter]) -> None:
    kinds = [([label.values for label in m.card.labels], m.card.channels) for m in models]
    for labels, channels in kinds[1:]:
        if (labels, channels) != kinds[0]:
            raise InputError(
                f"An ensemble's models must share labels and channels, but one has {kinds[0][0]} and {kinds[0][1]} "
                f"channel(s), another {labels} and {channels}. Leave one out."
            )
