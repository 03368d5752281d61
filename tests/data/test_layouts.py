"""Folders as people and public data sets lay them out, and the subjects in their names."""

import json
from pathlib import Path

import pytest

from segtrial import api
from segtrial.data.cases import Case, Dataset
from segtrial.data.layouts import find_cases
from segtrial.data.layouts.scans_only import find_scans
from segtrial.data.layouts.subjects import with_subjects
from segtrial.data.splits import split_cases
from segtrial.data.survey import survey_data
from segtrial.errors import FileError, InputError
from segtrial.settings import Reading, Settings
from segtrial.settings.files import load_settings
from tests.support import blob, save, survey, write_cases

NUMBERS = (0, 1, 2, 9, 10, 11)
# The scans of a case, its masks, and the name of case 10. Each is a pattern for the case's number.
LAYOUTS = {
    "prefix": ("images/img{:04}", "labels/label{:04}", "img0010"),
    "other prefix and digits": ("data/PANCREAS_{:04}", "labels/truth{}", "PANCREAS_0010"),
    "suffix": ("images/case{}", "labels/case{}_pred", "case10"),
    "flat": ("volume-{}", "segmentation-{}", "volume-10"),
    "masks among the images": ("images/p{}", "images/p{}_seg", "p10"),
    "numbered like channels": ("images/scan_{:04}", "labels/scan_{:04}_gt", "scan_0010"),
    "subfolders": ("images/site{0}/ct", "labels/site{0}/ct", "site10_ct"),
    "subfolders on one side": ("images/batch/c{}", "labels/c{}", "c10"),
    "folder for each case": ("case_{:05}/imaging", "case_{:05}/segmentation", "case_00010_imaging"),
    "deep": ("all/s{}/study/a/ct", "all/s{}/study/a/mask", "s10_study_a_ct"),
    "name repeats folder": ("p{0}/p{0}_frame01", "p{0}/p{0}_frame01_gt", "p10_frame01"),
    "nested parts": ("train/images/c{}", "train/masks/c{}", "c10"),
    "bids": ("sub-{0}/anat/sub-{0}_T2w", "derivatives/labels/sub-{0}/anat/sub-{0}_T2w_seg", "sub-10_T2w"),
    "no word for mask": ("a/c{}", "b/c{}", "c10"),
    "sequences": ("c{0}/c{0}-flair c{0}/c{0}-t1c c{0}/c{0}-t2", "c{0}/c{0}-seg", "c10"),
    "sequences in one folder": ("images/c{0}_t1 images/c{0}_t2", "labels/c{0}", "c10"),
    "numbered series": ("p{0}/{0}2_Abdomen", "p{0}/Segmentation", "102_Abdomen"),
    "unknown words": ("x{}/lgemri", "x{0}/liver x{0}/rib_left_1", "x10_lgemri"),
    "sequences by file": ("c{0}/adc c{0}/t2", "labels/c{0}", "c10"),
    "sequences by folder": ("t1/c{0} t2/c{0}", "labels/c{0}", "c10"),
    "structures": ("s{}/ct", "s{0}/segmentations/liver s{0}/segmentations/rib_left_1", "s10_ct"),
    "structures by folder": ("images/c{}", "labels/liver/c{0} labels/rib_left_1/c{0}", "c10"),
    "structures by suffix": ("images/c{}", "labels/c{0}_liver labels/c{0}_rib_left_1", "c10"),
    "structures beside the scan": ("c{}/ct", "c{0}/liver c{0}/rib_left_1", "c10_ct"),
    "sequences and structures": ("c{0}/t1 c{0}/t2", "c{0}/liver_mask c{0}/rib_left_1_mask", "c10"),
}


def paths(root, patterns, number):
    return [root / f"{pattern.format(number)}.nii.gz" for pattern in patterns.split()]


