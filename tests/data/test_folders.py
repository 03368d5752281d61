import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from segtrial.data.labels import choose_labels
from segtrial.data.layouts import find_cases
from segtrial.data.splits import split_cases
from segtrial.errors import FileError
from segtrial.settings import Settings
from segtrial.settings.files import load_settings
from tests.support import blob, messages, save, survey, write_cases

NAMES = [f"case{index}" for index in range(5)]


def decathlon(root):
    write_cases(root, 5, "imagesTr", "labelsTr")
    write_cases(root, 1, "imagesTs", None, first=5)
    index = {
        "modality": {"0": "MRI"},
        "labels": {"0": "background", "1": "Drüse"},
        "training": [{"image": f"./imagesTr/{n}.nii.gz", "label": f"./labelsTr/{n}.nii.gz"} for n in NAMES],
        "test": ["./imagesTs/case5.nii.gz"],
    }
    (root / "dataset.json").write_text(text := json.dumps(index, indent=1, ensure_ascii=False), encoding="utf-8")
    return text


def pairs(dataset):
    assert not dataset.errors
    return [(case.name, case.label is not None) for case in dataset.cases]


EXPECTED = [*((name, True) for name in NAMES), ("case5", False)]


@pytest.mark.parametrize(
    "saved",
    [
        str.encode,
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode("cp1252"),
        lambda text: text.replace("./", ".\\\\").replace("/", "\\\\").encode(),
        lambda text: text.replace("./imagesTr", "IMAGESTR").replace('"training"', '"Training"').encode(),
        lambda text: text.replace('"./imagesTs/case5.nii.gz"', '{"image": "imagesTs/case5.nii.gz"}').encode(),
    ],
)
def test_decathlon_layout_however_its_index_was_saved(data, saved):
    (data / "dataset.json").write_bytes(saved(decathlon(data)))
    dataset = find_cases(data)
    assert pairs(dataset) == EXPECTED
    assert (dataset.label_names, dataset.modalities, dataset.warnings) == ({1: "Drüse"}, ("MRI",), ())


@pytest.mark.parametrize("text", ['{"labels": ', "[1]", '{"training": [{"label": "x"}]}', '{"labels": 3}'])
def test_a_broken_index_is_named(data, text):
    (write_cases(data) / "dataset.json").write_text(text)
    with pytest.raises(FileError, match=r"dataset\.json"):
        find_cases(data)


def test_nnunet_layout_with_channels_and_its_own_folds(data, workspace):
    for index, name in enumerate(NAMES):
        for channel in range(2):
            save(data / "imagesTr" / f"{name}_{channel:04d}.nii.gz", blob(index + 10 * channel)[0])
        save(data / "labelsTr" / f"{name}.nii.gz", blob()[1])
    index = {"channel_names": {"0": "T2", "1": "ADC"}, "labels": {"background": 0, "gland": 1}}
    (data / "dataset.json").write_text(json.dumps(index))
    (data / "splits_final.json").write_text(json.dumps([{"train": NAMES[:3], "val": NAMES[3:]}]))
    found = survey(data, workspace)
    assert not found.errors
    assert found.label_names() == {1: "gland"}
    assert {len(case.image.channels) for case in found.cases} == {2}
    names = split_cases(found, Settings(), workspace).names()
    assert (names["labelled"], names["validation"]) == (NAMES[:3], NAMES[3:])


def test_numbered_scans_are_not_taken_for_channels(data):
    for name in ("scan_0000", "scan_0001"):
        save(data / "images" / f"{name}.nii", blob()[0])
    save(data / "labels" / "scan_0000.nii", blob()[1])
    assert pairs(find_cases(data)) == [("scan_0000", True), ("scan_0001", False)]


@pytest.mark.parametrize(
    "folders", [("images", "labels"), ("images", "masks"), ("imagesTr", "labelsTr"), ("Images", "Labels")]
)
def test_plain_folders_pair_by_name(data, folders):
    write_cases(write_cases(data, 5, *folders), 1, folders[0], None, first=5)
    assert pairs(find_cases(data)) == EXPECTED


def test_scans_missing_from_the_index_are_used_with_a_note(data):
    decathlon(data)
    write_cases(data, 1, "imagesTr", "labelsTr", first=6)
    dataset = find_cases(data)
    assert pairs(dataset) == [*EXPECTED, ("case6", True)]
    assert "does not list the files of case6" in messages(dataset.warnings)


def test_litter_is_ignored(data):
    write_cases(data)
    for name in ("._case0.nii.gz", ".DS_Store", "Thumbs.db", "case0.json", "notes.txt", "desktop.ini"):
        for folder in ("images", "labels"):
            (data / folder / name).write_text("litter")
    assert pairs(find_cases(data)) == EXPECTED[:5]


