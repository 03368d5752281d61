"""Write masks for a file or a folder."""

from pathlib import Path

from segtrial.orchestration.stage import progress, uncached_task
from segtrial.prediction.predict import Predictions, predict_files
from segtrial.settings import MaskFormat, WindowChange
from segtrial.storage.workspace import Workspace
from segtrial.tracking.models import load_segmenters


@uncached_task
def predict(
    models: list[str],
    scans: Path,
    out: Path,
    window: WindowChange,
    probabilities: bool,
    workspace: Path,
    part: slice,
    keep_largest: tuple[int, ...] | None = None,
    format: MaskFormat = "same",
) -> Predictions:
    segmenters = load_segmenters(models, window, Workspace(workspace), keep_largest)
    with progress("Predicting") as update:
        return predict_files(segmenters, scans, out, probabilities, update, part, format)
