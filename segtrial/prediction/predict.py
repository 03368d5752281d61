"""Masks for scans on disk, from one model or the mean of several."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from threadpoolctl import threadpool_limits

from segtrial.data.cases import case_name
from segtrial.data.channels import ChannelMismatch, channel_order
from segtrial.data.findings import Finding, summed
from segtrial.data.formats import NIFTI, digest_of_files, format_by_name, holds_overlaps, is_tilted
from segtrial.data.formats.volume import Coding, Output
from segtrial.data.labels import LabelEncoding
from segtrial.data.layouts.scans_only import find_scans
from segtrial.data.scans import read_image
from segtrial.errors import FileError, InputError
from segtrial.inference.familiarity import require_units
from segtrial.inference.segmenter import Segmenter
from segtrial.prediction.flags import review_case
from segtrial.prediction.folder import MaskFolder
from segtrial.prediction.one_scan import LoadedScan, Prediction, load_scan, predict_scan, require_memory
from segtrial.prediction.outputs import (
    Edited,
    Origin,
    OtherModels,
    coding_of,
    is_done,
    mask_name,
    mask_output,
    prepare_targets,
    require_replaceable,
    require_writable,
    write_output,
)
from segtrial.prediction.page import with_review
from segtrial.prediction.placing import Identity, Job, Placer, probabilities_of, require_unchanged
from segtrial.prediction.records import Assessment, CaseReview, stamp
from segtrial.prediction.results import Predictions
from segtrial.settings import Code, MaskFormat
from segtrial.storage.workspace import Workspace
from segtrial.system.machine import Progress, ahead
from segtrial.text import first_few

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Done:
    mask: Path
    assessment: Assessment | None
    """None if the file is no longer the model's work, or was rejected."""
    is_new: bool

    @classmethod
    def of(cls, record: CaseReview, out: Path, is_new: bool) -> "_Done":
        stands = record.is_predicted(record.latest.mark) and record.state != "rejected"
        return cls(out / record.mask, record.assessment if stands else None, is_new and record.is_untouched)


def predict_and_review(
    models: Sequence[Segmenter],
    source: Path,
    out: Path,
    workspace: Workspace,
    progress: Progress | None = None,
    *,
    probabilities: bool = False,
    format: MaskFormat = "same",
    due: Collection[str] | None = None,
    part: slice | None = None,
    codes: Mapping[str, Code] | None = None,
) -> Predictions:
    """Write the masks, and then summary.csv and review.html. Every command that predicts files comes through here.

    See `predict_files` for the options. A worker that has only a `part` of the scans writes no review, since its flow
    writes one for all parts.
    """
    result = predict_files(models, source, out, probabilities, progress, part or slice(None), format, due, codes)
    return result if part else with_review(result, source, out, workspace)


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
    due: Collection[str] | None = None,
    codes: Mapping[str, Code] | None = None,
) -> Predictions:
    """Write a mask for a file, or for each scan of a folder. A bad scan becomes an error and the rest go on.

    One scan is read, and another written, while a third is computed. `part` picks some of the folder's scans by
    position. A nightly run picks those that are `due` by name, and may replace an earlier champion's masks.
    """
    _require_alike(models)
    labels, coding = models[0].card.labels, coding_of(models[0].card, codes or {})
    found, errors, unused = find_scans(source, models[0].card.channels, [out.resolve()], _channel_names(models))
    errors, warnings = ([], []) if part.start else (errors, list(summed(unused)))
    is_file = bool(case_name(out)) and [*found.values()] == [(source,)]
    every = [
        Job(
            name,
            tuple(path.absolute() for path in files),
            out.name if is_file else mask_name(name, files, format, labels),
        )
        for name, files in found.items()
    ]
    jobs, folder = [job for job in every[part] if due is None or job.case in due], out.parent if is_file else out
    # A mask that the user named is written with no record beside it.
    placer = None if is_file else Placer(MaskFolder(out), models, {job.mask for job in every}, due is not None)
    targets = [folder / job.mask for job in jobs]
    prepare_targets(
        targets + [probabilities_of(each) for each in targets if probabilities],
        [path for files in found.values() for path in files],
        placer.check if placer else partial(require_replaceable, origin=Origin.of_models(models)),
    )
    warnings += _flattening(labels, targets[0]) if targets and not part.start else ()
    warnings += summed(_slanted(jobs))
    for warning in warnings:
        logger.warning("%s", warning)
    steps = _Steps(models, folder, placer, probabilities, coding)
    outcomes: dict[Job, _Done | Finding] = {}
    writing: dict[Job, Future[_Done | Finding]] = {}

    def finish_writing() -> None:
        while writing:
            job, pending = writing.popitem()
            outcomes[job] = pending.result()

    with ThreadPoolExecutor(1) as writer:
        for index, (job, outcome) in enumerate(zip(jobs, ahead(steps.load, jobs), strict=True)):
            if isinstance(outcome, tuple):
                prediction = predict_scan(models, outcome[1], probabilities)
                finish_writing()
                writing[job] = writer.submit(steps.write, job, *outcome, prediction)
                warnings += prediction.warnings
            else:
                outcomes[job] = outcome
            if progress:
                progress((index + 1) / len(jobs))
        finish_writing()
    done = {job: outcome for job in jobs if isinstance(outcome := outcomes[job], _Done)}
    if reused := sum(not each.is_new for each in done.values()):
        logger.info(
            "%d mask(s) are kept: they were reviewed, or come from the same scans, models and settings.", reused
        )
    assessments = [each.assessment for each in done.values() if each.assessment]
    return Predictions(
        outputs=tuple(each.mask for each in done.values()),
        probabilities=tuple(probabilities_of(each.mask) for each in done.values() if probabilities),
        errors=(*errors, *(outcome for job in jobs if isinstance(outcome := outcomes[job], Finding))),
        warnings=(*warnings, *_other_names(done)),
        windows=tuple(model.window.model_copy(update={"roi": model.roi}) for model in models),
        reused=reused,
        cases=tuple(row for each in assessments for row in each.labels),
        traces=tuple(each.trace for each in assessments),
    )


