"""What a release stored opens whole, and gives the results that it gave then."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from segtrial import api, library
from segtrial.models.saved import SavedModel
from tests.release.archives import FIRST_RELEASE, RELEASES, unpack
from tests.release.surface import mlflow_client
from tests.support import load

also_the_first = pytest.mark.parametrize("release", [FIRST_RELEASE, *RELEASES], indirect=True)


@pytest.fixture(params=RELEASES)
def release(request, tmp_path):
    return unpack(request.param, tmp_path)


def assert_same_masks(outputs, folder):
    assert len(outputs) == 8
    for path in outputs:
        assert (expected := load(folder / path.name)).any()
        assert np.mean(load(path) == expected) > 0.999


def assert_near_weights(ours, theirs):
    """Another processor rounds otherwise, so the weights of two model folders are near and not equal."""
    resumed, unbroken = SavedModel.read(ours).weights, SavedModel.read(theirs).weights
    assert resumed.keys() == unbroken.keys()
    for name, expected in unbroken.items():
        assert np.linalg.norm(resumed[name] - expected) < 0.05 * np.linalg.norm(expected), name


@also_the_first
def test_an_export_predicts_its_masks_and_can_be_exported_again(release, tmp_path):
    again = api.export(tmp_path / "export", tmp_path / "again", **release.at)
    for model in (tmp_path / "export", again):
        done = api.predict(model, release.data / "images", tmp_path / f"from {model.name}", **release.at)
        assert_same_masks(done.outputs, tmp_path / "masks")


@also_the_first
def test_mlflow_loads_an_export_with_todays_segtrial_imported(release, tmp_path, clean_environment):
    script = """
