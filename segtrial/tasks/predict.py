"""Write masks for a file or a folder."""

from pathlib import Path

from segtrial.config import WindowChange
from segtrial.inference.predict import Predictions, predict_files
from segtrial.tasks.artifacts import show_table
from segtrial.tasks.stage import progress, uncached_task
from segtrial.tracking.models import load_segmenters
from segtrial.workspace import Workspace


@uncached_task
def predict(
    model: str, scans: Path, out: Path, window: WindowChange, probabilities: bool, workspace: Path
) -> Predictions:
    segmenters = load_segmenters([model], window, Workspace(workspace))
    with progress("Predicting") as update:
        result = predict_files(segmenters, scans, out, probabilities, update)
    counts = {"Masks": len(result.outputs), "Warnings": len(result.warnings), "Failed": len(result.errors)}
    show_table("masks", [{"Model": model, "Folder": str(out)} | {name: str(count) for name, count in counts.items()}])
    return result
