"""Measure one candidate of `tune` in a process of its own, which may run out of memory without harm."""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from threadpoolctl import threadpool_limits

from segtrial.config import Window
from segtrial.data.cache import Cache
from segtrial.data.facts import CaseFacts
from segtrial.errors import SegtrialError
from segtrial.evaluation.sweep import Candidate
from segtrial.inference.loading import read_model
from segtrial.inference.segmenter import Segmenter
from segtrial.training.validation import Validator
from segtrial.workspace import Stored, Workspace

_WATCH_SECONDS = 0.02


class Job(Stored):
    model: Path
    workspace: Path
    cases: tuple[CaseFacts, ...]
    """Prepared already."""
    window: Window
    candidate: Candidate


def measure(job: Job, memory_mb: float, limit_seconds: float) -> Candidate:
    """The job's candidate with its figures, or with the reason that it has none."""
    with tempfile.TemporaryDirectory() as folder, (Path(folder) / "log").open("w+") as log:
        job.write(path := Path(folder) / "job.json")
        command = [sys.executable, "-P", "-m", __name__, str(path)]
        child, peak, error = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT), 0.0, None
        deadline = time.monotonic() + limit_seconds
        try:
            while child.poll() is None and not error:
                with suppress(psutil.NoSuchProcess):
                    peak = max(peak, child.memory_info().rss / 1e6)
                if peak > memory_mb:
                    error = f"It ran out of memory: it needs over {memory_mb:,.0f} MB."
                elif time.monotonic() > deadline:
                    error = f"It was stopped after {limit_seconds:.0f} seconds, far slower than the first."
                time.sleep(_WATCH_SECONDS)
        finally:
            with suppress(psutil.NoSuchProcess):
                child.kill()
            child.wait()
        if not error and child.returncode:
            log.seek(0)
            killed = child.returncode < 0
            error = "The system ended it, most likely for its memory." if killed else log.read().strip().split("\n")[-1]
        if error:
            return job.candidate.model_copy(update={"error": error})
        return Job.read(path).candidate.model_copy(update={"peak_memory_mb": peak})


@threadpool_limits.wrap(limits=1, user_api="blas")
def _work(path: Path) -> None:
    job = Job.read(path)
    window = job.window.model_copy(update=job.candidate.model_dump(include={"roi", "overlap", "batch"}))
    segmenter, workspace = Segmenter.load(read_model(job.model), window), Workspace(job.workspace)
    card = segmenter.card
    cases = [Cache(workspace, card.plan.resampling, card.labels).locate(case) for case in job.cases]
    # Tracing happens once however many scans follow, so it is not timed.
    segmenter.predictor(np.zeros((window.batch, *segmenter.roi, len(card.normalisation)), np.float32))
    validator = Validator(segmenter, workspace)
    dice = float(np.mean(list(validator.dice_by_label(cases).values())))
    candidate = job.candidate.model_copy(update={"dice": dice, "seconds": validator.seconds / len(cases)})
    job.model_copy(update={"candidate": candidate}).write(path)


if __name__ == "__main__":
    # If memory runs out before the watcher sees it, Linux should end this process and no other.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    try:
        _work(Path(sys.argv[1]))
    except SegtrialError as failure:
        sys.exit(str(failure))
