"""One decision for each label, organ or lesion, and all that follows it."""

import numpy as np
import pytest

from segtrial import api, library
from segtrial.comparison.design import expand_runs
from segtrial.comparison.shared_plans import plan_comparison
from segtrial.data.labels import choose_labels
from segtrial.data.organs import Occurrence, judge, label_kinds
from segtrial.data.scans import read_image
from segtrial.prediction.one_scan import load_scan, predict_scan
from segtrial.prediction.predict import predict_files
from segtrial.training.losses import false_lesion_loss
from segtrial.training.post_processing import finished_card
from segtrial.training.recipe import resolve
from tests.support import load, save, set_up, survey, thresholding, tiny

SHAPE, AFFINE = (40, 40, 24), np.diag([6.0, 6, 6, 1])
FAR_APART = [(4, 4, 4), (30, 6, 16), (16, 32, 8)]


def cubes(*corners, side=4):
    mask = np.zeros(SHAPE, np.uint8)
    for corner in corners:
        mask[tuple(slice(low, low + side) for low in corner)] = 1
    return mask


def anywhere(seed):
    return tuple(np.random.default_rng(seed).integers(1, np.subtract(SHAPE, 5)))


def near_the_middle(seed):
    return tuple(np.random.default_rng(seed).integers(-1, 2, 3) + np.array([18, 18, 10]))


def write(data, name, mask, labelled=True):
    noise = np.random.default_rng(list(name.encode())).integers(1, 20, SHAPE)
    save(data / "images" / f"{name}.nii.gz", (noise + 400 * (mask > 0)).astype(np.int16), AFFINE)
    if labelled:
        save(data / "labels" / f"{name}.nii.gz", mask, AFFINE)
    return data / "images" / f"{name}.nii.gz"


def settings(**changes):
    return tiny(**{"fold": "all", "spacing": [6, 6, 6]} | changes)


@pytest.mark.parametrize(
    ("name", "masks", "kind", "reason"),
    [
        ("label 1", [cubes(near_the_middle(i)) for i in range(8)], "organ", "alike in size and place"),
        ("label 1", [cubes(anywhere(i)) for i in range(8)], "lesion", "its place differs"),
        ("label 1", [cubes((10, 10, 8), side=2 + i) for i in range(8)], "lesion", "its size differs"),
        ("label 1", [cubes((10, 10, 8), (15, 10, 8))] * 8, "lesion", "several pieces"),
        ("label 1", [cubes((10, 10, 8))] * 7 + [cubes()], "lesion", "1 of 8 masks lack it"),
        ("label 1", [cubes((10, 10, 8))] * 4, "lesion", "too few"),
        ("Parotid_L", [cubes((10, 10, 8))], "organ", "an organ's name"),
        ("SpinalCord", [cubes(anywhere(i)) for i in range(8)], "organ", "in every mask"),
        ("kidneys", [cubes((4, 10, 8), (30, 10, 8))] * 8, "lesion", "several pieces"),
        ("liver tumour", [cubes((10, 10, 8))] * 8, "lesion", "its name"),
        ("liver_HCC", [cubes((10, 10, 8))], "lesion", "too few"),
        ("brainmets", [cubes(anywhere(i)) for i in range(8)], "lesion", "its place differs"),
        ("GTVp1", [cubes((10, 10, 8))] * 8, "lesion", "its name"),
    ],
)
def test_a_label_is_an_organ_only_without_doubt(name, masks, kind, reason):
    found = [Occurrence.of(mask > 0, (6, 6, 6)) for mask in masks]
    decided = judge(1, name, [each for each in found if each], found.count(None), len(masks))
    assert (decided.kind, decided.undecided) == (kind, reason == "too few")
    assert reason in decided.reason


@pytest.mark.parametrize(
    ("name", "organs"),
    [("infarct_mri", [True, True, False]), ("ms_mri", [False]), ("heart_mri", [True]), ("head_neck_ct", [True] * 5)],
)
@pytest.mark.long
def test_real_cohorts_are_told_apart_even_without_their_labels_names(real_data, workspace, name, organs):
    found = survey(real_data / name, workspace)
    for names in (found.label_names(), {value: f"label {value}" for value in found.label_names()}):
        kinds = label_kinds(found.labelled, choose_labels(names, None), workspace)
        assert [each.kind == "organ" for each in kinds] == organs, kinds


@pytest.mark.parametrize("masks", [1, 3, 8])
def test_lesions_that_were_single_in_training_are_all_kept_boxed_by_nothing_and_never_taught_away(
    data, workspace, masks
):
    for index in range(masks):
        write(data, f"one{index}", cubes(anywhere(index)))
    for index in range(6):
        write(data, f"three{index}", cubes(*(anywhere(100 + 3 * index + each) for each in range(3))), labelled=False)
    assert resolve(library.Settings(fold="all", steps=1000), survey(data, workspace), workspace).locator is None
    assert set_up(data, workspace, settings(method="mean-teacher"))[3].organ is None
    prepared = library.prepare(data, settings(), workspace=workspace.root)
    card = finished_card(prepared, thresholding(prepared.card, level=3).blender.predictor, None)
    model, scan = thresholding(card, level=3), read_image([write(data.parent / "new", "scan", cubes(*FAR_APART))])
    np.testing.assert_array_equal(predict_scan([model], load_scan([model], scan)).mask, cubes(*FAR_APART))


