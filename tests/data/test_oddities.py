"""Headers, intensities and masks that would be misread, or that do not belong with the rest."""

import json

import nibabel as nib
import numpy as np
import pytest

from segtrial import api, library
from segtrial.data.facts import image_facts
from segtrial.data.scans import read_image
from segtrial.inference.validation import Validator
from segtrial.prediction.predict import load_scan
from tests.support import blob, for_blobs, messages, save, thresholding, write_cases

BODY = np.pad(np.ones((10, 8, 8), bool), [(1, 1), (1, 1), (0, 0)])


def ct(seed):
    return np.where(BODY, blob(seed)[0] - 60, -1000).astype(np.int16)


def write(data, image, count=6):
    for index in range(count):
        save(write_cases(data, 1, first=index) / "images" / f"case{index}.nii.gz", image(index))
    return data


def warnings_of(data, workspace, **options):
    result = api.check(data, workspace=workspace.root, **options)
    assert not result.errors
    return [warning.message for warning in result.warnings]


def test_an_sform_of_unit_scale_yields_to_the_pixdim(data, workspace):
    for index in range(3):
        image, mask = blob(index)
        for folder, voxels in (("images", image), ("labels", mask), ("../moved", np.roll(mask, 1, axis=2))):
            file = nib.load(save(data / folder / f"{index}.nii.gz", voxels))
            file.header["pixdim"][1:4] = 1.5, 1.5, 10
            nib.save(nib.Nifti1Image(voxels, None, file.header), file.get_filename())
    [warning] = warnings_of(data, workspace)
    assert "pixdim of 1.5x1.5x10 mm" in warning
    assert api.score(data.parent / "moved", data / "labels").metrics["hd95_mm"] == 10


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda voxels: voxels + 1024, "not in Hounsfield units, unlike most; the intercept"),
        (lambda voxels: (voxels + 1000) / 2000, "not in Hounsfield units, unlike most: rescaled"),
        (lambda voxels: voxels.clip(-125, 275), "clipped to a narrower window"),
    ],
)
def test_scans_unlike_the_rest_are_named_in_one_warning(data, workspace, change, message):
    [warning] = warnings_of(write(data, lambda index: change(ct(index)) if index > 3 else ct(index)), workspace)
    assert f"case4, case5 are {message}" in warning


def test_odd_voxel_sizes_and_volumes_are_named(data, workspace):
    for folder, voxels in zip(("images", "labels"), blob(9), strict=True):
        save(write_cases(data, 6) / folder / "odd.nii.gz", voxels, np.diag([10, 10, 10, 1]))
    spacing, volume = warnings_of(data, workspace)
    assert "odd is unlike most in voxel size" in spacing
    assert "unusual volume in odd: 30 ml" in volume


@pytest.mark.parametrize("padding", [None, -2000, -976])
def test_a_ct_model_warns_of_a_scan_without_its_intercept(data, workspace, tmp_path, padding):
    model = thresholding(library.prepare(write(data, ct), for_blobs(), workspace=workspace.root).card)
    stored = ct(9) + 1024
    stored[0] = padding or stored[0]
    for voxels, count in ((ct(9), 0), (stored, 1)):
        facts = image_facts(read_image([save(tmp_path / "a.nii", voxels)]))
        assert "".join(model.unfamiliar(facts)).count("Hounsfield units") == count


@pytest.mark.parametrize("told", ["by nothing", "by the index", "by the setting"])
def test_signed_mri_is_z_scored_and_never_clipped(data, workspace, told):
    def signed(index):
        # Without a background of 0, it looks like CT.
        return np.where(BODY, (blob(index)[0] - 50) * 30.5, 0 if told == "by nothing" else -300).astype(np.float32)

    write(data, signed)
    if told == "by the index":
        (data / "dataset.json").write_text(json.dumps({"channel_names": {"0": "PSIR"}}))
    settings = for_blobs(normalisation="zscore" if told == "by the setting" else None, fold="all")
    prepared = library.prepare(data, settings, workspace=workspace.root)
    assert prepared.card.normalisation == (None,)
    predicted = load_scan([thresholding(prepared.card)], read_image([data / "images" / "case0.nii.gz"]))
    for voxels in (prepared.cached(prepared.data.split.labelled)[0].image(), predicted.voxels[0]):
        np.testing.assert_array_equal(voxels[..., 0], signed(0))


