"""Try scan windows on held-out cases, and log the candidates and the one that is recommended."""

from pathlib import Path

from segtrial.config import Sweep, Window
from segtrial.config_file import to_yaml
from segtrial.data.survey import Survey
from segtrial.errors import SegtrialError
from segtrial.experiments.candidates import Candidate, recommend
from segtrial.experiments.tuning import search_windows
from segtrial.orchestration.artifacts import show_picture, show_table
from segtrial.orchestration.stage import progress, uncached_task
from segtrial.reporting.plots import plot_sweep
from segtrial.reporting.tables import to_csv
from segtrial.storage import atomic_write
from segtrial.tracking.outbox import RunLog


@uncached_task
def sweep(
    model: Path, survey: Path, names: list[str], window: Window, tune: Sweep, log: RunLog
) -> tuple[list[Candidate], Candidate, Path]:
    """Returns the candidates, the recommended one, and the settings file that holds it."""
    with progress("Tuning") as update:
        candidates = search_windows(model, Survey.read(survey).named(names), window, tune, log.workspace, update)
    log.files({"candidates.csv": to_csv([each.model_dump() for each in candidates])})
    if (best := recommend(candidates, tune.dice_tolerance)) is None:
        raise SegtrialError(f"No candidate ran to its end. The model's own: {candidates[0].error}")
    text, plot = to_yaml({"window": best.on(window).model_dump(mode="json")}), plot_sweep(candidates, best)
    with atomic_write(path := log.workspace.root / "tuning" / f"{log.run_id}.yaml") as file:
        file.write(text.encode())
    log.files({"trade-off.png": plot, "recommended.yaml": text})
    log.metrics(best.model_dump(include={"dice", "seconds", "peak_memory_mb"}))
    show_table("candidates", [each.row() for each in candidates])
    show_picture("trade-off", plot, "Dice against time")
    return candidates, best, path