def test_odd_names_links_and_a_read_only_folder(data, tmp_path, workspace):
    source = write_cases(tmp_path / "source")
    names = ["a b.v1.2", "Ренат", "患者", "cafe\u0301", "UP"]
    for folder in ("images", "labels"):
        (data / folder).mkdir(parents=True)
        for index, name in enumerate(names):
            spelled = "caf\u00e9" if folder == "labels" and index == 3 else name
            link = data / folder / (spelled + (".NII.GZ" if name == "UP" else ".nii.gz"))
            link.symlink_to(source / folder / f"case{index}.nii.gz")
        (data / folder).chmod(0o555)
    before = sorted(data.rglob("*"))
    found = survey(data, workspace)
    assert not found.errors
    assert {case.name for case in found.labelled} == {*names[:3], "caf\u00e9", "UP"}
    assert {case.image.digest for case in found.cases} == {c.image.digest for c in survey(source, workspace).cases}
    assert sorted(data.rglob("*")) == before


def test_orphans_missing_files_and_clashes_are_all_named(data):
    decathlon(data)
    save(data / "labelsTr" / "orphan.nii.gz", blob()[1])
    (data / "imagesTr" / "case1.nii.gz").unlink()
    save(data / "imagesTr" / "case2.nii", blob()[0])
    text = messages(find_cases(data).errors)
    assert "orphan.nii.gz: has no image" in text
    assert "case1.nii.gz: is listed in dataset.json but missing" in text
    assert "case2.nii.gz: has the same case name as" in text


def test_a_scan_stored_twice_warns_and_never_straddles_a_split(data, workspace):
    write_cases(data, 6)
    save(data / "images" / "twin.nii", blob(0)[0].astype("float32"))
    shutil.copy(data / "labels" / "case0.nii.gz", data / "labels" / "twin.nii.gz")
    shutil.copy(data / "images" / "case0.nii.gz", data / "images" / "unlabelled_twin.nii.gz")
    found = survey(data, workspace)
    assert "twin.nii: is the same scan as" in messages(found.warnings)
    for fold in range(5):
        names = split_cases(found, Settings(fold=fold), workspace).names()
        held_out = "case0" in names["validation"]
        assert ("twin" in names["validation"], "unlabelled_twin" not in names["unlabelled"]) == (held_out, held_out)


def test_the_pancreas_settings_fit_the_real_index(real_data, data):
    index = real_data / "Task07_Pancreas_index" / "dataset.json"
    content = json.loads(index.read_text())
    for name in [*(path for entry in content["training"] for path in entry.values()), *content["test"]]:
        (data / name).parent.mkdir(parents=True, exist_ok=True)
        (data / name).touch()
    shutil.copy(index, data)
    dataset = find_cases(data)
    settings = load_settings(Path(__file__).parents[2] / "configs" / "pancreas.yaml")
    assert (sum(labelled for _, labelled in pairs(dataset)), len(dataset.cases)) == (281, 420)
    assert choose_labels(dataset.label_names, settings.labels) == choose_labels(dataset.label_names, None)
    assert (dataset.modalities, settings.normalisation) == (("CT",), "ct")


def test_labelled_validation_and_test_entries_of_an_index_are_not_trained_on(data, workspace):
    write_cases(data, 5)
    entries = [{"image": f"images/{name}.nii.gz", "label": f"labels/{name}.nii.gz"} for name in NAMES]
    index = {"training": entries[:3], "validation": entries[3:4], "test": entries[4:]}
    (data / "dataset.json").write_text(json.dumps(index))
    names = split_cases(survey(data, workspace), Settings(), workspace).names()
    assert (names["labelled"], names["validation"], names["unlabelled"]) == (NAMES[:3], ["case3"], [])


def test_a_plainly_named_scan_may_lie_among_nnunets(data):
    for index, name in enumerate(("a_0000", "b")):
        save(data / "imagesTr" / f"{name}.nii.gz", blob(index)[0])
        save(data / "labelsTr" / f"{name[0]}.nii.gz", blob(index)[1])
    found = find_cases(data)
    assert ([case.name for case in found.cases if case.label], found.errors) == (["a", "b"], ())


@pytest.mark.parametrize("size", [0.001, 1000])
def test_a_scan_in_the_wrong_unit_is_an_error(data, workspace, size):
    save(write_cases(data) / "images" / "odd.nii", blob(9)[0], np.diag([size, size, size, 1]))
    assert "odd.nii: has voxels of" in messages(survey(data, workspace).errors)
