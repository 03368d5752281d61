"""The search for faster scan windows: first sizes and overlaps, then batches with the best of those."""

import itertools
import logging
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import psutil
from threadpoolctl import threadpool_limits

from segtrial.data.facts import CaseFacts
from segtrial.data.survey import Survey
from segtrial.errors import FileError, SegtrialError
from segtrial.evaluation.lesions import LESION_METRICS
from segtrial.inference.segmenter import Segmenter
from segtrial.inference.validation import Validator, prepare_cases
from segtrial.models.loading import read_model
from segtrial.models.saved import SavedModel
from segtrial.planning.architecture import require_multiple
from segtrial.runs.leakage import scorable_cases
from segtrial.settings import Sweep, Window
from segtrial.settings.files import to_yaml
from segtrial.settings.types import Frozen
from segtrial.storage.records import atomic_write, digest
from segtrial.storage.workspace import Workspace
from segtrial.system.machine import Progress
from segtrial.system.processes import ProcessDied, in_own_process
from segtrial.tuning.candidates import Candidate, growing_rois, recommend

logger = logging.getLogger(__name__)

_FREE_MEMORY_FRACTION = 0.8
_SLOWER_THAN_FIRST = 10


class Job(Frozen):
    """One candidate to measure."""

    model: Path
    workspace: Path
    cases: tuple[CaseFacts, ...]
    window: Window
    candidate: Candidate


def cases_for_sweep(
    survey: Survey, segmenter: Segmenter, sweep: Sweep, workspace: Workspace
) -> tuple[list[CaseFacts], int]:
    """A few unseen cases with foreground, and how many the model learned from. A bad request is refused here."""
    for roi in sweep.rois:
        require_multiple("window", roi, segmenter.card.plan.network.multiple)
    cases, left_out = scorable_cases(survey, segmenter.card, workspace, testing=False)
    values = {value for label in segmenter.card.labels for value in label.values}
    cases = [case for case in cases if case.mask and not values.isdisjoint(case.mask.counts)]
    cases.sort(key=lambda case: digest(case.name))
    if not cases:
        raise FileError(survey.dataset.source, "has no unseen case with foreground to measure Dice on. Add one.")
    segmenter.require_channels(cases[0].image, str(cases[0].case.images[0]))
    return cases[: sweep.cases], left_out


def search_windows(
    model: Path, cases: Sequence[CaseFacts], window: Window, sweep: Sweep, workspace: Workspace, progress: Progress
) -> list[Candidate]:
    """Every candidate that was tried, with its figures or its error. The first is the model's own."""
    loaded = read_model(model)
    segmenter = Segmenter.load(loaded, window)
    own = Candidate(roi=segmenter.roi, overlap=window.overlap, batch=window.batch)
    prepare_cases(segmenter, cases, workspace)
    largest = np.max([segmenter.searched_shape(case.image) for case in cases], axis=0).tolist()
    fixed = not isinstance(loaded, SavedModel) and loaded.fixed_roi
    rois = sweep.rois or ([own.roi] if fixed else growing_rois(own.roi, loaded.card.plan.network.multiple, largest))
    # Each gets a batch of about as many voxels. A planned window that covers every scan needs only one overlap.
    sizes = [
        Candidate.model_validate({"roi": roi, "overlap": overlap, "batch": _batch_like(own, roi)})
        for roi, overlap in itertools.product(rois, sweep.overlaps)
        if overlap == sweep.overlaps[0] or sweep.rois or (np.array(roi) < largest).any()
    ]
    free_mb = _FREE_MEMORY_FRACTION * psutil.virtual_memory().available / 1e6
    memory_mb = 1000 * sweep.memory_gb if sweep.memory_gb else free_mb
    done: dict[Candidate, Candidate] = {}
    limit_seconds = math.inf

    def attempt(candidate: Candidate) -> None:
        nonlocal limit_seconds
        if candidate in done:
            return
        job = Job(model=model, workspace=workspace.root, cases=tuple(cases), window=window, candidate=candidate)
        started = time.monotonic()
        found = done[candidate] = measure(job, memory_mb, limit_seconds)
        if found.error:
            logger.warning("%s: %s", found.name, found.error)
        elif limit_seconds == math.inf:
            limit_seconds = _SLOWER_THAN_FIRST * (time.monotonic() - started)
        progress(len(done) / (1 + len(sizes) + len(sweep.batches)))

    for candidate in (own, *sizes):
        attempt(candidate)
    if best := recommend(list(done.values()), sweep.dice_tolerance):
        for batch in sweep.batches:
            attempt(Candidate(roi=best.roi, overlap=best.overlap, batch=batch))
    return list(done.values())