def test_regions_are_measured_and_scored_as_unions(data, workspace, tmp_path):
    write_cases(data, 5, values=(1, 2))
    (data / "dataset.json").write_text(json.dumps({"labels": {"background": 0, "whole": [1, 2], "core": [2]}}))
    volumes = {row.name: row.median for row in api.check(data, workspace=workspace.root).summary[4:]}
    assert volumes == {"whole in 5 cases, ml": (0.06,), "core in 5 cases, ml": (0.03,)}
    prepared = library.prepare(data, for_blobs(), workspace=workspace.root)
    assert [label.values for label in prepared.data.labels] == [(1,), (2,)]
    # Both predictions call the whole of it core.
    validator = Validator(thresholding(prepared.card, level=1.5), workspace)
    scores = validator.score(cases := prepared.cached(prepared.data.split.validation), 2.0)
    expected = {"whole": 1, "core": pytest.approx(2 / 3)}
    assert {scores.label_names[row.label]: row.dice for row in scores.cases} == expected
    assert list(validator.dice_by_label(cases).values()) == list(expected.values())
    save(tmp_path / "out" / "case0.nii.gz", blob(values=(2, 2))[1])
    assert {each.name: each.metrics["dice"] for each in api.score(tmp_path / "out", data / "labels").labels} == expected


def test_two_values_that_never_share_a_mask_are_pointed_out(data, workspace):
    [warning] = warnings_of(write_cases(write_cases(data, 4), 2, first=4, values=(2,)), workspace)
    assert "case4, case5" in warning
    assert "labels={structure: [1, 2]}" in warning


def test_masks_of_1_beside_masks_of_255_are_refused_until_labels_says_what_they_are(data, workspace):
    errors = api.check(write_cases(write_cases(data, 4), 2, first=4, values=(255,)), workspace=workspace.root).errors
    assert [error.file for error in errors] == [str(data / "labels" / f"case{index}.nii.gz") for index in (4, 5)]
    assert "labels={structure: [1, 255]}" in errors[0].message
    assert warnings_of(data, workspace, labels={"structure": [1, 255]}) == []
    assert warnings_of(data, workspace, labels={"first": [1], "second": [255]}) == []


@pytest.mark.parametrize("axis", [0, 2])
def test_masks_on_a_few_slices_are_refused(data, workspace, axis):
    mask = np.zeros((12, 10, 8), np.uint8)
    np.moveaxis(mask, axis, 0)[1::3, 2:7, 2:7] = 1
    save(write_cases(data, 3) / "labels" / "case1.nii.gz", mask)
    assert "case1.nii.gz: seems to be drawn on a few slices" in messages(
        api.check(data, workspace=workspace.root).errors
    )


@pytest.mark.parametrize("cohort", ["Task04_Hippocampus", "head_neck_ct", "heart_mri"])
def test_the_public_cohorts_raise_no_false_alarm(real_data, workspace, cohort):
    result = api.check(real_data / cohort, workspace=workspace.root)
    twins = cohort == "heart_mri"
    assert (result.errors, result.subjects) == ((), result.labelled + result.unlabelled - twins)
    assert ["is the same scan as" in warning.message for warning in result.warnings] == [True] * twins


def test_ct_that_is_masked_with_zero_is_still_ct_and_a_mask_as_a_channel_is_named(tmp_path):
    scan = save(tmp_path / "a.nii", np.where(BODY, np.where(blob()[0] < 20, -100, 45), 0).astype(np.int16))
    assert image_facts(read_image([scan])).channels[0].ct
    both = read_image([save(tmp_path / "b.nii", ct(0)), save(tmp_path / "c.nii", blob()[1])])
    assert [warning.file for warning in both.warnings] == [str(tmp_path / "c.nii")]