def lay_out(root, scans, masks):
    """The last case has no mask."""
    for number in NUMBERS:
        for channel, path in enumerate(paths(root, scans, number)):
            save(path, blob(number + 100 * channel)[0])
        for value, path in enumerate(paths(root, masks, number) if number != NUMBERS[-1] else (), start=1):
            save(path, (blob(values=(1, 2))[1] == value).astype("uint8"))
    return root


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_rule_is_found_and_can_be_written_as_a_case_list(data, workspace, tmp_path, layout):
    scans, masks, name = LAYOUTS[layout]
    result = api.check(lay_out(data, scans, masks), case_list=tmp_path / "cases.csv", workspace=workspace.root)
    assert (result.labelled, result.unlabelled, result.subjects, result.errors, result.warnings) == (5, 1, 6, (), ())
    found = find_cases(data)
    [case] = [case for case in found.cases if case.name == name]
    assert list(case.images) == paths(data, scans, 10)
    assert ([each.file for each in case.segments or ()] or [case.label]) == paths(data, masks, 10)
    assert [*(found.label_names or {}).values()] == (["liver", "rib_left_1"] if "liver" in masks else [])
    assert "Masks are paired" in result.notes[0]
    assert find_cases(tmp_path / "cases.csv").cases == found.cases
    if layout not in ("no word for mask", "structures beside the scan", "unknown words"):
        assert find_scans(data, len(case.images))[0] == {each.name: each.images for each in found.cases}


def test_what_fits_no_rule_is_named(data):
    lay_out(data, *LAYOUTS["name repeats folder"][:2])
    for name in ("p1/p1_4d.nii.gz", "p77/p77_frame01_gt.nii.gz", "p2/p2_frame01_gt_old.nii.gz", "p2/more.mgz"):
        (data / name).parent.mkdir(exist_ok=True)
        (data / name).touch()
    found = find_cases(data)
    assert (len(found.cases), [Path(each.file).name for each in found.errors]) == (6, ["p77_frame01_gt.nii.gz"])
    assert {Path(each.file).name for each in found.warnings} == {"p1_4d.nii.gz", "p2_frame01_gt_old.nii.gz", "more.mgz"}


def test_folders_beside_images_and_labels_are_named_and_not_used(data):
    write_cases(write_cases(data), 2, "backup", "predictions")
    (data / "images" / "loop").symlink_to(data)
    found = find_cases(data)
    assert (len(found.cases), len(found.warnings), found.errors) == (5, 4, ())


def touched(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / f"{name}.nii").touch()
    return root


@pytest.mark.parametrize(
    ("scans", "masks", "odd_scans", "odd_mask"),
    [
        ("images/c{}", "labels/c{}", "images/c7_followup", "labels/c7"),
        ("a/images/{}", "a/labels/{}", "a/images/7", "b/labels/7"),
        ("c{0}/t1 c{0}/t2", "c{}/seg", "c7/adc c7/flair", "c7/seg"),
    ],
)
def test_a_mask_is_never_paired_against_the_rule(data, scans, masks, odd_scans, odd_mask):
    usual = [name for number in range(3) for name in f"{scans.format(number)} {masks.format(number)}".split()]
    found = find_cases(touched(data, *usual, *odd_scans.split(), odd_mask))
    assert [error.file for error in found.errors] == [f"{data / odd_mask}.nii"]


@pytest.mark.parametrize("more", ["segmentations/c1", "labels/old/c1", "images/old/c1", "raw/c1"])
def test_other_versions_of_a_file_change_no_case(data, more):
    before = find_cases(touched(data, "images/c1", "images/c2", "labels/c1", "labels/c2"))
    after = find_cases(touched(data, more))
    assert (tuple(case for case in after.cases if case.label), after.errors) == (before.cases, ())


def test_prediction_takes_no_two_people_or_sides_for_channels(tmp_path):
    for names in (("anna", "ben"), ("c1_left", "c1_right", "c2_left", "c2_right")):
        assert list(find_scans(touched(tmp_path / names[0], *names), 2)[0]) == list(names)
    assert list(find_scans(touched(tmp_path / "one", "new/c7_t1", "new/c7_t2"), 2)[0]) == ["c7"]


