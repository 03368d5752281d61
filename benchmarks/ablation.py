"""From a plain pipeline to segtrial's, one optimisation at a time, on full-size CT.

    python -m benchmarks.ablation DATA MODEL

DATA is a case list with held-out cases, and MODEL a model folder trained on it, whose plan every row uses. The work is
an epoch of 100 steps and the validation of one scan. Slow steps are timed a few times and multiplied.
"""

import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np
from scipy import ndimage
from segtrial.training.patches.drawing import Patches
from threadpoolctl import threadpool_limits

from benchmarks.versus.side import median_seconds
from segtrial.data.cache import Cache, PreparedCase
from segtrial.data.layouts import find_cases
from segtrial.data.splits import split_cases
from segtrial.data.survey import survey_data
from segtrial.inference.segmenter import Segmenter
from segtrial.inference.windows import WindowGrid, blend
from segtrial.models.saved import SavedModel
from segtrial.settings import Settings
from segtrial.storage.workspace import Workspace
from segtrial.training.learner import Learner

STEPS = 100


def read_plainly(case: PreparedCase, mask: bool = False) -> np.ndarray:
    """The image or the mask on the model's grid, with nibabel and SciPy."""
    path = case.facts.case.label if mask else case.facts.case.images[0]
    voxels = nib.as_closest_canonical(nib.load(path)).get_fdata(dtype=np.float32)
    return ndimage.zoom(voxels, np.divide(case.image().shape[:3], voxels.shape), order=0 if mask else 1)[..., None]


def rows(model: SavedModel, cases: list[PreparedCase], held_out: PreparedCase) -> Iterator[tuple[str, float, float]]:
    """Each row's name, and its seconds for a step and for a validation."""
    # After segtrial, so that stock layers too run with oneDNN on.
    from benchmarks.stock import stock_unet

    card, plan, facts = model.card, model.card.plan, held_out.facts.image
    patches = Patches(cases, [], card, Settings(steps=STEPS))
    stock = stock_unet(plan.patch, plan.levels, len(card.labels) + 1)

    def stock_step(groups: Callable, reading: bool = False) -> None:
        for case in cases[: plan.batch * reading]:
            read_plainly(case)
            read_plainly(case, mask=True)
        stock.train_on_batch(*groups()[:2])

    def stock_validation(volume: Callable) -> None:
        grid = WindowGrid(np.float32(volume()), plan.patch, overlap=0.5)
        scores = np.concatenate(list(blend(grid, stock.predict_on_batch, batch=1)), axis=2)
        zoom = np.divide(facts.shape, scores.shape[:3])
        np.argmax([ndimage.zoom(scores[..., index], zoom, order=1) for index in range(scores.shape[3])], axis=0)

    def tuned_step(precision: str) -> float:
        learner = Learner(card, Settings(precision=precision, optimiser="adamw"))
        return median_seconds(lambda: learner.step(next(stream), 0.5, 1e-3), 30)

    def tuned_validation(**changes: object) -> float:
        segmenter = Segmenter.load(model, card.window.model_copy(update=changes))
        return median_seconds(lambda: segmenter.classes(held_out.image(), facts), 2)

    drawn, stream = partial(patches.group, 0), iter(patches.dataset(0))
    validation = median_seconds(partial(stock_validation, partial(read_plainly, held_out)), 1)
    yield "plain", median_seconds(partial(stock_step, drawn, reading=True), 2), validation
    validation = median_seconds(partial(stock_validation, held_out.image), 1)
    yield "resample once, into a mapped cache", median_seconds(partial(stock_step, drawn), 4), validation
    yield "prefetch", median_seconds(partial(stock_step, lambda: next(stream)[0]), 4), validation
    yield "tuned layers in training", tuned_step("float32"), validation
    yield "bfloat16, if faster", (step := tuned_step("auto")), validation
    yield (
        "tuned layers, slabs and boxes in validation",
        step,
        tuned_validation(batch=1, skip_air=False, coarse_pass=False),
    )
    yield "batched windows", step, tuned_validation(skip_air=False, coarse_pass=False)
    yield "skip air", step, tuned_validation(coarse_pass=False)
    yield "coarse pass", step, tuned_validation()


@threadpool_limits.wrap(limits=1, user_api="blas")
def main(data: str, folder: str) -> None:
    model, totals = SavedModel.read(Path(folder)), []
    with tempfile.TemporaryDirectory() as scratch:
        workspace = Workspace.open(scratch)
        split = split_cases(survey_data(find_cases(Path(data)), workspace), Settings(), workspace)
        cache = Cache(workspace, model.card.plan.resampling, model.card.labels)
        for name, step, validation in rows(model, cache.prepare(split.labelled), *cache.prepare(split.validation[:1])):
            totals.append(STEPS * step + validation)
            gains = f"{totals[-2:][0] / totals[-1]:5.2f}x, {totals[0] / totals[-1]:5.1f}x in all"
            print(f"{name:44} epoch {STEPS * step:6.1f} s, validation {validation:5.2f} s, {gains}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
