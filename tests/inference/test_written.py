"""What `predict` writes for regions and for small specimens, and what it leaves when the disk is full."""

import csv
import json
import resource
from contextlib import contextmanager

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

from segtrial import api, library
from segtrial.data.components import largest_cluster
from segtrial.data.formats.volume import Output
from segtrial.data.geometry import body_scale
from segtrial.data.layers import holds
from segtrial.data.scans import read_image
from segtrial.errors import is_disk_full
from segtrial.inference.segmenter import Segmenter
from segtrial.prediction.folder import MaskFolder
from segtrial.prediction.outputs import Origin, write_output
from segtrial.prediction.predict import predict_and_review, predict_files
from segtrial.prediction.saved_masks import read_by_name
from segtrial.reporting.tables import label_rows
from tests.formats import named_mask, save_series
from tests.support import blob, for_blobs, save, set_up, thresholding, write_cases

MICRONS = np.diag([0.01, 0.01, 0.02, 1])


@pytest.mark.parametrize("wanted", ["seg.nrrd", "dicom-seg", "rtstruct"])
@pytest.mark.parametrize(
    "regions", [{"whole": [1, 2, 3], "core": [2, 3], "enhancing": [3]}, {"upper": [1, 2], "lower": [2, 3]}]
)
def test_a_region_is_written_whole_and_read_back_as_its_values(data, workspace, tmp_path, wanted, regions):
    write_cases(data, values=(1, 2, 3))
    (data / "dataset.json").write_text(json.dumps({"labels": {"background": 0, **regions}}))
    card, (image, mask) = set_up(data, workspace, for_blobs())[2], blob(values=(1, 2, 3))
    model = Segmenter(card, lambda windows: np.eye(4, dtype=np.float32)[np.broadcast_to(mask, windows.shape[:4])])
    save_series(tmp_path / "in" / "case0", image, np.eye(4))
    [written] = predict_files([model], tmp_path / "in", tmp_path / "out", format=wanted).outputs
    layers, names = named_mask(written, scan := read_image([tmp_path / "in" / "case0"]))
    for name, values in regions.items():
        [value] = [value for value in names if names[value] == name]
        np.testing.assert_array_equal(holds(layers, [value]), np.isin(mask, values), name)
    [record] = MaskFolder(tmp_path / "out").records()
    assert record.is_untouched
    known = record.assessment
    np.testing.assert_array_equal(read_by_name(written, scan.canvas, known.legend, known.regions)[0], mask)
    assert {each.metrics["dice"] for each in api.score(written, data / "labels" / "case0.nii.gz").labels} == {1}


@contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("ending", ["nrrd", "seg.nrrd", "mha", "mhd", "nii.gz"])
@pytest.mark.parametrize("room", [0, 60])
def test_a_full_disk_is_an_error_and_the_old_mask_stays(tmp_path, ending, room):
    mask, target = blob()[1], tmp_path / f"a.{ending}"
    header = nib.Nifti1Image(mask, np.eye(4)).header
    write_output(target, Output(mask, header, names={1: "a"}), Origin(""))
    with pytest.raises(OSError) as raised, files_limited_to(room):
        write_output(target, Output(1 - mask, header, names={1: "a"}), Origin(""))
    assert is_disk_full(raised.value)
    np.testing.assert_array_equal(sitk.GetArrayFromImage(sitk.ReadImage(str(target))).T, mask)


def test_lengths_for_a_human_shrink_only_for_a_small_specimen():
    assert [body_scale(each) for each in ((0.27, 0.27, 3), (0.2, 0.2, 0.2), (0.1, 0.1, 0.1), (0.01, 0.01, 0.02))] == [
        1,
        1,
        0.1,
        0.01,
    ]
    mask = np.zeros((60, 8, 8), bool)
    mask[:4], mask[8], mask[58] = True, True, True
    np.testing.assert_array_equal(largest_cluster(mask, (0.01,) * 3), largest_cluster(mask, (1,) * 3))
    assert not largest_cluster(mask, (0.01,) * 3)[58].any()


def test_a_specimen_a_hundred_times_smaller_has_the_same_scores_and_its_own_volume(data, workspace, tmp_path):
    for index in range(5):
        for folder, voxels in zip(("images", "labels"), blob(index), strict=True):
            save(data / folder / f"c{index}.nii", voxels, MICRONS)
    mask = blob()[1]
    scores = []
    for name, affine in {"small": MICRONS, "large": np.diag([1, 1, 2, 1])}.items():
        pair = [save(tmp_path / name / f"{shift}.nii", np.roll(mask, shift, 0), affine) for shift in (0, 3)]
        scores.append(api.score(*pair))
    assert 0 < scores[0].metrics["nsd"] == scores[1].metrics["nsd"] < 1
    assert label_rows(scores[0])[0]["HD95 mm"] == "0.030"
    card = library.prepare(data, for_blobs(spacing=[0.01, 0.01, 0.02]), workspace=workspace.root).card
    done = predict_and_review([thresholding(card, level=1.5)], data / "images", tmp_path / "out", workspace)
    with done.summary.open() as file:
        assert [float(row["volume_ml"]) for row in csv.DictReader(file)] == pytest.approx([6e-8] * 5, rel=1e-3, abs=0)
    assert "0.000000060" in done.review.read_text()
