"""What a model makes of scans whose channels or units are not those that it learned from."""

import numpy as np
import pytest
from mlflow.exceptions import MlflowException

from segtrial import library
from segtrial.errors import InputError
from segtrial.prediction.predict import predict_files
from segtrial.tracking.pyfunc import SegmentationModel
from tests.support import blob, for_blobs, load, messages, save, thresholding, write_cases

FLAIR, MASK = blob()
T1 = blob(1)[0][::-1]


def prepared(data, workspace, **settings):
    return library.prepare(data, for_blobs(fold="all", **settings), workspace=workspace.root)


@pytest.fixture
def model(data, workspace):
    """It marks what is bright in its first channel."""
    for name, voxels in {"flair": FLAIR, "t1": T1, "seg": MASK}.items():
        save(data / "c1" / f"c1_{name}.nii.gz", voxels)
    run = prepared(data, workspace)
    assert run.data.channel_names == ("FLAIR", "T1")
    return thresholding(run.card.model_copy(update={"channel_names": run.data.channel_names}), level=1.5)


def test_renamed_sequences_on_another_scale_give_the_same_mask_and_no_flag(model, tmp_path):
    save(tmp_path / "new" / "c7-t1n.nii.gz", T1 * 100.0)
    save(tmp_path / "new" / "c7-t2f.nii.gz", FLAIR / 100)
    result = predict_files([model], tmp_path / "new", tmp_path / "out")
    assert np.array_equal(load(result.outputs[0]), MASK)
    assert (result.warnings, result.cases[0].flags) == ((), ())
    swapped = thresholding(model.card.model_copy(update={"channel_names": ("T1", "FLAIR")}))
    with pytest.raises(InputError, match="same channels in the same order"):
        predict_files([model, swapped], tmp_path / "new", tmp_path / "both")


def test_a_served_model_takes_named_channels(model, tmp_path):
    served = SegmentationModel.__new__(SegmentationModel)
    served.segmenter = model
    assert np.array_equal(served.predict({"image": {"t1": T1, "t2f": FLAIR}, "affine": np.eye(4)}), MASK)
    t1, flair, both = (save(tmp_path / "a.nii", each).read_bytes() for each in (T1, FLAIR, np.stack([FLAIR, T1], -1)))
    assert served.predict({"nifti:t1": t1, "nifti:t2f": flair}) == served.predict({"nifti": both})
    with pytest.raises(MlflowException, match="Expected the channels FLAIR, T1; received t1, t2"):
        served.predict({"nifti:t1": t1, "nifti:t2": flair})


def test_a_ct_model_fails_only_the_scans_in_other_units(data, workspace, tmp_path):
    ct = np.pad(FLAIR[1:-1] - 60, [(1, 1), (0, 0), (0, 0)], constant_values=-1000)
    save(write_cases(data, 1) / "images" / "case0.nii.gz", ct)
    for name, voxels in {"good": ct, "shifted": ct + 1024, "mri": FLAIR * 9, "unit": (ct + 1000) / 2000}.items():
        save(tmp_path / "new" / f"{name}.nii.gz", voxels)
    result = predict_files([thresholding(prepared(data, workspace).card)], tmp_path / "new", tmp_path / "out")
    assert [path.name for path in result.outputs] == ["good.nii.gz"]
    assert messages(result.errors).count("not the Hounsfield units that the model needs") == 3


def test_a_method_that_needs_unlabelled_scans_names_the_setting_for_test_scans(data, workspace):
    write_cases(write_cases(data, 2), 1, "imagesTs", None, first=2)
    with pytest.raises(InputError, match="use_test_scans=true"):
        prepared(data, workspace, method="mixmatch")
