import shutil
import subprocess
import sys

import numpy as np
import pytest
from mlflow.artifacts import download_artifacts

from segtrial import api
from segtrial.services.environment import variables
from tests.formats import save_slicer
from tests.support import assert_exit, blob, for_blobs, load, save, write_cases


@pytest.fixture
def held_out(trained, phantoms, tmp_path):
    (tmp_path / "scans").mkdir()
    for name in trained.result.validation_cases:
        shutil.copy(phantoms / "images" / f"{name}.nii.gz", tmp_path / "scans")
    return tmp_path / "scans"


def test_predict_then_score_repeats_the_validation(trained, phantoms, held_out, cli, tmp_path):
    assert trained.result.metrics["dice"] > 0.1
    (held_out / "bad.nii").touch()
    done = cli("predict", trained.result.model_uri, held_out, tmp_path / "out", "--window-batch", "3", *trained.at)
    assert_exit(done, 2, "bad.nii: is empty")
    assert len(done.json["outputs"]) == 2
    scored = cli("score", tmp_path / "out", phantoms / "labels").json["metrics"]
    assert scored["dice"] == trained.result.metrics["dice"]
    # A prepared case keeps five digits of its spacing.
    assert scored == pytest.approx(trained.result.metrics, rel=1e-4)


def test_validate_leaves_out_training_cases_and_takes_other_windows(trained, phantoms, cli):
    done = cli("validate", trained.result.model_uri, phantoms, *trained.at).json
    assert (done["left_out"], done["metrics"]) == (8, trained.result.metrics)
    flags = ["--roi", "8,12,8", "--overlap", "0.25", "--flip-average"]
    other = cli("validate", f"runs:/{trained.result.run_id}/model", phantoms, *flags, *trained.at).json
    assert other["metrics"]["dice"] != done["metrics"]["dice"]
    assert trained.store.client.get_run(other["run_id"]).data.params["window.roi"] == "[8, 12, 8]"


@pytest.mark.parametrize(
    "model", ["models:/nothing/1", "models:/phantoms@nobody", "models:/phantoms", "runs:/0/model", "."]
)
def test_an_unknown_model_exits_2(trained, held_out, cli, tmp_path, model):
    done = cli("predict", model, held_out, tmp_path / "out", *trained.at)
    assert_exit(done, 2, model)


def test_the_logged_model_works_without_a_workspace(trained, held_out, cli, tmp_path, clean_environment):
    with variables({"MLFLOW_TRACKING_URI": trained.store.uri}):
        folder = download_artifacts(trained.result.model_uri, dst_path=tmp_path / "m")
    scan = next(held_out.iterdir())
    expected = load(cli("predict", folder, scan, tmp_path / "out").json["outputs"][0])
    script = """
import sys, mlflow.pyfunc, nibabel, numpy
model, scan = mlflow.pyfunc.load_model(sys.argv[1]), nibabel.load(sys.argv[2])
assert sys.modules["segtrial"].__file__.startswith(sys.argv[1])
open("file.nii.gz", "wb").write(model.predict(open(sys.argv[2], "rb").read()))
numpy.save("placed.npy", model.predict({"image": scan.get_fdata(), "affine": scan.affine}))
numpy.save("bare.npy", model.predict(scan.get_fdata()))
"""
    environment = clean_environment | {"MLFLOW_DISABLE_TELEMETRY": "true"}
    subprocess.run([sys.executable, "-c", script, folder, scan], cwd=tmp_path, env=environment, check=True)
    np.testing.assert_array_equal(load(tmp_path / "file.nii.gz"), expected)
    np.testing.assert_array_equal(np.load(tmp_path / "placed.npy"), expected)
    assert (np.load(tmp_path / "bare.npy") == expected).mean() > 0.95


def test_post_processing_changes_without_training_again(stand_in, data, workspace, cli, tmp_path):
    stand_in.level, at = 2.0, ["--workspace", workspace.root]
    model = api.train(write_cases(data, 5), for_blobs(), workspace=workspace.root).model_uri
    image = np.full((60, 8, 8), 25, np.int16)
    image[2:10, 2:6, 2:6] = image[50:53, 2:6, 2:6] = 125
    scan = save(tmp_path / "scan.nii", image)
    for pairs, voxels in (([], 11 * 16), (["keep_largest=[1]"], 8 * 16)):
        assert load(cli("predict", model, scan, tmp_path / "out", *pairs, *at).json["outputs"][0]).sum() == voxels
    assert "keep_largest names [3]" in cli("predict", model, scan, tmp_path / "out", "keep_largest=[3]", *at).err


def test_a_renamed_segment_is_not_scored_against_another(stand_in, workspace, tmp_path):
    def write(folder, names, first):
        for index in range(first, first + 5):
            image, mask = blob(index, values=tuple(names))
            save(folder / "images" / f"c{index}.nii", image)
            save_slicer(folder / "labels" / f"c{index}.seg.nrrd", mask, np.eye(4), names)
        return folder

    stand_in.level, at = 2.0, {"workspace": workspace.root}
    taught = write(tmp_path / "taught", {1: "gland", 2: "tumour"}, 0)
    model = api.train(taught, for_blobs(labels={"mass": [2]}), **at).model_uri
    other = write(tmp_path / "other", {1: "tumour", 2: "gland"}, 10)
    with pytest.raises(api.InputError, match="gives 'tumour' another value"):
        api.validate(model, other, **at)
    (other / "dataset.json").write_text('{"labels": {"background": 0, "tumour": 2}}')
    [row, *_] = api.validate(model, other, **at).cases
    assert row.reference_ml == pytest.approx((blob(10, values=(1, 2))[1] == 1).sum() / 1000)
