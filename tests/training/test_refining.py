"""The locator learns from the second stage's masks of the unlabelled scans, if it needs to."""

import numpy as np
import pytest

from segtrial import library
from segtrial.inference.locating import Locator
from segtrial.inference.segmenter import Segmenter
from segtrial.planning.budget import Budget
from segtrial.training.locator import PlacedBoxes, train_locator_stage
from segtrial.training.refining import refine_locator
from tests.support import assert_same_arrays, save, thresholding
from tests.training.test_stages import AFFINE, SHAPE, two_stages, write_scans


class Killer(library.Listener):
    def on_step(self, progress):
        if progress > 0.97:
            raise KeyboardInterrupt


def after_the_locator(data, workspace, folder, boxes, **changes):
    """Each unlabelled scan has the cube of `write_scans` at low x, and a small look-alike at high x."""
    write_scans(data, count=2)
    for index in range(2):
        image = np.random.default_rng(100 + index).integers(0, 50, SHAPE)
        image[3:6, 4:7, 5:8] += 100
        image[25:27, 10:12, 6:7] += 100
        save(data / "images" / f"new{index}.nii", image.astype("i2"), AFFINE)
    settings = two_stages(steps=50, epoch_steps=2, fold="all", method="mean-teacher", **changes)
    prepared = library.prepare(data, settings, workspace=workspace.root)
    PlacedBoxes(boxes=dict(enumerate(boxes)), seconds=0).write(folder / "boxes.json")
    return prepared, train_locator_stage(prepared, None, folder, library.Listener())


BOX = ((0, 0, 0), (8, 8, 8))


def test_a_locator_in_doubt_learns_the_organ_without_its_look_alike_and_resumes_exactly(data, workspace, tmp_path):
    prepared, first = after_the_locator(data, workspace, tmp_path, [BOX, None])
    assert (first.steps, first.budget, first.refining) == (10, Budget(steps=35), Budget(steps=5))
    card, grid = prepared.card, prepared.card.stages[0].plan.resampling
    marks_both = Locator(lambda voxels, window: (voxels[..., 0] > 90) * 1.0, grid, card.plan.box_mm)
    second = Segmenter(card, thresholding(card, level=3).blender.predictor, locator=marks_both)
    refined = refine_locator(prepared, first, second, tmp_path / "unbroken", library.Listener())
    organ = np.zeros(SHAPE, np.uint8)
    organ[3:6, 4:7, 5:8] = 1
    for index in range(2):
        np.testing.assert_array_equal(np.load(tmp_path / "unbroken" / f"mask-{index}.npy"), organ)
    assert refined.steps == 15
    assert refined.model.content() != first.model.content()

    with pytest.raises(KeyboardInterrupt):
        refine_locator(prepared, first, second, tmp_path / "broken", Killer())
    assert (tmp_path / "broken" / "refined.npz").exists()
    resumed = refine_locator(prepared, first, None, tmp_path / "broken", library.Listener())
    assert_same_arrays(resumed.model.weights, refined.model.weights)


@pytest.mark.parametrize(("boxes", "changes"), [([BOX, BOX], {}), ([BOX, None], {"organs": []})])
def test_a_locator_that_is_sure_or_may_face_lesions_leaves_its_time_to_the_second_stage(
    data, workspace, tmp_path, boxes, changes
):
    _, first = after_the_locator(data, workspace, tmp_path, boxes, **changes)
    assert (first.budget, first.refining) == (Budget(steps=40), None)
