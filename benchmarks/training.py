"""Training through the library alone, with neither Prefect nor MLflow."""

import statistics
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.versus.side import median_step_seconds
from segtrial import library
from segtrial.data.splits import split_cases
from segtrial.inference.segmenter import Segmenter
from segtrial.inference.validation import Validator, prepare_cases
from segtrial.models.saved import SavedModel
from segtrial.networks.runtime import tf
from segtrial.runs.inputs import survey_of
from segtrial.settings import Settings, Window
from segtrial.storage.workspace import Workspace
from segtrial.training.learner import Learner
from segtrial.training.patches.group import Group
from segtrial.training.patches.sampler import PatchSampler
from segtrial.training.records import TeacherFindings
from segtrial.training.stream import Stream


def train_directly(data: Path, settings: Settings, folder: Path) -> library.TrainedRun:
    """A new run, with `folder` as the workspace."""
    return library.train_model(library.prepare(data, settings, workspace=folder), tempfile.mkdtemp(dir=folder))


def batches_of(patches: PatchSampler, device: str | None = None) -> Iterator[Sequence[Group]]:
    """Each step's input, drawn ahead and copied to `device` as the training loop does it."""
    return map(
        patches.finish,
        Stream(lambda step: (patches.draw(step, TeacherFindings()),), 0, device, patches.variable_length_fields),
    )


def step_seconds(learner: Learner, batches: Iterator[Sequence[Group]], steps: int) -> float:
    """A step only queues work on the device. Reading the losses waits for it, and is timed too."""
    # Copying these to a GPU at each step would wait for the step before.
    progress, rate = tf.identity(0.5), tf.identity(1e-3)
    return median_step_seconds(lambda: learner.step(next(batches), progress, rate), learner.read, steps)


def held_out_dice(
    data: Path, settings: Settings, folder: Path, model: SavedModel, window: Window | None = None
) -> float:
    workspace, segmenter = Workspace.open(folder), Segmenter.load(model, window)
    cases = prepare_cases(
        segmenter, split_cases(survey_of(data, workspace, settings), settings, workspace).validation, workspace
    )
    return statistics.mean(Validator(segmenter, workspace).dice_by_label(cases).values())
