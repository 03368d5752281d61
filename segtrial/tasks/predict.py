"""Write masks for a file or a folder."""

from pathlib import Path

from segtrial.orchestration.task_support import progress, uncached_task
from segtrial.prediction.predict import Predictions, predict_and_review
from segtrial.settings import Code, MaskFormat, WindowChange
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
    part: slice | None,
    keep_largest: tuple[int, ...] | None = None,
    format: MaskFormat = "same",
    codes: dict[str, Code] | None = None,
) -> Predictions:
    space = Workspace(workspace)
    segmenters = load_segmenters(models, window, space, keep_largest)
    with progress("Predicting") as update:
        return predict_and_review(
            segmenters, scans, out, space, update, probabilities=probabilities, format=format, part=part, codes=codes
        )
