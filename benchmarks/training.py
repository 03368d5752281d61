"""Training through the library alone, with neither Prefect nor MLflow."""

import statistics
import tempfile
from pathlib import Path

from segtrial import library
from segtrial.data.splits import split_cases
from segtrial.inference.segmenter import Segmenter
from segtrial.inference.validation import Validator, prepare_cases
from segtrial.models.saved import SavedModel
from segtrial.runs.inputs import survey_of
from segtrial.settings import Settings, Window
from segtrial.storage.workspace import Workspace


def train_directly(data: Path, settings: Settings, folder: Path) -> library.TrainedRun:
    """A new run, with `folder` as the workspace."""
    return library.train_model(library.prepare(data, settings, workspace=folder), tempfile.mkdtemp(dir=folder))


def held_out_dice(
    data: Path, settings: Settings, folder: Path, model: SavedModel, window: Window | None = None
) -> float:
    workspace, segmenter = Workspace.open(folder), Segmenter.load(model, window)
    cases = prepare_cases(
        segmenter, split_cases(survey_of(data, workspace, settings), settings, workspace).validation, workspace
    )
    return statistics.mean(Validator(segmenter, workspace).dice_by_label(cases).values())
