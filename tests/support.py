"""Small files and models for the tests."""

import shutil
import textwrap
from pathlib import Path

import nibabel as nib
import numpy as np

from segtrial.data.cache import Cache
from segtrial.data.layouts import find_cases
from segtrial.data.survey import survey_data
from segtrial.settings import Settings
from segtrial.storage.workspace import Workspace

TINY = {
    "steps": 4,
    "epoch_steps": 2,
    "patch": [16, 16, 16],
    "spacing": [4, 4, 4],
    "network": {"levels": [{"channels": 8}]},
}
TINY_PAIRS = ["epoch_steps=2", "patch=16,16,16", "spacing=4,4,4", "network.levels=[{channels: 8}]"]


def tiny(**changes):
    return Settings.model_validate(TINY | changes)


def save(path, voxels, affine=None, kind=nib.Nifti1Image):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(kind(voxels, np.eye(4) if affine is None else affine, dtype=voxels.dtype), path)
    return path


def load(path):
    return np.asarray(nib.load(path).dataobj)


def blob(seed=0, shape=(12, 10, 8), values=(1,)):
    """A noisy image, and the mask of its bright boxes."""
    mask = np.zeros(shape, np.uint8)
    for index, value in enumerate(values):
        mask[2 + 2 * index : 4 + 2 * index, 2:7, shape[2] // 4 : shape[2] // 2 + 1] = value
    return (np.random.default_rng(seed).integers(0, 50, shape) + 100 * (mask > 0)).astype(np.int16), mask


def write_cases(root, count=5, images="images", labels="labels", first=0, **blob_options):
    for index in range(first, first + count):
        image, mask = blob(index, **blob_options)
        save(root / images / f"case{index}.nii.gz", image)
        if labels:
            save(root / labels / f"case{index}.nii.gz", mask)
    return root


def survey(data, workspace):
    return survey_data(find_cases(data), workspace)


def messages(findings):
    return "\n".join(map(str, findings))


def set_up(data, workspace, settings, on_device=False):
    """The split, cache, card and patches of a run, as its tasks would make them."""
    from segtrial import library
    from segtrial.training.cases import cases_to_pseudo_label
    from segtrial.training.patches.sampler import PatchSampler

    prepared = library.prepare(data, settings, workspace=workspace.root)
    split, card = prepared.data.split, prepared.card
    pools = prepared.cached(split.labelled), prepared.cached(cases_to_pseudo_label(split, prepared.recipe.method))
    cache = Cache(workspace, card.plan.resampling, card.labels)
    return split, cache, card, PatchSampler(*pools, card, prepared.recipe, on_device)


def assert_exit(done, code, *said):
    """A command of the `cli` fixture ended with this code, and said these texts. A failure shows its message."""
    assert done.code == code, done.err
    for text in said:
        assert text in done.err, f"{text!r} is not in:\n{done.err}"


def assert_same_arrays(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_array_equal(ours[name], theirs[name], name)


def learner_for(card, settings, *more, **options):
    """A learner for the card's plan, whatever the settings would plan."""
    from segtrial.training.learner import Learner
    from segtrial.training.recipe import optimisation_for
    from segtrial.training.records import Recipe

    optimisation = optimisation_for(settings, card.plan.network.name, workspace=None)
    own = {"method": settings.method, "loss": settings.loss, "plan": card.plan, "locator": None, "ct": (), "inputs": ""}
    return Learner(card, Recipe(**dict(optimisation), **own), *more, **options)


def state_of(learner):
    return {name: tensor.numpy() for name, tensor in learner.snapshot().items()}


def losses_of(learner, groups, progress, learning_rate):
    """Make one step."""
    losses, _ = learner.read([learner.step(groups, progress, learning_rate)])
    return {name: values[0] for name, values in losses.items()}


class Recorder:
    def __init__(self):
        self.epochs = []

    def on_step(self, progress):
        pass

    def on_epoch(self, epoch):
        self.epochs.append(epoch)


def thresholding(card, window=None, level=0.5):
    """A segmenter whose predictor marks normalised voxels above `level` as the last class."""
    from segtrial.inference.segmenter import Segmenter

    def predictor(windows):
        scores = np.zeros((*windows.shape[:-1], len(card.labels) + 1), np.float32)
        scores[..., -1] = 1 / (1 + np.exp(np.clip(4 * (level - windows[..., 0]), -50, 50)))
        scores[..., 0] = 1 - scores[..., -1]
        return scores

    return Segmenter(card, predictor, window)


EXAMPLES = Path(__file__).parents[1] / "examples"
PLUGIN_HEAD = "from segtrial import extend\nimport keras, tensorflow as tf\nfrom keras import layers\n"


def write_plugin(folder, body, name="mine.py"):
    """Its path as text. The body starts on line 4."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(PLUGIN_HEAD + textwrap.dedent(body).lstrip("\n"))
    return str(folder / name)


def for_blobs(**changes):
    """Settings for the scans of `write_cases`."""
    return tiny(**{"spacing": [1, 1, 1], "patch": [12, 10, 8], "keep_largest": []} | changes)


def with_same_secret(workspace, folder):
    """A new workspace whose models' cards can equal those of `workspace`. A card's roster depends on the secret."""
    other = Workspace.open(folder)
    shutil.copytree(workspace.subjects, other.subjects, dirs_exist_ok=True)
    return other
