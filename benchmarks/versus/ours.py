"""segtrial's side of each stage."""

import itertools
import tempfile
from collections.abc import Sequence
from pathlib import Path

import nibabel as nib
import numpy as np

from benchmarks.versus import side


def bed(bed: str, public: str, folder: str) -> dict:
    from benchmarks.accuracy import build

    return {"data": str(build(bed, Path(public), Path(folder))[0])}


def train(data: str, scratch: str, **settings: object) -> dict:
    """With default settings but those given. Dice is on the held-out cases."""
    from benchmarks.training import held_out_dice, train_directly
    from segtrial.models.saved import SavedModel
    from segtrial.settings import Settings

    chosen = Settings.model_validate(settings)
    trained = train_directly(Path(data), chosen, Path(scratch))
    dice = held_out_dice(Path(data), chosen, Path(scratch), SavedModel.read(trained.model))
    return {"dice": dice, "seconds": trained.train_seconds, "steps": trained.steps}


def train_and_save(data: str, scratch: str, model: str, **settings: object) -> dict:
    from benchmarks.training import train_directly
    from segtrial.models.saved import SavedModel
    from segtrial.settings import Settings

    trained = train_directly(Path(data), Settings.model_validate(settings), Path(scratch))
    SavedModel.read(trained.model).write(Path(model))
    plan = trained.prepared.card.plan
    return {"steps": trained.steps, "patch": plan.patch, "spacing_mm": plan.resampling.spacing}


def export(model: str, file: str) -> dict:
    from segtrial.models.onnx_export import write_onnx
    from segtrial.models.saved import SavedModel

    Path(file).unlink(missing_ok=True)
    write_onnx(SavedModel.read(Path(model)), Path(file))
    return {}


def agreement(masks: list[str]) -> dict:
    first, second = (np.asarray(nib.Nifti1Image.from_filename(path).dataobj) for path in masks)
    if not (foreground := np.count_nonzero(first) + np.count_nonzero(second)):
        raise ValueError("Both masks are empty, so they do not show that the two sides compute the same.")
    dice = 2 * np.count_nonzero((first == second) & (first > 0)) / foreground
    return {"dice": float(dice), "different_voxels": int(np.count_nonzero(first != second))}


def held_out(data: str, scratch: str) -> dict:
    from segtrial.data.splits import split_cases
    from segtrial.runs.inputs import survey_of
    from segtrial.settings import Settings
    from segtrial.storage.workspace import Workspace

    workspace = Workspace.open(scratch)
    return split_cases(survey_of(Path(data), workspace, Settings()), Settings(), workspace).names()


def dice(data: str, scratch: str, model: str, shortcuts: bool, labels: dict | None) -> dict:
    from benchmarks.training import held_out_dice
    from segtrial.models.saved import SavedModel
    from segtrial.settings import Settings

    saved = SavedModel.read(Path(model))
    window = saved.card.window.model_copy(update={"skip_air": shortcuts, "coarse_pass": shortcuts})
    return {"dice": held_out_dice(Path(data), Settings(labels=labels), Path(scratch), saved, window)}


def step(
    precision: str, patch: Sequence[int] = side.STEP_PATCH, levels: Sequence[dict] = side.STEP_LEVELS, steps: int = 8
) -> dict:
    """On one batch that is already on the device."""
    from benchmarks.training import batches_of, step_seconds
    from segtrial import library
    from segtrial.data.phantoms import write_phantoms
    from segtrial.planning.architecture import training_flops
    from segtrial.training.learner import Learner
    from segtrial.training.patches.sampler import PatchSampler

    # The real patch comes later. Before a large one, the planner would spend a compilation on seeing that it fits.
    smallest = np.prod([level["stride"] for level in levels], axis=0).tolist()
    plan = {"patch": smallest, "batch": side.STEP_BATCH, "groups": 1, "network": {"levels": levels}}
    settings = library.Settings.model_validate(plan | {"steps": 1, "precision": precision, "optimiser": "adamw"})
    with tempfile.TemporaryDirectory() as folder:
        run = library.prepare(write_phantoms(Path(folder, "phantoms"), 5), settings, workspace=Path(folder, "work"))
        card = run.card.with_stage(plan=run.card.plan.model_copy(update={"patch": tuple(patch)}))
        learner, patches = (
            Learner(card, run.recipe),
            PatchSampler(run.cached(run.data.split.labelled), [], card, run.recipe),
        )
        groups = next(batches_of(patches, learner.input_device))
        seconds = step_seconds(learner, itertools.repeat(groups), steps)
    return {
        "seconds": seconds,
        "weights": sum(weight.size for weight in learner.weights().values()),
        "precision": run.recipe.precision,
        "gflops": side.STEP_BATCH * training_flops(patch, card.plan.levels, 1) / seconds / 1e9,
    }


def machine() -> dict:
    from segtrial.networks.precision import fastest_precision
    from segtrial.planning.speed import measured_speed
    from segtrial.storage.workspace import Workspace
    from segtrial.system.machine import processor_name, usable_cores

    with tempfile.TemporaryDirectory() as folder:
        gflops = measured_speed(Workspace.open(folder)) / 1e9
    return {"name": processor_name(), "cores": usable_cores(), "gflops": gflops, "precision": fastest_precision()}


def prepare(scan: str) -> dict:
    from segtrial.data.cache import resample_scan
    from segtrial.data.facts import image_facts
    from segtrial.data.resampling import Resampling
    from segtrial.data.scans import read_image

    def work() -> np.ndarray:
        image = read_image([Path(scan)])
        return resample_scan(image, image_facts(image, hashed=False), Resampling(spacing=side.SPACING_MM))

    return {"seconds": side.median_seconds(work, 2)}


def predict(model: str, scan: str, out: str, shortcuts: bool) -> dict:
    from segtrial.inference.segmenter import Segmenter
    from segtrial.models.saved import SavedModel
    from segtrial.prediction.predict import predict_files

    saved = SavedModel.read(Path(model))
    window = saved.card.window.model_copy(update={"skip_air": shortcuts, "coarse_pass": shortcuts})
    # MONAI's side has no post-processing either.
    segmenter = Segmenter.load(saved, window, keep_largest=())

    def work() -> None:
        Path(out).unlink(missing_ok=True)
        if errors := predict_files([segmenter], Path(scan), Path(out)).errors:
            raise RuntimeError(errors[0])

    return side.time_and_memory(work)


def metrics(predictions: str, references: str) -> dict:
    import time

    from segtrial.evaluation.folders import score_folders

    started = time.perf_counter()
    rows = score_folders(Path(predictions), Path(references))[0].cases
    return {"seconds": time.perf_counter() - started, "values": [[r.dice, r.hd95_mm, r.assd_mm, r.nsd] for r in rows]}


if __name__ == "__main__":
    side.serve(globals())
