"""Models by URI or folder, ready to predict."""

from collections.abc import Sequence

from segtrial.config import WindowChange
from segtrial.inference.model import SavedModel
from segtrial.inference.segmenter import Segmenter
from segtrial.tracking.registry import model_folder
from segtrial.workspace import Workspace


def load_segmenters(models: Sequence[str], window: WindowChange, workspace: Workspace) -> list[Segmenter]:
    """Only the card and the weights are read; code inside a model's folder never runs."""
    segmenters = []
    for model in models:
        with model_folder(model, workspace) as folder:
            saved = SavedModel.read(folder)
        segmenters.append(Segmenter.load(saved, window.on(saved.card.window)))
    return segmenters