import pathlib, segtrial, mlflow.pyfunc
scan = pathlib.Path("phantoms/images/phantom_0.nii.gz").read_bytes()
pathlib.Path("mask.nii.gz").write_bytes(mlflow.pyfunc.load_model("export").predict(scan))
"""
    environment = clean_environment | {"MLFLOW_DISABLE_TELEMETRY": "true"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    assert np.mean(load(tmp_path / "mask.nii.gz") == load(tmp_path / "masks" / "phantom_0.nii.gz")) > 0.999


def test_a_two_stage_model_predicts_from_the_registry_and_from_its_onnx_file(release, tmp_path):
    assert release.unbroken["stages"] == 2
    for model, masks in {release.unbroken["model_uri"]: "masks", tmp_path / "export.onnx": "onnx-masks"}.items():
        done = api.predict(model, release.data / "images", tmp_path / f"new {masks}", **release.at)
        assert_same_masks(done.outputs, tmp_path / masks)


def test_the_model_of_a_removed_method_is_listed_and_predicts(tmp_path):
    release = unpack("1014cda", tmp_path)
    stored = release.removed_methods["atlas"]
    for (row,) in (api.runs(method="atlas", **release.at).runs, api.models(method="atlas", **release.at).models):
        assert (row.run_id, row.model_uri) == (stored["run_id"], stored["model_uri"])
        assert row.dice == pytest.approx(stored["metrics"]["dice"], abs=0.001)
    assert api.runs(stored["run_id"], **release.at).settings["method"] == "atlas"
    assert api.clean(**release.at) > 0
    done = api.predict(stored["model_uri"], release.data / "images", tmp_path / "out", **release.at)
    assert_same_masks(done.outputs, tmp_path / "atlas-masks")


@also_the_first
def test_a_stopped_run_ends_as_it_would_have_in_its_release(prefect_api, release, tmp_path):
    def epoch_seconds():
        history = mlflow_client(tmp_path / "workspace").get_metric_history(release.stopped, "epoch/seconds")
        return {(metric.step, metric.value) for metric in history}

    before = epoch_seconds()
    result = api.resume(release.stopped, release.data, **release.at)
    assert (result.run_id, result.steps) == (release.stopped, release.unbroken["steps"])
    assert result.metrics["dice"] == pytest.approx(release.unbroken["metrics"]["dice"], abs=0.02)
    assert_near_weights(api.export(result.model_uri, tmp_path / "resumed", **release.at), tmp_path / "unbroken")
    # A run that began again would have logged other times for its first epochs.
    assert {(step, seconds) for step, seconds in epoch_seconds() if step <= max(before)[0]} == before
    assert api.resume(release.stopped, release.data, **release.at) == result


def test_the_same_call_of_the_library_resumes_its_folder(release, tmp_path):
    class Steps(library.Listener):
        count = 0

        def on_step(self, progress):
            self.count += 1

    prepared = library.prepare(release.data, library.Settings(**release.library["settings"]), **release.at)
    trained = library.train_model(prepared, tmp_path / "library-run", steps := Steps())
    assert trained.steps == 40
    assert 0 < steps.count <= 20
    assert_near_weights(trained.model, tmp_path / "library-unbroken")


def test_a_registration_model_aligns_and_scores_as_it_did(prefect_api, release, tmp_path):
    uri = release.registration["trained"]["model_uri"]
    moving, fixed = (release.data / "images" / f"phantom_{index}.nii.gz" for index in (0, 1))
    for index, model in enumerate([uri, tmp_path / "registration-export"]):
        out, mask = tmp_path / f"out {index}", release.data / "labels" / moving.name
        done = api.registration_apply(model, moving, fixed, out, mask=mask, **release.at)
        np.testing.assert_allclose(load(done.image), load(tmp_path / "aligned" / done.image.name), atol=1.01)
        assert np.mean(load(done.mask) == load(tmp_path / "aligned" / done.mask.name)) > 0.999
    result, stored = api.registration_validate(uri, release.data, **release.at), release.registration["validated"]
    assert result.left_out == stored["left_out"]
    for name in ("dice_before", "dice", "log_jacobian_sd"):
        assert result.metrics[name] == pytest.approx(stored["metrics"][name], abs=0.005)


def test_a_stopped_registration_is_listed_and_its_command_ends_as_it_would_have(prefect_api, release, tmp_path):
    stored = release.registration
    assert api.runs(stored["stopped"], **release.at).runs[0].status == "KILLED"
    settings = api.Settings(**stored["settings"], name="stopped-aligning")
    with pytest.raises(api.InputError, match="other scans"):
        api.registration_train(
            release.data, settings.model_copy(update={"fold": 1}), resume=stored["stopped"], **release.at
        )
    result = api.registration_train(release.data, settings, resume=stored["stopped"], **release.at)
    assert len(list(tmp_path.glob("workspace/registrations/*/model"))) == 2
    assert result.steps == stored["trained"]["steps"]
    for name in ("dice_before", "dice", "log_jacobian_sd"):
        assert result.metrics[name] == pytest.approx(stored["trained"]["metrics"][name], abs=0.02)


def test_the_first_releases_unchanged_retraining_stays_unchanged(prefect_api, cli, tmp_path):
    release = unpack(FIRST_RELEASE, tmp_path)
    settings = ["-c", tmp_path / "settings.yaml", "retrain.minimum_dice=0"]
    done = cli("retrain", release.data, *settings, "--workspace", tmp_path / "workspace")
    assert (done.json.get("decision"), done.json.get("champion_version")) == ("unchanged", "1"), done.err


def test_a_scheduled_model_stays_unchanged_until_another_mask_is_corrected(prefect_api, release, tmp_path):
    def cases(challenger):
        return challenger["labelled"] + len(challenger["validation_cases"])

    def night():
        folders = {"incoming": str(tmp_path / "incoming"), "outgoing": str(tmp_path / "outgoing")}
        rules = api.Retraining(minimum_dice=0, settle_seconds=0, **folders)
        return api.retrain(release.data, api.Settings(**release.scheduled["settings"]), rules, **release.at)

    # A mask's record names its scan by the full path, and a user's scans are still where they were.
    for record in (tmp_path / "outgoing" / ".review").glob("*.json"):
        record.write_text(record.read_text().replace(json.dumps(release.root)[:-1], json.dumps(str(tmp_path))[:-1]))
    last, masks = release.scheduled["last"], {path: path.read_bytes() for path in tmp_path.glob("outgoing/*.nii.gz")}
    assert (cases(last["challenger"]), len(masks)) == (9, 2)

    same = night()
    assert (same.decision, same.champion_version, same.skipped) == ("unchanged", last["champion_version"], ())
    assert same.reason.startswith("The data, split, settings and champion are those of the last attempt")
    # The waiting mask was an earlier champion's, so it is drawn again. Its old version is kept.
    changed = {path.name: content for path, content in masks.items() if path.read_bytes() != content}
    assert set(changed) <= {"phantom_9.nii.gz"}
    assert set(changed.values()) <= {path.read_bytes() for path in tmp_path.glob("outgoing/.review/**/*.nii.gz")}

    shutil.copy(tmp_path / "drawn" / "phantom_9.nii.gz", tmp_path / "outgoing")
    assert cases(night().challenger.model_dump()) == 10