def test_one_mask_and_predictions_show_an_organ_and_what_is_removed_from_it_is_reported(data, workspace, tmp_path):
    write(data, "first", cubes(near_the_middle(0), side=5))
    for index in range(1, 7):
        write(data, f"other{index}", cubes(near_the_middle(index), side=5) | cubes(anywhere(index), side=2), False)
    prepared = library.prepare(data, settings(), workspace=workspace.root)
    card = finished_card(prepared, thresholding(prepared.card, level=3).blender.predictor, None)
    assert (prepared.card.organs, card.organs, card.keep_largest) == ((), (1,), (1,))
    assert set(prepared.card.trained_on) < set(card.trained_on)
    organ = cubes((18, 18, 10), side=5)
    scans = write(tmp_path / "new", "scan", organ | cubes((2, 2, 2), side=2), labelled=False).parent
    done = predict_files([thresholding(card, level=3)], scans, tmp_path / "out")
    np.testing.assert_array_equal(load(done.outputs[0]), organ)
    assert (done.cases[0].removed_ml, done.cases[0].flags) == (pytest.approx(8 * 0.216), ("pieces removed",))


@pytest.mark.parametrize(("lesion", "two_stages"), [((21, 19, 11), True), ((2, 2, 2), False)])
def test_a_box_is_planned_only_for_lesions_that_lie_at_an_organ(data, workspace, lesion, two_stages):
    for index in range(10):
        mask = cubes((18, 18, 10))
        if index % 2:
            mask[cubes(lesion, side=2) > 0] = 2
        write(data, f"case{index}", mask)
    recipe = resolve(library.Settings(fold="all", steps=1000), survey(data, workspace), workspace)
    assert [each.kind for each in recipe.kinds] == ["organ", "lesion"]
    assert bool(recipe.locator) == two_stages


@pytest.mark.parametrize(
    ("scans", "changes", "intensity"),
    [(21, {}, 0.5), (20, {}, 1.6), (21, {"organs": [1]}, 1.6), (21, {"augment": {"intensity": 0.2}}, 0.2)],
)
def test_many_scans_of_a_lesion_get_gentle_changes_of_intensity(data, workspace, scans, changes, intensity):
    for index in range(scans):
        write(data, f"case{index}", cubes(anywhere(index)))
    assert set_up(data, workspace, settings(**changes))[3].intensity == intensity


@pytest.mark.parametrize(("healthy", "changes", "punished"), [(1, {}, (1,)), (0, {}, ()), (1, {"organs": [1]}, ())])
def test_false_marks_are_punished_only_for_a_lesion_that_some_scans_lack(data, workspace, healthy, changes, punished):
    for index in range(3):
        write(data, f"case{index}", cubes(anywhere(index)))
    if healthy:
        write(data, "healthy", 2 * cubes(anywhere(9)))
    card = set_up(data, workspace, settings(labels={"spot": [1]}, **changes))[2]
    assert card.sometimes_absent_lesions() == punished


def test_only_the_known_voxels_of_a_patch_without_the_lesion_are_punished():
    logits, classes, valid = np.zeros((2, 4, 1, 1, 2), "f4"), np.zeros((2, 4, 1, 1), int), np.ones((2, 4, 1, 1), "f4")
    classes[0, 0], valid[1, :2] = 1, 0
    loss = false_lesion_loss(logits, np.eye(2, dtype="f4")[classes], valid, (1,))
    assert float(loss) == pytest.approx(0.05 * np.log(1 + 2 * 0.5) / 2)


def test_tuning_cases_never_turn_post_processing_on_for_a_lesion(data, workspace):
    for index in range(6):
        path = write(data, f"case{index}", cubes(anywhere(index), side=3))
        save(path, load(path) + 400 * cubes((0, 0, 0), side=1).astype(np.int16), AFFINE)
    prepared = library.prepare(data, settings(tuning_cases=1), workspace=workspace.root)
    assert finished_card(prepared, thresholding(prepared.card, level=3).blender.predictor, None).keep_largest == ()


def test_check_and_init_show_the_decision_and_a_setting_overrules_it(data, workspace, tmp_path):
    for index in range(8):
        write(data, f"case{index}", cubes(anywhere(index)))
    at = {"workspace": workspace.root}
    said = "Treated as a lesion, because its place differs widely between the masks: 'label 1'."
    assert said in api.check(data, **at).notes
    assert "Treated as a lesion" in api.init(data, settings(), tmp_path / "plan.yaml", **at).read_text()
    assert api.check(data, reading=api.Reading(organs=[1]), **at).kinds[0].kind == "organ"
    with pytest.raises(api.InputError, match=r"organs names \[7\]"):
        api.check(data, reading=api.Reading(organs=[7]), **at)


def test_a_comparison_gives_all_methods_one_decision(data, workspace):
    for index in range(4):
        write(data, f"case{index}", cubes(near_the_middle(index)))
    specs = expand_runs(settings(fold=0, labelled=1), api.Comparison(methods=["supervised", "mean-teacher"]))
    planned = plan_comparison(survey(data, workspace), specs, workspace, lambda run_id: False)
    assert [spec.settings.organs for spec in planned.specs] == [(), ()]


@pytest.mark.parametrize(("assumed", "kind"), [(False, "organ"), (True, "lesion")])
def test_a_few_new_masks_do_not_unsettle_what_a_champion_knew(data, workspace, assumed, kind):
    write(data, "only", cubes(near_the_middle(0)))
    champion = library.prepare(data, settings(organs=[1]), workspace=workspace.root).card
    champion = champion.model_copy(update={"organs_assumed": assumed})
    assert resolve(settings(), survey(data, workspace), workspace, champion=champion).kinds[0].kind == kind
