import logging
import shutil
from types import SimpleNamespace

import mlflow.pyfunc
import numpy as np
import pytest
import yaml

from segtrial import api, library
from segtrial.data.organs import label_kinds
from segtrial.data.splits import split_cases
from segtrial.inference.locating import NOTHING_FOUND
from segtrial.models.saved import SavedModel
from segtrial.planning.sizing import choose_budget
from segtrial.planning.stages import choose_stages
from segtrial.settings import Settings
from segtrial.storage.workspace import Workspace
from segtrial.tracking.store import Store
from segtrial.training.ancestry import with_plan_of
from segtrial.training.recipe import checked_labels, point_out_unused_scans, resolve
from tests.support import TINY_PAIRS, assert_same_arrays, load, save, survey, tiny, with_same_secret

SHAPE, AFFINE = (32, 24, 16), np.diag([10.0, 10, 10, 1])


def write_scans(root, count=10, extra=None, size=3):
    """A bright cube at a random place in a scan of 320x240x160 mm."""
    for index in range(count):
        rng, mask = np.random.default_rng(index), np.zeros(SHAPE, np.uint8)
        low = rng.integers(1, np.subtract(SHAPE, size))
        mask[tuple(map(slice, low, low + size))] = 1
        if extra:
            mask[tuple(map(slice, far := (low + 16) % [29, 21, 13], far + size))] = extra
        save(root / "images" / f"case{index}.nii", (rng.integers(0, 50, SHAPE) + 100 * (mask > 0)).astype("i2"), AFFINE)
        save(root / "labels" / f"case{index}.nii", mask, AFFINE)
    return root


def stages_of(found, settings, workspace):
    """With every label taken for an organ, though `write_scans` puts its cube anywhere."""
    split, labels = split_cases(found, settings, workspace), checked_labels(found, settings)
    kinds = label_kinds(split.labelled, labels, workspace, [label.value for label in labels])
    return choose_stages(split, labels, kinds, settings, choose_budget(settings, workspace), workspace)


def two_stages(**changes):
    return tiny(**{"stages": 2, "organs": [1], "spacing": [10, 10, 10], "patch": [8, 8, 8], "batch": 2} | changes)


def train(data, workspace, settings, folder, listener=None):
    return library.train_model(library.prepare(data, settings, workspace=workspace.root), folder, listener)


@pytest.mark.parametrize(
    ("options", "changes", "box_mm", "reason"),
    [
        ({}, {}, (80, 80, 80), "is 4% of a scan"),
        ({"size": 14}, {}, None, "would save little"),
        ({"extra": 1}, {}, None, "scattered"),
        ({}, {"steps": 100}, None, "too small to divide"),
        ({}, {"patch": [16, 16, 16]}, None, "You set the spacing or the patch"),
        ({}, {"dimensions": 2}, None, "2D"),
        ({}, {"stages": 1}, None, "Set by you"),
        ({"size": 14}, {"stages": 2, "steps": 100}, (208, 208, 208), "Set by you"),
    ],
)
def test_the_stages_follow_from_the_masks_and_the_budget(data, workspace, options, changes, box_mm, reason):
    found, settings = survey(write_scans(data, **options), workspace), Settings(**changes)
    choice = stages_of(found, settings, workspace)
    assert choice.box_mm == box_mm, choice
    assert reason in choice.reason


@pytest.mark.parametrize(("slice_mm", "two_stages"), [(25, True), (40, False)])
def test_slices_that_stay_thick_on_the_planned_grid_keep_one_stage(data, workspace, slice_mm, two_stages):
    for path in write_scans(data).glob("*/*.nii"):
        save(path, load(path).copy(), np.diag([10.0, 10, slice_mm, 1]))
    choice = stages_of(survey(data, workspace), Settings(), workspace)
    assert (bool(choice.box_mm), "thickness" in choice.reason) == (two_stages, not two_stages)