def write_recommendation(
    candidates: Sequence[Candidate], window: Window, sweep: Sweep, workspace: Workspace, name: str
) -> tuple[Candidate, Path]:
    """The recommended candidate, and a settings file that holds it."""
    if (best := recommend(candidates, sweep.dice_tolerance)) is None:
        raise SegtrialError(f"No candidate ran to its end. The model's own: {candidates[0].error}")
    with atomic_write(path := workspace.root / "tuning" / f"{name}.yaml") as file:
        file.write(to_yaml({"window": best.on(window).model_dump(mode="json")}).encode())
    return best, path


def measure(job: Job, memory_mb: float, limit_seconds: float) -> Candidate:
    """The job's candidate with its figures, or with the reason that it has none."""
    limits = _Limits(memory_mb, limit_seconds)
    try:
        figures = in_own_process(_figures, job, monitor=limits.check)
    except ProcessDied as error:
        return job.candidate.model_copy(update={"error": f"{error} Most likely it ran out of memory."})
    except SegtrialError as error:
        return job.candidate.model_copy(update={"error": str(error)})
    return job.candidate.model_copy(update=figures | {"peak_memory_mb": limits.peak_mb})


@dataclass
class _Limits:
    memory_mb: float
    seconds: float
    peak_mb: float = 0.0
    started: float = field(default_factory=time.monotonic)

    def check(self, pid: int) -> None:
        with suppress(psutil.NoSuchProcess):
            self.peak_mb = max(self.peak_mb, psutil.Process(pid).memory_info().rss / 1e6)
        if self.peak_mb > self.memory_mb:
            raise SegtrialError(f"It ran out of memory: it needs over {self.memory_mb:,.0f} MB.")
        if time.monotonic() - self.started > self.seconds:
            raise SegtrialError(f"It was stopped after {self.seconds:.0f} seconds, far slower than the first.")


def _figures(job: Job) -> dict[str, float | None]:
    """The candidate's Dice and seconds, and its lesion figures if the model has a label that is a lesion."""
    # If memory runs out before the limit is noticed, Linux should end this process and no other.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    window, workspace = job.candidate.on(job.window), Workspace(job.workspace)
    segmenter = Segmenter.load(read_model(job.model), window)
    cases = prepare_cases(segmenter, job.cases, workspace)
    # Tracing and compiling happen only for the first few scans, however many follow, so they are not timed.
    if segmenter.blender.device:
        for case in cases:
            segmenter.classes(case.image(), case.facts.image)
    else:
        segmenter.blender.predictor(np.zeros((window.batch, *segmenter.roi, segmenter.card.channels), np.float32))
    validator = Validator(segmenter, workspace)
    with threadpool_limits(limits=1, user_api="blas"):
        scores = validator.overlap_scores(cases)
    summary = scores.summary()
    lesions = {name: summary[name] for name in LESION_METRICS if scores.lesion_labels}
    return {"dice": scores.mean_dice(), "seconds": validator.seconds / len(cases), **lesions}


def _batch_like(own: Candidate, roi: tuple[int, ...]) -> int:
    return min(max(1, round(own.batch * math.prod(own.roi) / math.prod(roi))), 1024)
