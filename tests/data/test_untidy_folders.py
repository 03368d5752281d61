"""Folders that hold more than their cases, name them oddly, or have one bad file."""

import os
import resource
import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest

from segtrial import api
from segtrial.data.formats import digest_of_files
from segtrial.data.layouts import find_cases
from segtrial.data.layouts.scans_only import find_scans
from segtrial.data.scans import read_image
from segtrial.errors import FileError
from segtrial.prediction.predict import predict_and_review, predict_files
from tests.formats import save_itk, save_series, save_slicer
from tests.support import blob, for_blobs, load, messages, save, set_up, survey, thresholding, write_cases

SPOTS = [(2, 2, 2), (9, 2, 5), (2, 9, 9), (10, 10, 2), (14, 6, 10)]


@pytest.fixture
def model(tmp_path, workspace):
    found = thresholding(set_up(write_cases(tmp_path / "taught"), workspace, for_blobs())[2], level=1.5)
    found.content = "weights"
    return found


def test_further_images_of_a_patient_are_no_unlabelled_cases(data, workspace):
    write_cases(write_cases(data, 4), 2, labels=None, first=4)
    for index in (0, 1, 5):
        save(data / "images" / f"case{index}_adc.nii.gz", 500 - blob(index)[0])
    save(data / "images" / "case2_flair.nii.gz", blob(2)[0][::2], np.diag([2, 1, 1, 1]))
    save(data / "unlabelled" / "other0.nii.gz", blob(9)[0])
    found = survey(data, workspace)
    assert [case.name for case in found.cases if not case.mask] == ["case4", "case5", "other0"]
    assert "case0_adc.nii.gz: is a further image" in messages(found.warnings)


def test_the_same_holds_in_a_folder_for_each_patient(data, workspace):
    for index in range(3):
        image, mask = blob(index)
        for name, voxels in {"ct": image, "ct_seg": mask, "dose": 500 - image}.items():
            save(data / f"p{index}" / f"{name}.nii.gz", voxels)
    result = api.check(data, workspace=workspace.root)
    assert (result.labelled, result.unlabelled) == (3, 0)
    assert "dose.nii.gz" in messages(result.warnings)


def write_lesions(data, counts, numbered=True):
    for index, count in enumerate(counts):
        mask = np.zeros((18, 14, 14), np.uint8)
        for number, spot in enumerate(np.random.default_rng(index).permutation(5)[:count], start=1):
            mask[tuple(slice(at, at + 3) for at in SPOTS[spot if numbered else number])] = number
        save(data / "images" / f"c{index}.nii", blob(index, mask.shape)[0])
        save(data / "labels" / f"c{index}.nii", mask)
    return data


@pytest.mark.parametrize("counts", [[1, 2, 1, 3, 2, 1], [1, 2, 1, 1, 2, 1]])
def test_numbered_lesions_are_refused_with_the_setting_for_each_reading(data, workspace, tmp_path, counts):
    at, values = {"workspace": workspace.root}, list(range(1, max(counts) + 1))
    assert f"labels={{lesion: {values}}}" in messages(api.check(write_lesions(data, counts), **at).errors)
    assert api.check(data, labels={"lesion": values}, **at).errors == ()
    assert api.check(write_lesions(tmp_path / "organs", counts, numbered=False), **at).errors == ()


@pytest.mark.parametrize("kind", ["named", "running"])
def test_other_ways_to_number_lesions_are_refused_too(data, workspace, kind):
    before = 0
    for path in sorted(write_lesions(data, [1, 2, 1, 3, 2, 1]).glob("labels/*")):
        mask = np.array(load(path))
        if kind == "named":
            names = {value: f"Lesion {value}" for value in range(1, mask.max() + 1)}
            save_slicer(path.with_suffix(".seg.nrrd"), mask, np.eye(4), names), path.unlink()
        else:
            save(path, np.where(mask, mask + before, 0).astype(np.uint8))
            before += mask.max()
    assert "seems to number its lesions" in messages(api.check(data, workspace=workspace.root).errors)


def test_score_refuses_numbered_lesions_against_plain_ones(data, tmp_path):
    for path in write_lesions(data, [1, 2, 1, 3, 2, 1]).glob("labels/*"):
        save(tmp_path / "out" / path.name, (load(path) > 0).astype(np.uint8))
    with pytest.raises(api.InputError, match="seems to number its lesions"):
        api.score(tmp_path / "out", data / "labels")
    assert api.score(tmp_path / "out", data / "labels", labels={"lesion": [1, 2, 3]}).metrics["dice"] == 1


def test_score_takes_an_organ_without_a_segment_as_not_drawn(tmp_path):
    mask, names = blob(values=(1, 2, 3))[1], {1: "liver", 2: "spleen", 3: "tumour"}
    for case, drawn in {"a": names, "b": {1: "liver"}}.items():
        save_slicer(tmp_path / "out" / f"{case}.seg.nrrd", mask, np.eye(4), names)
        save_slicer(tmp_path / "drawn" / f"{case}.seg.nrrd", mask * np.isin(mask, list(drawn)), np.eye(4), drawn)
    result = api.score(tmp_path / "out", tmp_path / "drawn")
    assert [(row.label, row.dice) for row in result.cases if row.case == "b"] == [(1, 1), (3, None)]
    assert "has no segment 'spleen', which counts as not drawn" in " ".join(result.warnings)


