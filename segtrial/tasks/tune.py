"""Try scan windows on held-out cases, and log the candidates and the one that is recommended."""

from pathlib import Path

from segtrial.data.survey import Survey
from segtrial.orchestration.artifacts import show_picture, show_table
from segtrial.orchestration.task_support import progress, uncached_task
from segtrial.reporting.plots import plot_sweep
from segtrial.settings import Sweep, Window
from segtrial.storage.tables import to_csv
from segtrial.tracking.outbox import RunLog
from segtrial.tuning.candidates import Candidate, candidate_rows
from segtrial.tuning.search import search_windows, write_recommendation


@uncached_task
def sweep(
    model: Path, survey: Path, names: list[str], window: Window, tune: Sweep, log: RunLog
) -> tuple[list[Candidate], Candidate, Path]:
    """Returns the candidates, the recommended one, and the settings file that holds it."""
    with progress("Tuning") as update:
        candidates = search_windows(model, Survey.read(survey).named(names), window, tune, log.workspace, update)
    log.files({"candidates.csv": to_csv([each.model_dump() for each in candidates])})
    best, path = write_recommendation(candidates, window, tune, log.workspace, log.run_id)
    plot = plot_sweep(candidates, best)
    log.files({"trade-off.png": plot, "recommended.yaml": path.read_bytes()})
    log.metrics(best.model_dump(include={"dice", "seconds", "peak_memory_mb"}))
    show_table("candidates", candidate_rows(candidates))
    show_picture("trade-off", plot, "Dice against time")
    return candidates, best, path
