"""Try scan windows on held-out cases: first sizes and overlaps, then batches with the best of those."""

import itertools
import logging
import math
import time
from pathlib import Path

import numpy as np
import psutil

from segtrial.config import Sweep, Window
from segtrial.data.architecture import total_stride
from segtrial.data.cache import Cache
from segtrial.data.survey import Survey
from segtrial.evaluation.sweep import Candidate, growing_rois, recommend
from segtrial.inference.foreign import ForeignModel
from segtrial.inference.loading import read_model
from segtrial.tasks.stage import progress, uncached_task
from segtrial.training.window_trial import Job, measure
from segtrial.workspace import Workspace

logger = logging.getLogger(__name__)

_FREE_MEMORY_SHARE = 0.8
_SLOWER_THAN_FIRST = 10


@uncached_task
def sweep(model: Path, survey: Path, names: list[str], window: Window, tune: Sweep, workspace: Path) -> list[Candidate]:
    """The first candidate is the model's own."""
    loaded = read_model(model)
    card, cases = loaded.card, tuple(case for case in Survey.read(survey).labelled if case.name in names)
    with progress("Preparing") as update:
        prepared = Cache(Workspace(workspace), card.plan.resampling, card.labels).prepare(cases, update)
    own = Candidate(roi=window.roi or card.plan.patch, overlap=window.overlap, batch=window.batch)
    largest = np.max([case.image().shape[:3] for case in prepared], axis=0).tolist()
    fixed = isinstance(loaded, ForeignModel) and loaded.fixed_roi
    rois = tune.rois or ([own.roi] if fixed else growing_rois(own.roi, total_stride(card.plan.levels), largest))
    memory_mb = (
        1000 * tune.memory_gb if tune.memory_gb else _FREE_MEMORY_SHARE * psutil.virtual_memory().available / 1e6
    )

    # Each with a batch of about as many voxels, and one overlap where a single window covers every scan.
    first = [
        Candidate.model_validate({"roi": roi, "overlap": overlap, "batch": _batch_like(own, roi)})
        for roi, overlap in itertools.product(rois, tune.overlaps)
        if overlap == tune.overlaps[0] or tune.rois or (np.array(roi) < largest).any()
    ]
    done: dict[Candidate, Candidate] = {}
    limit = math.inf
    with progress("Tuning") as update:

        def attempt(candidate: Candidate) -> None:
            nonlocal limit
            if candidate not in done:
                job = Job(model=model, workspace=workspace, cases=cases, window=window, candidate=candidate)
                started = time.monotonic()
                found = done[candidate] = measure(job, memory_mb, limit)
                if found.error:
                    logger.warning("%s: %s", found.name, found.error)
                elif limit == math.inf:
                    limit = _SLOWER_THAN_FIRST * (time.monotonic() - started)
                update(len(done) / (1 + len(first) + len(tune.batches)))

        for candidate in (own, *first):
            attempt(candidate)
        if best := recommend(list(done.values()), tune.dice_tolerance):
            for batch in tune.batches:
                attempt(Candidate(roi=best.roi, overlap=best.overlap, batch=batch))
    return list(done.values())


def _batch_like(own: Candidate, roi: tuple[int, ...]) -> int:
    return min(max(1, round(own.batch * math.prod(own.roi) / math.prod(roi))), 1024)