@pytest.mark.parametrize(
    "parts",
    [
        ("ValImages ValMasks", "TestData/images TestData/labels"),
        ("imagesVa labelsVa", "imagesTs labelsTs"),
        ("val/img val/gt", "test/img test/gt"),
    ],
)
def test_validation_and_test_folders_are_held_out(data, workspace, parts):
    write_cases(data, 3, "imagesTr", "labelsTr")
    for first, folders in enumerate(parts, start=3):
        write_cases(data, 1, *folders.split(), first=first)
    found = survey(data, workspace)
    names = split_cases(found, Settings(), workspace).names()
    assert (len(names["labelled"]), names["validation"], names["unlabelled"]) == (3, ["case3"], [])
    assert found.dataset.reserved == ("case4",)


def test_an_index_may_have_folds_channels_and_another_name(data, workspace):
    lay_out(data, "x/{0}a x/{0}b", "y/{}")
    rows = {
        n: {"image": [f"x/{n}b.nii.gz", f"x/{n}a.nii.gz"], "label": f"y/{n}.nii.gz", "fold": n % 2} for n in range(3)
    }
    (data / "dataset_0.json").write_text(json.dumps({"training": list(rows.values())}))
    for given in (data, data / "dataset_0.json"):
        found = survey(given, workspace)
        [held_out] = split_cases(found, Settings(fold=1), workspace).validation
        assert (found.errors, [path.name for path in held_out.case.images]) == ((), ["1b.nii.gz", "1a.nii.gz"])
    keyed = {f"case {n}": {"images": row["image"], "label": row["label"]} for n, row in rows.items()}
    (data / "dataset.json").write_text(json.dumps({"dataset": keyed, "file_ending": ".nii.gz"}))
    assert [case.name for case in find_cases(data).cases] == list(keyed)
    (data / "dataset.json").write_text(json.dumps({"file_ending": ".png"}))
    with pytest.raises(FileError, match=r"scans are \.png files"):
        find_cases(data)


@pytest.mark.parametrize("headings", ["image,image2", "image_1,image_2", "Channel 0,Channel 1", "image,image1"])
def test_a_case_list_may_have_channels_and_a_folder_of_structures(data, headings):
    lay_out(data, "c{0}/t2 c{0}/adc", "c{0}/m/liver c{0}/m/spleen")
    (data / "cases.csv").write_text(f"label,{headings}\nc1/m,c1/t2.nii.gz,c1/adc.nii.gz")
    found = find_cases(data / "cases.csv")
    assert [path.name for path in found.cases[0].images] == ["t2.nii.gz", "adc.nii.gz"]
    assert found.label_names == {1: "liver", 2: "spleen"}


def test_thousands_of_missing_files_are_one_error(data, workspace):
    (write_cases(data) / "cases.csv").write_text("\n".join(["image", *(f"images/{n}.nii" for n in range(5000))]))
    [error] = api.check(data / "cases.csv", workspace=workspace.root).errors
    assert "but missing" in error.message
    assert "4,999 more" in error.message


@pytest.mark.parametrize("layout", ["prefix", "folder for each case", "structures"])
def test_score_pairs_by_the_same_rules(data, tmp_path, layout):
    lay_out(data, *LAYOUTS[layout][:2])
    for case in find_cases(data).cases:
        if case.label:
            save(tmp_path / "out" / f"{case.name}_seg.nii.gz", blob(values=(1, 2) if case.segments else (1,))[1])
    result = api.score(tmp_path / "out", data / "labels" if layout == "prefix" else data)
    assert (result.metrics["dice"], len({row.case for row in result.cases}), result.warnings) == (1, 5, ())


def subjects(names, pattern=None):
    cases = tuple(Case(name=name.split("/")[-1], images=(Path("/data", f"{name}.nii"),)) for name in names)
    found = with_subjects(Dataset(source=Path("/data"), cases=cases), pattern)
    return len({case.subject or case.name for case in found.cases})


