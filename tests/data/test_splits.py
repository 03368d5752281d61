import json
import shutil

import pytest

from segtrial.data.folds import first_folds
from segtrial.data.layouts import find_cases
from segtrial.data.splits import split_cases
from segtrial.errors import InputError
from segtrial.settings import Settings
from segtrial.storage.workspace import Workspace
from tests.support import messages, survey, write_cases


def folds(data, workspace):
    found = survey(data, workspace)
    return [set(split_cases(found, Settings(fold=fold), workspace).names()["validation"]) for fold in range(5)]


def test_folds_are_nnunets(real_data):
    expected = json.loads((real_data / "reference" / "hippocampus_folds.json").read_text())
    placed = first_folds([case.name for case in find_cases(real_data / "Task04_Hippocampus").cases if case.label])
    assert placed == {name: int(fold) for fold, names in expected.items() for name in names}


def test_folds_only_grow_even_when_scans_are_renamed_or_the_folder_moves(data, workspace):
    before = folds(write_cases(data, 10), workspace)
    after = folds(write_cases(data, 7, first=10), workspace)
    assert all(old <= new for old, new in zip(before, after, strict=True))
    assert sum(map(len, after)) == 17
    for folder in ("images", "labels"):
        (data / folder / "case0.nii.gz").rename(data / folder / "zero.nii.gz")
    moved = folds(data.rename(data.with_name("moved")), workspace)
    assert moved == [{"zero" if name == "case0" else name for name in fold} for fold in after]


def test_labelled_subsets_are_seeded_nested_and_hide_the_other_masks(data, workspace):
    found = survey(write_cases(data, 15), workspace)

    def labelled(**settings):
        return set(split_cases(found, Settings(**settings), workspace).names()["labelled"])

    assert labelled(labelled=2) < labelled(labelled=5) != labelled(labelled=5, seed=1)
    assert labelled(labelled=5) == labelled(labelled=5, method="mixmatch")
    split = split_cases(found, Settings(labelled=5, tuning_cases=2), workspace)
    assert [len(cases) for _, cases in split] == [3, 7, 2, 3]
    assert all(case.mask is None and case.case.label is None for case in split.unlabelled)


@pytest.mark.parametrize(
    ("count", "settings", "message"),
    [
        (1, {}, "too few to split.*--fold all"),
        (5, {"labelled": 5}, "more than the 4 labelled"),
        (5, {"fold": 5}, "no fold 5"),
    ],
)
def test_impossible_splits_say_what_to_do(data, workspace, count, settings, message):
    with pytest.raises(InputError, match=message):
        split_cases(survey(write_cases(data, count), workspace), Settings(**settings), workspace)


def test_no_labelled_case_is_an_error(data, workspace):
    assert "has no labelled case" in messages(survey(write_cases(data, labels=None), workspace).errors)


def test_a_copy_keeps_its_folds_but_a_part_does_not_decide_those_of_the_whole(data, workspace, tmp_path):
    folds(write_cases(tmp_path / "part", 6), workspace)
    assert folds(write_cases(data, 15), workspace) == folds(data, Workspace.open(tmp_path / "fresh"))
    grown = folds(write_cases(data, 5, first=15), workspace)
    assert folds(shutil.copytree(data, tmp_path / "copy"), workspace) == grown


def test_a_held_out_scan_that_loses_its_mask_stays_out_of_training(data, workspace):
    name = min(folds(write_cases(data, 10), workspace)[0])
    (data / "labels" / f"{name}.nii.gz").unlink()
    assert not any(
        name in part for part in split_cases(survey(data, workspace), Settings(), workspace).names().values()
    )


def test_a_test_scan_whose_mask_lies_with_the_others_is_never_trained_on(data, workspace):
    write_cases(write_cases(data), 2, images="imagesTs", first=5)
    found = survey(data, workspace)
    assert "holds scans with masks (case5, case6)" in messages(found.dataset.warnings)
    assert len(split_cases(found, Settings(fold="all"), workspace).labelled) == 5


def test_a_scan_without_a_mask_is_held_out_with_its_listed_fold(data, workspace):
    rows = [f"images/case{i}.nii.gz,{f'labels/case{i}.nii.gz' * (i < 2)},{i % 2}" for i in range(4)]
    (write_cases(data, 4) / "cases.csv").write_text("\n".join(["image,label,split", *rows]))
    names = split_cases(survey(data / "cases.csv", workspace), Settings(), workspace).names()
    assert names == {"labelled": ["case1"], "unlabelled": ["case3"], "tuning": [], "validation": ["case0"]}