@dataclass(frozen=True)
class _Steps:
    """What is done for each scan before and after its prediction."""

    models: Sequence[Segmenter]
    folder: Path
    placer: Placer | None
    probabilities: bool
    coding: Coding

    def load(self, job: Job) -> tuple[Identity, LoadedScan] | _Done | Finding:
        """The scan, or the mask that it has already, or the scan's fault."""
        try:
            scan = self.placer.identify(job) if self.placer else Identity(digest_of_files(job.scans), stamp(job.scans))
        except FileError as error:
            return Finding.of(error)
        except OSError as error:
            return Finding(
                file=str(job.scans[0]), message=f"cannot be opened ({error.strerror}). Check its permissions."
            )
        record = self.placer.record_of(job, scan) if self.placer else None
        if record and self._needs_nothing(record, Origin.of_scan(self.models, scan.digest, self.coding)):
            return _Done.of(record, self.folder, is_new=False)
        try:
            loaded = load_scan(self.models, read_image(job.scans))
            require_unchanged(job, scan)
            for model in self.models:
                require_units(model.card, loaded.facts, job.scans[0])
            require_writable(self.folder / job.mask, loaded.scan)
            require_memory(self.models, loaded, self.probabilities)
        except FileError as error:
            return Finding.of(error)
        return scan, loaded

    def write(self, job: Job, scan: Identity, loaded: LoadedScan, prediction: Prediction) -> _Done | Finding:
        origin, card = Origin.of_scan(self.models, scan.digest, self.coding), self.models[0].card
        try:
            if self.placer:
                done = _Done.of(self.placer.place(job, scan, loaded, prediction, self.coding), self.folder, is_new=True)
            else:
                output = mask_output(
                    prediction.mask,
                    loaded.scan,
                    card.labels.names,
                    str(origin),
                    self.coding,
                    regions=card.labels.regions,
                )
                write_output(target := self.folder / job.mask, output, origin)
                done = _Done(target, review_case(job.case, target, card, loaded, prediction), is_new=True)
            if prediction.probabilities is not None:
                output = Output(prediction.probabilities, loaded.scan.header, str(origin))
                write_output(probabilities_of(done.mask), output, origin)
        except Edited as error:
            return Finding(file=error.file, message="was edited while predict ran, and is kept as it is.")
        except OtherModels:
            # A scan's fault costs one mask, but another model's masks in the folder stop the command.
            raise
        except FileError as error:
            return Finding.of(error)
        return done

    def _needs_nothing(self, record: CaseReview, origin: Origin) -> bool:
        is_current = bool(origin.models) and record.predictions[-1].origin == str(origin)
        if record.is_removed or (record.is_untouched and not is_current):
            return False
        return not self.probabilities or is_done(probabilities_of(self.folder / record.mask), origin)


def _flattening(labels: LabelEncoding, target: Path) -> Iterator[Finding]:
    """State the order in which overlapping labels are written to a format that has one value for each voxel."""
    if labels.overlaps and not holds_overlaps(target):
        pairs = dict.fromkeys((own[0], other) for own in labels.overlaps for other in own[1:])
        order = first_few([f"'{labels.names[over]}' over '{labels.names[under]}'" for over, under in pairs], 20)
        message = (
            f"holds one label for each voxel, so the smaller of two is on top: {order}. The volumes are of the whole "
            "structures. To keep those, give --format seg.nrrd, dicom-seg or rtstruct."
        )
        yield Finding(file=str(target), message=message)


def _slanted(jobs: Sequence[Job]) -> Iterator[Finding]:
    message = (
        "was scanned with a tilted gantry. 3D Slicer and ITK-SNAP ignore that in a NIfTI mask, and misplace it. "
        "Leave --format out for a mask that they place rightly."
    )
    for job in jobs:
        if format_by_name(Path(job.mask)) is NIFTI and any(map(is_tilted, job.scans)):
            yield Finding(file=str(job.scans[0]), message=message)


def _other_names(done: dict[Job, _Done]) -> tuple[Finding, ...]:
    """Warn of each mask that is not named after its scan, since a program that pairs them by name would go wrong."""
    found = [
        Finding(file=str(job.scans[0]), message=f"has the mask {each.mask}, which is not named after it.")
        for job, each in done.items()
        if each.mask.name != job.mask
    ]
    for warning in summed(found):
        logger.warning("%s", warning)
    return tuple(found)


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
    if len({model.card.labels.overlaps for model in models}) > 1:
        raise InputError("An ensemble's models must have learned the same overlaps of their labels. Leave one out.")
    for labels, channels in kinds[1:]:
        if (labels, channels) != kinds[0]:
            raise InputError(
                f"An ensemble's models must share labels and channels, but one has {kinds[0][0]} and {kinds[0][1]} "
                f"channel(s), another {labels} and {channels}. Leave one out."
            )