def test_names_with_serial_numbers_in_a_folder_each(data, workspace):
    for index in range(4):
        image, mask = blob(index)
        files = {"MR_Flair": image, "MR_T1": 300 - image, **({"OT": mask} if index else {})}
        for serial, (kind, voxels) in enumerate(files.items(), start=70613 + 7 * index):
            name = f"VSD.Brain.XX.O.{kind}.{serial}"
            save(data / str(index + 1) / name / f"{name}.nii", voxels)
    found = survey(data, workspace)
    assert (found.errors, len(found.labelled), len(found.cases)) == ((), 3, 4)
    assert found.dataset.channel_names == ("FLAIR", "T1")
    for case in found.labelled:
        assert case.case.label.parents[1] == case.case.images[1].parents[1]
    for case in found.labelled:
        case.case.label.unlink()
    scans, errors, _ = find_scans(data, 2, names=("T1", "FLAIR"))
    assert (errors, [[path.name.split(".")[4] for path in files] for files in scans.values()]) == (
        [],
        [["MR_T1", "MR_Flair"]] * 4,
    )


def test_files_that_were_unpacked_into_folders_of_their_names(data, workspace):
    for index in range(3):
        image, mask = blob(index)
        for kind, voxels in {"flair": image, "t2": 300 - image, "seg": mask}.items():
            save(data / f"p{index}" / f"p{index}_{kind}.nii" / f"{len(kind) * 1234 + index}_upload.nii", voxels)
    found = survey(data, workspace)
    assert (found.errors, len(found.labelled), found.dataset.channel_names) == ((), 3, ("FLAIR", "T2"))


def test_a_series_for_each_structure_beside_the_scan(data, workspace):
    for index in (1, 2, 10):
        (image, mask), folder = blob(index, values=(1, 2)), data / f"3Dircadb1.{index}"
        first = save_series(folder / "PATIENT_DICOM", image, np.eye(4))[0]
        same = {"SeriesInstanceUID": first.SeriesInstanceUID}
        save_series(folder / "LABELLED_DICOM", mask, np.eye(4), **same)
        for name, inside in {"liver": mask > 0, f"livertumor0{index % 3}": mask == 2}.items():
            save_series(folder / "MASKS_DICOM" / name, 255 * inside, np.eye(4), **same)
    dataset = find_cases(data, api.Reading(segments=["liver", "livertumor*"]))
    result = api.check(data, reading=api.Reading(segments=["liver", "livertumor*"]), workspace=workspace.root)
    assert (result.errors, result.labelled, result.unlabelled) == ((), 3, 0)
    assert dataset.label_names == {1: "liver", 2: "livertumor"}
    assert [row.median[0] for row in result.summary if row.name.endswith("ml")] == [0.06, 0.03]


@pytest.mark.parametrize("ending", ["mhd", "nhdr"])
def test_a_replaced_data_file_of_another_name_is_a_new_scan(tmp_path, model, ending):
    def write(image):
        [data_file] = set(save_itk(tmp_path / "in" / f"a.{ending}", image, np.eye(4)).parent.glob("a.*raw*"))
        return data_file.replace(data_file.with_name(data_file.name.replace("a.", "voxels.", 1))), data_file.name

    (image, mask), header = blob(), tmp_path / "in" / f"a.{ending}"
    new, old = write(image)
    header.write_text(text := header.read_text().replace(old, new.name))
    [first] = predict_files([model], tmp_path / "in", tmp_path / "out", format="nifti").outputs
    np.testing.assert_array_equal(load(first), mask)
    before = digest_of_files([header])
    new.write_bytes(new.read_bytes()[::-1])
    assert (header.read_text(), digest_of_files([header]) != before) == (text, True)
    assert predict_files([model], tmp_path / "in", tmp_path / "out", format="nifti").reused == 0


def test_a_name_that_is_not_utf_8_fails_alone(tmp_path, model, workspace):
    write_cases(tmp_path / "in", 2, labels=None)
    save(tmp_path / "in" / "images" / os.fsdecode(b"M\xfcller.nii"), blob(5)[0])
    done = predict_and_review([model], tmp_path / "in", tmp_path / "out", workspace)
    assert len(done.outputs) == 2
    assert "M\\xfcller.nii: has a path that is not valid UTF-8" in messages(done.errors)
    assert done.model_dump_json()


def test_a_truncated_giant_fails_alone_even_if_it_does_not_fit_in_memory(tmp_path):
    header = nib.Nifti1Image(np.zeros((2, 2, 2)), np.eye(4)).header
    header.set_data_shape((1200, 1200, 1200))
    (path := tmp_path / "giant.nii").write_bytes(header.binaryblock + bytes(1000))
    with pytest.raises(FileError, match="truncated"):
        read_image([path])
    script = "import sys, pathlib; from segtrial.data.scans import read_image; read_image([pathlib.Path(sys.argv[1])])"
    done = subprocess.run(
        [sys.executable, "-c", script, path],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2**32, 2**32)),
    )
    assert "FileError" in done.stderr.splitlines()[-1]


def test_a_lone_channels_number_is_not_in_the_masks_name(tmp_path, model):
    for name in ("liver_7_0000", "slice_0000", "slice_0001"):
        save(tmp_path / "in" / f"{name}.nii.gz", blob(len(name) + int(name[-1]))[0])
    outputs = predict_files([model], tmp_path / "in", tmp_path / "out").outputs
    assert [path.name for path in outputs] == ["liver_7.nii.gz", "slice_0000.nii.gz", "slice_0001.nii.gz"]
    [alone] = predict_files([model], tmp_path / "in" / "liver_7_0000.nii.gz", tmp_path / "alone").outputs
    assert alone.name == "liver_7.nii.gz"
