"""segtrial's side of each stage."""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks.versus import side


def train(data: str, scratch: str, model: str = "", **settings: object) -> dict:
    """With default settings but those given. Dice is on the held-out cases."""
    from benchmarks.training import held_out_dice, train_directly
    from segtrial.models.saved import SavedModel
    from segtrial.settings import Settings

    chosen = Settings.model_validate(settings)
    trained = train_directly(Path(data), chosen, Path(scratch))
    saved = SavedModel.read(trained.model)
    if model:
        saved.write(Path(model))
    return {"dice": held_out_dice(Path(data), chosen, Path(scratch), saved), "seconds": trained.train_seconds}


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


def step(precision: str) -> dict:
    from segtrial.data.phantoms import write_phantoms
    from segtrial.planning.architecture import training_flops
    from segtrial.settings import Settings
    from segtrial.storage.workspace import Workspace
    from segtrial.training.learner import Learner
    from tests.support import set_up

    levels = [{"channels": count} for count in side.STEP_CHANNELS]
    settings = Settings(
        steps=1,
        patch=side.STEP_PATCH,
        batch=side.STEP_BATCH,
        network={"levels": levels},
        precision=precision,
        optimiser="adamw",
    )
    with tempfile.TemporaryDirectory() as folder:
        workspace = Workspace.open(folder)
        *_, card, patches = set_up(write_phantoms(workspace.root / "phantoms", 5), workspace, settings)
        learner, groups = Learner(card, settings), next(iter(patches.dataset(0)))
        seconds = side.median_seconds(lambda: learner.step(groups, 0.5, 1e-3), 40)
    return {
        "seconds": seconds,
        "gflops": side.STEP_BATCH * training_flops(card.plan.patch, card.plan.levels, 1) / seconds / 1e9,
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
        predict_files([segmenter], Path(scan), Path(out))

    return side.time_and_memory(work)


def metrics(predictions: str, references: str) -> dict:
    import time

    from segtrial.evaluation.folders import score_folders

    started = time.perf_counter()
    rows = score_folders(Path(predictions), Path(references)).cases
    return {"seconds": time.perf_counter() - started, "values": [[r.dice, r.hd95_mm, r.assd_mm, r.nsd] for r in rows]}


if __name__ == "__main__":
    side.serve(globals())
