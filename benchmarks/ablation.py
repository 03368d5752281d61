"""From a plain pipeline to segtrial's, one optimisation at a time, on full-size CT.

    python -m benchmarks.ablation DATA MODEL

DATA is a case list with held-out cases, and MODEL the folder of a one-stage model trained on it, whose plan every row
uses. The work is an epoch of 100 steps and the validation of one scan. Steps are timed a few times and multiplied.
"""

import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from unittest import mock

import nibabel as nib
import numpy as np
from scipy import ndimage
from threadpoolctl import threadpool_limits

from benchmarks.training import batches_of, step_seconds
from benchmarks.versus.side import median_seconds
from segtrial import library
from segtrial.data.cache import PreparedCase
from segtrial.inference.segmenter import Segmenter
from segtrial.inference.windows import WindowGrid, blend
from segtrial.models.network import as_predictor, load_network, prediction_precision
from segtrial.models.predictors import Predictor
from segtrial.models.saved import SavedModel
from segtrial.networks.runtime import has_gpu
from segtrial.training.learner import Learner
from segtrial.training.patches import sampler

STEPS = 100

Row = tuple[str, float | None, float | None]
"""A name, and the seconds of a step and of a validation. None where they are those of the row before."""


def read_plainly(case: PreparedCase, mask: bool = False) -> np.ndarray:
    """The image or the mask on the model's grid, with nibabel and SciPy."""
    path = case.facts.case.label if mask else case.facts.case.images[0]
    voxels = nib.as_closest_canonical(nib.load(str(path))).get_fdata(dtype=np.float32)
    return ndimage.zoom(voxels, np.divide(case.image().shape[:3], voxels.shape), order=0 if mask else 1)[..., None]


def stock_rows(run: library.PreparedRun, held_out: PreparedCase) -> Iterator[Row]:
    # After segtrial, so that stock layers too run with oneDNN on.
    from benchmarks.stock import stock_unet

    plan, cases = run.card.plan, run.cached(run.data.split.labelled)
    patches = sampler.PatchSampler(cases, [], run.card, run.recipe, on_device=False)
    stock = stock_unet(plan.patch, plan.levels, run.card.labels.classes)

    def step(group: Callable, reading: bool = False) -> None:
        for case in cases[: plan.batch * reading]:
            read_plainly(case)
            read_plainly(case, mask=True)
        stock.train_on_batch(*group()[:2])

    def validation(volume: Callable) -> None:
        grid = WindowGrid(np.asarray(volume(), np.float32), plan.patch, overlap=0.5)
        scores = np.concatenate(list(blend(grid, stock.predict_on_batch, batch=1)), axis=2)
        zoom = np.divide(held_out.facts.image.shape, scores.shape[:3])
        np.argmax([ndimage.zoom(scores[..., index], zoom, order=1) for index in range(scores.shape[3])], axis=0)

    drawn = partial(patches.group, 0)
    reading = median_seconds(partial(validation, partial(read_plainly, held_out)), 1)
    yield "plain", median_seconds(partial(step, drawn, reading=True), 2), reading
    cached = median_seconds(partial(validation, held_out.image), 1)
    yield "resample once, into a mapped cache", median_seconds(partial(step, drawn), 4), cached
    batches = batches_of(patches)
    yield "prefetch", median_seconds(partial(step, lambda: next(batches)[0]), 4), None


def training_rows(run: library.PreparedRun, timed_steps: int, gpu_rows: bool) -> Iterator[Row]:
    cases = run.cached(run.data.split.labelled)

    def learner_with(precision: str, xla: bool) -> Learner:
        request = run.recipe.request.model_copy(update={"xla": xla})
        return Learner(run.card, run.recipe.model_copy(update={"precision": precision, "request": request}))

    def step(learner: Learner, on_device: bool = False) -> float:
        patches = sampler.PatchSampler(cases, [], run.card, run.recipe, on_device)
        return step_seconds(learner, batches_of(patches, learner.input_device), timed_steps)

    yield "tuned layers in training", step(learner_with("float32", xla=False)), None
    yield "mixed precision, if faster", step(learner_with(run.recipe.precision, xla=False)), None
    if gpu_rows:
        compiled = learner_with(run.recipe.precision, xla=True)
        yield "XLA", step(compiled), None
        # No setting keeps the scans on the host, so the device is said to have no room for them.
        with mock.patch.object(sampler, "resident_scan_bytes", return_value=0):
            sent = step(compiled, on_device=True)
        yield "augmentation on the device", sent, None
        yield "scans held on the card", step(compiled, on_device=True), None


def validation_rows(model: SavedModel, held_out: PreparedCase, gpu_rows: bool) -> Iterator[Row]:
    card, on_host = model.card, as_predictor(load_network(model), on_device=False)

    def validation(predictor: Predictor, **changes: object) -> float:
        segmenter = Segmenter(card, predictor, card.window.model_copy(update=changes))
        return median_seconds(lambda: segmenter.classes(held_out.image(), held_out.facts.image), 2)

    one_by_one = validation(on_host, batch=1, skip_air=False, coarse_pass=False)
    yield "tuned layers, slabs and boxes in validation", None, one_by_one
    yield "batched windows", None, validation(on_host, skip_air=False, coarse_pass=False)
    yield "skip air", None, validation(on_host, coarse_pass=False)
    yield "coarse pass", None, validation(on_host)
    if gpu_rows:
        network = load_network(model, prediction_precision(card.plan.network.name, card.window))
        yield "validation on the card", None, validation(as_predictor(network, on_device=True))


def table(data: Path, folder: Path, workspace: Path, timed_steps: int, gpu_rows: bool) -> Iterator[dict]:
    """Yield each row's seconds, with its speed-up over the row before and over the first."""
    model = SavedModel.read(folder)
    settings = model.card.plan.as_settings() | {"steps": STEPS, "optimiser": "adamw", "groups": 1}
    run = library.prepare(data, library.Settings.model_validate(settings), workspace=workspace)
    (held_out,) = run.cached(run.data.split.validation[:1])
    parts = (
        stock_rows(run, held_out),
        training_rows(run, timed_steps, gpu_rows),
        validation_rows(model, held_out, gpu_rows),
    )
    step, validation, totals = 0.0, 0.0, []
    with threadpool_limits(limits=1, user_api="blas"):
        for name, new_step, new_validation in (row for part in parts for row in part):
            step, validation = new_step or step, new_validation or validation
            totals.append(STEPS * step + validation)
            yield {
                "name": name,
                "epoch_seconds": STEPS * step,
                "validation_seconds": validation,
                "gain": totals[-2:][0] / totals[-1],
                "total_gain": totals[0] / totals[-1],
            }


def main(data: str, folder: str) -> None:
    line = "{name:44} epoch {epoch_seconds:6.1f} s, validation {validation_seconds:5.2f} s, {gain:5.2f}x"
    with tempfile.TemporaryDirectory() as scratch:
        for row in table(Path(data), Path(folder), Path(scratch), timed_steps=6, gpu_rows=has_gpu()):
            print(f"{line.format(**row)}, {row['total_gain']:5.1f}x in all", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
