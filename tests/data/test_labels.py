import json

import numpy as np
import pytest

from segtrial.data.labels import choose_labels
from segtrial.data.scans import read_mask
from segtrial.errors import FileError, InputError
from tests.support import blob, messages, save, set_up, survey, tiny, write_cases


@pytest.mark.parametrize("values", [(255,), (1, 2, 4)])
def test_sparse_values_are_mapped_inside_and_written_back(data, workspace, values):
    labels = choose_labels(survey(write_cases(data, values=values), workspace).label_names(), None)
    mask = blob(values=values)[1]
    assert np.unique(labels.to_classes(mask)).tolist() == list(range(len(values) + 1))
    np.testing.assert_array_equal(labels.to_values(labels.to_classes(mask)), mask)


def test_floats_near_whole_numbers_are_rounded_with_a_note(tmp_path):
    mask = blob(values=(1, 2))[1]
    scan = read_mask(save(tmp_path / "a.nii", np.choose(mask, [0, 0.9882, 2.0235]).astype(np.float32)))
    np.testing.assert_array_equal(scan.voxels, mask)
    assert "rounded" in messages(scan.warnings)


@pytest.mark.parametrize(
    ("voxels", "message"),
    [
        (blob()[1] * np.float32(0.5), r"values like 0\.5.*interpolated"),
        (np.arange(960, dtype=np.int16).reshape(12, 10, 8), "959 values besides 0.*swapped"),
        (-blob()[1].astype(np.int8), "from -1"),
    ],
)
def test_what_is_no_mask_is_refused(tmp_path, voxels, message):
    with pytest.raises(FileError, match=message):
        read_mask(save(tmp_path / "a.nii", voxels))


def test_an_undeclared_value_is_named_with_its_count(data, workspace):
    (write_cases(data) / "dataset.json").write_text(json.dumps({"labels": {"0": "background", "1": "organ"}}))
    save(data / "labels" / "case3.nii.gz", blob(values=(1, 7))[1])
    assert "case3.nii.gz: holds the value 7 in 30 voxels" in messages(survey(data, workspace).errors)


def test_an_empty_mask_and_an_unseen_label_work_with_warnings(data, workspace, warnings_logged):
    (write_cases(data) / "dataset.json").write_text(json.dumps({"labels": {"1": "organ", "2": "tumour"}}))
    save(data / "labels" / "case3.nii.gz", 0 * blob()[1])
    assert "case3.nii.gz: has no foreground" in messages(survey(data, workspace).warnings)
    *_, patches = set_up(data, workspace, tiny(fold="all", spacing=[1, 1, 1]))
    assert {int(patches.group(step).classes.max()) for step in range(20)} <= {0, 1}
    assert "No labelled training case holds 'tumour'" in "".join(warnings_logged)


def test_a_setting_selects_and_merges_labels():
    names = {1: "a", 2: "b", 3: "c", 7: "d"}
    labels = choose_labels(names, {"gland": (7,), "both": (2, 3)})
    mask = np.array([0, 1, 2, 3, 7]).reshape(5, 1, 1)
    assert labels.to_values(labels.to_classes(mask)).ravel().tolist() == [0, 0, 2, 2, 7]
    with pytest.raises(InputError, match=r"names \[9\]"):
        choose_labels(names, {"x": (9,)})
