"""Data with two readings is read in the way that is right under both, or is refused."""

import numpy as np
import pytest

from segtrial.data.layouts import find_cases
from segtrial.data.splits import split_cases
from segtrial.data.survey import survey_data
from segtrial.errors import InputError
from segtrial.evaluation.folders import score_folders
from segtrial.settings import Reading, Settings
from tests.support import blob, messages, save, write_cases


def read(data, workspace, labels=None, **reading):
    return survey_data(find_cases(data, Reading(**reading), labels=labels), workspace)


def test_a_setting_or_a_case_list_can_say_that_the_empty_slices_are_background(data, workspace):
    mask = np.zeros((12, 10, 8), np.uint8)
    mask[2:8, 2:8, 1::3] = 1
    save(write_cases(data, 1) / "labels" / "case0.nii.gz", mask)
    assert "set empty_slices=background" in messages(read(data, workspace).errors)
    assert read(data, workspace, empty_slices="background").errors == ()
    (data / "list.csv").write_text("image,label,drawn\nimages/case0.nii.gz,labels/case0.nii.gz,all")
    survey = read(data / "list.csv", workspace)
    assert (survey.errors, survey.cases[0].mask.partial) == ((), False)


@pytest.mark.parametrize("spots", [[(2, 2, 4), (35, 35, 4)], [(9, 9, 1), (9, 9, 4), (9, 9, 7)]])
def test_small_lesions_in_single_slices_are_not_refused(data, workspace, spots):
    mask = np.zeros((40, 40, 9), np.uint8)
    for x, y, z in spots:
        mask[x : x + 3, y : y + 3, z] = 1
    save(data / "images" / "a.nii.gz", blob(shape=mask.shape)[0])
    save(data / "labels" / "a.nii.gz", mask)
    assert read(data, workspace).errors == ()


def test_whole_slices_of_one_value_are_refused_until_a_setting_says_what_they_are(data, workspace):
    mask = blob()[1]
    mask[..., 6:] = 255
    save(write_cases(data, 2) / "labels" / "case0.nii.gz", mask)
    [error] = read(data, workspace).errors
    assert "ignore_value=255" in error.message
    assert "labels={structure: [255]}" in error.message
    assert read(data, workspace, ignore_value=255).errors == ()
    assert read(data, workspace, labels={"organ": [1], "table": [255]}).errors == ()


@pytest.mark.parametrize(
    ("where", "value", "said", "settled"),
    [
        (np.s_[..., 6:], 255, "ignore_value=255", {"ignore_value": 255}),
        (np.s_[2:8, 2:8, 1::3], 1, "empty_slices=unknown", {"empty_slices": "unknown"}),
    ],
)
def test_score_refuses_a_reference_with_two_readings(tmp_path, where, value, said, settled):
    reference = blob()[1] * (value == 255)
    reference[where] = value
    ours = save(tmp_path / "ours" / "a.nii.gz", (reference == 1).astype(np.uint8)).parent
    theirs = save(tmp_path / "theirs" / "a.nii.gz", reference).parent
    with pytest.raises(InputError, match=said):
        score_folders(ours, theirs)
    assert [row.dice for row in score_folders(ours, theirs, reading=Reading(**settled))[0].cases] == [1]


def test_a_channel_that_looks_like_a_mask_is_refused_unless_a_case_list_names_it(data, workspace):
    image, mask = blob()
    for name, voxels in (("images/a_0000", image), ("images/a_0001", mask), ("labels/a", mask)):
        save(data / f"{name}.nii.gz", voxels)
    assert "a_0001.nii.gz: is read as a channel, but looks like a mask" in messages(read(data, workspace).errors)
    (data / "list.csv").write_text("image,image2,label\nimages/a_0000.nii.gz,images/a_0001.nii.gz,labels/a.nii.gz")
    assert read(data / "list.csv", workspace).errors == ()


def test_a_missing_segment_is_unknown_for_an_organ_and_absent_for_a_lesion(data, workspace):
    for index in range(4):
        image, mask = blob(index, values=(1, 2, 3))
        save(data / f"s{index}" / "ct.nii.gz", image)
        for value, name in enumerate(("liver", "spleen", "tumour"), start=1):
            if index or name == "liver":
                save(data / f"s{index}" / "segmentations" / f"{name}.nii.gz", (mask == value).astype(np.uint8))

    def drawn(**options):
        return [case.mask.drawn for case in read(data, workspace, **options).cases]

    assert drawn() == [(1, 3), None, None, None]
    assert drawn(organs=()) == [None] * 4
    assert drawn(labels={"organs": [1, 2]}) == [None] * 4


def test_an_empty_mask_among_organs_is_no_mask(data, workspace):
    save(write_cases(data, 21) / "labels" / "case0.nii.gz", 0 * blob()[1])
    survey = read(data, workspace)
    assert (len(survey.cases), len(survey.labelled)) == (21, 20)
    assert "case0.nii.gz: is empty where other masks hold an organ" in messages(survey.warnings)
    assert len(read(data, workspace, organs=()).labelled) == 21


def test_test_scans_are_used_only_on_request(data, workspace):
    survey = read(write_cases(write_cases(data), 2, "imagesTs", None, first=5), workspace)
    plain, asked = (split_cases(survey, Settings(use_test_scans=use), workspace) for use in (False, True))
    assert (plain.names()["unlabelled"], asked.names()["unlabelled"]) == ([], ["case5", "case6"])
    # An earlier retraining or stopped run is recognised by it.
    assert plain.digest() == asked.digest()


@pytest.mark.parametrize("change", [lambda voxels: voxels + 1024, lambda voxels: (voxels + 1000) / 5])
def test_a_scan_in_other_units_is_left_out_among_cts(data, workspace, change):
    for index in range(4):
        voxels = np.pad(blob(index)[0][1:-1] - 60, [(1, 1), (0, 0), (0, 0)], constant_values=-1000)
        save(write_cases(data, 1, first=index) / "images" / f"case{index}.nii.gz", voxels if index else change(voxels))
    survey = read(data, workspace)
    assert "case0 is not in Hounsfield units" in messages(survey.warnings)
    assert split_cases(survey, Settings(fold="all"), workspace).names()["labelled"] == ["case1", "case2", "case3"]
    assert len(split_cases(survey, Settings(fold="all", normalisation="zscore"), workspace).labelled) == 4