def test_a_speck_of_a_label_apart_and_single_slices_keep_one_stage(data, workspace):
    def reason(folder):
        return stages_of(survey(folder, workspace), Settings(fold="all"), workspace).reason

    mask = np.zeros((64, 48, 32), np.uint8)
    mask[2:6, 2:6, 2:6], mask[12, 4, 4] = 1, 2
    for name, voxels in (("speck", mask), ("slices", np.minimum(mask[:, :, 2:3], 1))):
        save(data / name / "images" / "a.nii", 100 * voxels.astype("i2"), AFFINE)
        save(data / name / "labels" / "a.nii", voxels, AFFINE)
    assert "scattered" in reason(data / "speck")
    assert "2D" in reason(data / "slices")


def test_init_explains_the_stages_and_its_file_gives_the_same_plan(data, workspace, tmp_path):
    text = api.init(
        write_scans(data), Settings(steps=800, organs=[1]), tmp_path / "s.yaml", workspace=workspace.root
    ).read_text()
    assert "A box of 80x80x80 mm" in text
    written, planned = (
        library.prepare(data, settings, workspace=workspace.root).card
        for settings in (Settings(**yaml.safe_load(text)), Settings(steps=800, organs=[1]))
    )
    assert (written.stages, len(written.stages)) == (planned.stages, 2)


@pytest.mark.parametrize("method", ["mean-teacher", pytest.param("self-training", marks=pytest.mark.long)])
def test_a_run_that_is_killed_in_either_stage_ends_with_the_same_weights(data, workspace, tmp_path, method):
    class Killer(library.Listener):
        def __init__(self, at):
            self.at = at

        def on_step(self, progress):
            if progress > self.at:
                raise KeyboardInterrupt

    settings = two_stages(steps=50, epoch_steps=4, labelled=3, method=method, learning_rate=0.03)
    unbroken = train(write_scans(data), workspace, settings, tmp_path / "unbroken")
    for at, began_second in ((0.12, False), (0.72, True)):
        with pytest.raises(KeyboardInterrupt):
            train(data, workspace, settings, tmp_path / "broken", Killer(at))
        assert (tmp_path / "broken" / "locator" / "checkpoint.npz").exists()
        assert (tmp_path / "broken" / "checkpoint.npz").exists() == began_second
    resumed = train(data, workspace, settings, tmp_path / "broken")
    assert "loss/consistency" in resumed.epochs[-1].metrics
    assert (resumed.steps, unbroken.steps) == (50, 50)
    assert_same_arrays(SavedModel.read(resumed.model).weights, SavedModel.read(unbroken.model).weights)


@pytest.fixture(scope="module")
def run(prefect_api, tmp_path_factory):
    root = tmp_path_factory.mktemp("stages")
    data, workspace = write_scans(root / "data"), Workspace.open(root / "workspace")
    settings = two_stages(
        steps=300, epoch_steps=30, labelled=4, method="self-training", learning_rate=0.01, name="data"
    )
    result = api.train(data, settings, workspace=workspace.root)
    [model] = workspace.runs.glob("*/model")
    return SimpleNamespace(data=data, workspace=workspace, settings=settings, result=result, model=model)


def test_two_stages_are_one_run_within_one_budget(run):
    assert (run.result.stages, run.result.steps, run.result.metrics["dice"] > 0.8) == (2, 300, True)
    logged = Store.open(run.workspace).client.get_run(run.result.run_id).data
    assert (logged.params["stages"], logged.params["box_mm"]) == ("2", "80x80x80")
    assert logged.metrics["box/least_reference_inside"] == 1
    assert {"locator/loss/dice", "loss/dice", "guess/foreground_share/1"} <= logged.metrics.keys()


def test_no_held_out_or_hidden_mask_steers_a_box(run, tmp_path):
    data = shutil.copytree(run.data, tmp_path / "data")
    split = split_cases(survey(run.data, run.workspace), run.settings, run.workspace)
    others = [case.name for case in split.unlabelled + split.validation]
    assert len(others) == 6
    for name in others:
        # Larger, and elsewhere.
        mask = load(data / "labels" / f"{name}.nii")
        save(data / "labels" / f"{name}.nii", np.roll(mask, 16, 0) | np.roll(mask, (12, 8), (1, 2)), AFFINE)
    trained = train(data, with_same_secret(run.workspace, tmp_path / "workspace"), run.settings, tmp_path / "run")
    ours, theirs = SavedModel.read(trained.model), SavedModel.read(run.model)
    assert ours.card == theirs.card
    assert_same_arrays(ours.weights, theirs.weights)
    scores = library.score(trained)
    assert [row.predicted_ml for row in scores.cases] == [row.predicted_ml for row in run.result.cases]
    assert any("of the reference lay outside the box" in warning for warning in scores.warnings)


