"""Channels are known by their names, within a data set and against a model."""

import json

import numpy as np
import pytest

from segtrial.data.channels import require_same_channels, sequence_of
from segtrial.data.layouts import find_cases
from segtrial.data.layouts.case_list import write_case_list
from segtrial.data.layouts.scans_only import find_scans
from segtrial.errors import InputError
from tests.formats import save_series
from tests.support import blob, messages

NAMES = ("FLAIR", "T1")


def touched(root, names):
    for name in names.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / f"{name}.nii").touch()
    return root


def stems(root, files):
    return " ".join(str(path.relative_to(root).with_suffix("")) for path in files)


@pytest.mark.parametrize(
    ("sequence", "spellings"),
    [
        ("T1", "c7-t1n T1w 3_t1_mprage t1_pre"),
        ("T1c", "t1ce T1Gd t1_gd ceT1 T1post sub-1_ce-gd_T1w"),
        ("FLAIR", "t2f T2_FLAIR T2FLAIR"),
        ("PET", "SUV pet"),
        (None, "pet_ct patient1 first2"),
    ],
)
def test_synonyms(sequence, spellings):
    assert {sequence_of(name) for name in spellings.split()} == {sequence}


@pytest.mark.parametrize(
    ("names", "wanted", "left_out"),
    [
        (NAMES, "c7/c7-t2f c7/c7-t1n", ""),
        (NAMES, "c7_t2_flair c7_T1w", "c7_t1ce c7_mystery"),
        (NAMES, "t2f/c7 t1/c7", "adc/c7"),
        (NAMES, "c7_t2f_reg c7_t1_reg", ""),
        (NAMES, "c7_0000 c7_0001", ""),
        (("T1c", "T1"), "c7_t1_gd c7_t1", ""),
        (("water", "fat"), "c7_water c7_fat", "c7_t2"),
        (("b 800", "b 0"), "c7_b800 c7_b0", ""),
    ],
)
def test_a_scans_files_are_put_in_the_models_order(tmp_path, names, wanted, left_out):
    found, errors, warnings = find_scans(touched(tmp_path, f"{wanted} {left_out}"), 2, names=names)
    assert ([stems(tmp_path, files) for files in found.values()], errors) == ([wanted], [])
    assert {each.file for each in warnings} == {f"{tmp_path / name}.nii" for name in left_out.split()}


@pytest.mark.parametrize("files", ["c7_t1 c7_t2", "c7_a c7_b c8_a c8_b", "c7_t1 c7_t2 c7_adc", "c7_t1c c7_flair"])
def test_what_cannot_be_matched_is_refused_and_the_rest_goes_on(tmp_path, files):
    found, errors, _ = find_scans(touched(tmp_path, f"{files} c1_t1 c1_flair"), 2, names=NAMES)
    assert list(found) == ["c1"]
    assert "but needs FLAIR, T1" in messages(errors)


@pytest.mark.parametrize(
    "text", ["image,image2\nt1.nii,flair.nii", "T1,t2f\nb.nii,a.nii", "image:t1,image:flair\nb.nii,a.nii"]
)
def test_a_case_list_in_another_order(tmp_path, text):
    (touched(tmp_path, "t1 flair a b") / "list.csv").write_text(text)
    [files] = find_scans(tmp_path / "list.csv", 2, names=NAMES)[0].values()
    assert stems(tmp_path, files) in ("flair t1", "a b")
    assert find_cases(tmp_path / "list.csv").channel_names == ("T1", "FLAIR")
    write_case_list(data := find_cases(tmp_path / "list.csv", channels=NAMES), tmp_path / "again.csv")
    assert [case.images for case in data.cases] == [files]
    assert find_cases(tmp_path / "again.csv").channel_names == NAMES


def test_a_lists_order_counts_unless_a_name_contradicts_it(tmp_path):
    (touched(tmp_path, "x y t1 t2") / "list.csv").write_text("image,image2\ny.nii,x.nii\nt2.nii,t1.nii")
    found, errors, _ = find_scans(tmp_path / "list.csv", 2, names=NAMES)
    assert ([stems(tmp_path, files) for files in found.values()], len(errors)) == (["y x"], 1)


def test_an_index_names_numbered_files_and_the_channels_of_a_4d_file(data):
    touched(data, "imagesTr/c_0000 imagesTr/c_0001 imagesTr/d labelsTr/c labelsTr/d")
    (data / "dataset.json").write_text(json.dumps({"channel_names": {"0": "t1w", "1": "flair"}}))
    assert find_cases(data).channel_names == ("T1", "FLAIR")
    found, errors, _ = find_scans(data / "imagesTr", 2, names=NAMES)
    assert stems(data, found["c"]) == "imagesTr/c_0001 imagesTr/c_0000"
    assert "d.nii: holds the channels T1, FLAIR" in messages(errors)
    assert [case.images for case in find_cases(data, channels=NAMES).cases] == [found["c"]]


def test_cases_of_one_data_set_may_spell_a_sequence_differently(data):
    usual = " ".join(f"c{n}/flair c{n}/t1 c{n}/seg" for n in range(3))
    found = find_cases(touched(data, f"{usual} c7/t1n c7/t2f c7/seg c8/t1w c8/t2_flair"))
    assert (found.channel_names, found.errors, found.warnings) == (NAMES, (), ())
    assert [stems(data, case.images) for case in found.cases[3:]] == ["c7/t2f c7/t1n", "c8/t2_flair c8/t1w"]


def test_dicom_series_are_named_by_their_tags(tmp_path):
    for folder, description in (("1", "t1_mprage_sag"), ("2", "Ax T2 FLAIR")):
        save_series(tmp_path / folder, blob()[0], np.eye(4), Modality="MR", SeriesDescription=description)
    (tmp_path / "list.csv").write_text("image,image2\n1,2")
    [files] = find_scans(tmp_path / "list.csv", 2, names=NAMES)[0].values()
    assert stems(tmp_path, files) == "2 1"


def test_a_model_without_names_says_so_and_one_with_one_channel_only_warns(tmp_path):
    found, _, warnings = find_scans(touched(tmp_path, "c7_t1 c7_t2f"), 2)
    assert "T1, FLAIR, since the model knows no names" in messages(warnings)
    found, errors, [warning] = find_scans(tmp_path, 1, names=("FLAIR",))
    assert (len(found), errors) == (2, [])
    assert "is named like T1, but the model learned from FLAIR" in warning.message


def test_weights_never_get_other_channels_than_they_learned_from():
    require_same_channels(NAMES, ("t2f", "t1n"), "the champion")
    for given in (("T1", "FLAIR"), ("T2", "T1")):
        with pytest.raises(InputError, match="the champion takes FLAIR, T1"):
            require_same_channels(NAMES, given, "the champion")