@pytest.mark.parametrize(
    ("pattern", "count"),
    [
        *[
            (f"{start}{{a}}{end}", 4)
            for start, end in [("patient", "_frame{a}{b}"), ("sub-", "_ses-{b}"), ("", "_{b}")]
        ],
        ("BraTS-GLI-0000{a}-00{b}", 4),
        ("site1_00{a}_{side}", 4),
        ("{side}_knee_{a}", 4),
        ("{name}_{sequence}", 4),
        ("{a}_2020010{b}", 4),
        ("{name}/scan{a}{b}", 4),
        ("{name}_{b}", 4),
        ("{name}_t{b}", 4),
        ("scan{b}_pat{a}", 4),
        ("1000{a}_10000{a}{b}", 4),
        ("site{b}_p{a}", 8),
        ("TCGA-0{a}-1{a}{b}7", 8),
        ("A{a}D{b}Q7_sa", 8),
        ("liver_{a}{b}", 8),
        ("site{a}_{b}", 8),
        ("siteA_{a}{b}", 8),
        ("hospital_{name}/x{a}{b}", 8),
        ("study2021_0{a}{b}", 8),
        ("T1_{a}{b}", 8),
        ("group{b}/x{a}{b}", 8),
        ("trial{b}_{a}", 8),
    ],
)
def test_subjects_are_told_from_names_and_folders(pattern, count):
    names = [
        pattern.format(a=a, b=b, name=name, side=("L", "right")[b], sequence=("T1", "flair")[b])
        for a, name in enumerate(("anna", "ben", "cem", "dana"), start=1)
        for b in (0, 1)
    ]
    assert subjects(names) == count


def test_a_pattern_overrules_and_must_fit_every_name():
    names = [f"patient{a}_frame{b}" for a in range(3) for b in range(2)]
    assert [subjects(names, pattern) for pattern in (None, ".*", r"frame(\d)")] == [3, 6, 2]
    assert load_settings(None, [r"subject_pattern=[a-z]+\d{1,3}"]).reading == Reading(subject_pattern=r"[a-z]+\d{1,3}")
    with pytest.raises(InputError, match="finds no subject in patient0_frame0"):
        subjects(names, "visit")


def two_scans_each(data, people):
    for index in range(2 * people):
        for folder, voxels in zip(("images", "labels"), blob(index), strict=True):
            save(data / folder / f"patient{index // 2}_frame{index % 2}.nii.gz", voxels)
    return data


@pytest.mark.parametrize("people", [3, 4, 6])
def test_check_shows_a_split_that_parts_nobody(data, workspace, people):
    result = api.check(two_scans_each(data, people), workspace=workspace.root)
    assert (result.subjects, len(result.split), result.warnings) == (people, min(people, 5), ())
    assert r"patient\d+" in result.notes[-2]
    assert not workspace.splits.exists()
    for fold in result.split:
        names = split_cases(survey(data, workspace), Settings(fold=int(fold.fold)), workspace).names()
        assert (names["validation"], len(fold.cases)) == (list(fold.cases), 2 * fold.subjects)
        assert len(names["labelled"]) == 2 * people - len(fold.cases)


def test_a_stored_split_that_parts_subjects_does_not_train_on_them(data, workspace, cli):
    def names(**settings):
        found = survey_data(find_cases(data, Reading(**settings)), workspace)
        return split_cases(found, Settings(), workspace).names()

    two_scans_each(data, 6)
    before = names(subject_pattern=".*")
    held_out = {name[:8] for name in before["validation"]}
    others = [name for name in before["labelled"] if name[:8] not in held_out]
    assert others != before["labelled"]
    assert names() == before | {"labelled": others}
    told = cli("check", data, "--workspace", workspace.root)
    assert "stored split that conflicts" in told.err
    assert "--new-split" in told.err
    assert cli("check", data, "--new-split", "--workspace", workspace.root).json["warnings"] == []
    after = names()
    assert not {name[:8] for name in after["validation"]} & {name[:8] for name in after["labelled"]}
    assert (len(after["validation"] + after["labelled"]), len(list(workspace.splits.glob("*.old")))) == (12, 1)