def test_a_scan_with_nothing_to_find_gives_an_empty_mask_and_a_warning(run, tmp_path):
    scan = save(tmp_path / "empty.nii", np.random.default_rng(0).integers(0, 50, SHAPE).astype("i2"), AFFINE)
    done = library.predict(run.model, scan, tmp_path / "out")
    assert not load(done.outputs[0]).any()
    assert [(warning.file, warning.message) for warning in done.warnings] == [(str(scan), NOTHING_FOUND)]


def test_every_use_of_the_model_gives_the_same_mask(run, tmp_path):
    at, uri = {"workspace": run.workspace.root}, run.result.model_uri
    scan = run.data / "images" / f"{run.result.validation_cases[0]}.nii"
    expected = load(api.predict(uri, scan, tmp_path / "a", **at).outputs[0])
    assert expected.any()
    exported = api.export(uri, tmp_path / "export", **at)
    ensemble = api.predict([uri, exported], scan, tmp_path / "b", probabilities=True, **at)
    np.testing.assert_array_equal(load(ensemble.outputs[0]), expected)
    np.testing.assert_allclose(load(ensemble.probabilities[0]).sum(axis=-1), 1, atol=1e-5)
    served = mlflow.pyfunc.load_model(str(exported)).predict({"image": load(scan), "affine": AFFINE})
    np.testing.assert_array_equal(served, expected)
    assert api.validate(uri, run.data, **at).cases == run.result.cases
    tuned = api.tune(uri, run.data, api.Sweep(overlaps=[0.5], batches=[]), **at)
    assert [candidate.roi for candidate in tuned.candidates] == [(8, 8, 8)]
    assert tuned.recommended.dice == pytest.approx(run.result.metrics["dice"])


def test_a_challenger_starts_from_both_of_the_champions_stages(run):
    at = {"workspace": run.workspace.root}
    rules = api.Retraining(start="champion", settle_seconds=0)
    assert api.retrain(run.data, run.settings, rules, **at).decision == "promoted"
    challenger = api.retrain(run.data, Settings(steps=5, learning_rate=1e-5, labelled=4), rules, **at).challenger
    assert challenger.stages == 2
    assert challenger.metrics["dice"] == pytest.approx(run.result.metrics["dice"], abs=0.02)
    assert with_plan_of(SavedModel.read(run.model).card, Settings(stages=1), False) == Settings(stages=1)


@pytest.mark.parametrize(
    ("changes", "method"),
    [
        ({}, "supervised"),
        ({"labelled": 6}, "supervised"),
        ({"labelled": 2, "steps": 100}, "supervised"),
        ({"labelled": 2}, "self-training"),
        ({"labelled": 2, "stages": 1}, "mean-teacher"),
    ],
)
def test_auto_follows_the_data_and_the_budget_and_a_supervised_run_names_it(data, workspace, caplog, changes, method):
    found = survey(write_scans(data), workspace)
    request = Settings(method="auto", organs=[1], **changes)
    recipe = resolve(request, found, workspace)
    assert (recipe.method, recipe.request) == (method, request)
    supervised = resolve(Settings(organs=[1], **changes), found, workspace)
    logging.getLogger("segtrial.training.recipe").addHandler(caplog.handler)
    with caplog.at_level(logging.INFO, "segtrial.training.recipe"):
        point_out_unused_scans(supervised, split_cases(found, request, workspace))
    logging.getLogger("segtrial.training.recipe").removeHandler(caplog.handler)
    assert (f"`--method auto` would learn from them, with {method}" in caplog.text) == (method != "supervised")


def test_the_result_names_the_method_that_auto_chose(run, cli):
    done = cli("train", run.data, "--method", "auto", "--steps", "1", *TINY_PAIRS, "--workspace", run.workspace.root)
    assert done.json["method"] == "supervised"
