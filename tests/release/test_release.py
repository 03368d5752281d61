"""Programs that were written against a release keep working, and what it stored still opens."""

import json
import subprocess
import sys
import tarfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pydantic
import pytest

from segtrial import api
from segtrial.settings.files import load_settings
from tests.release import surface
from tests.stored.write import write_small_phantoms
from tests.support import load

FOLDER = Path(__file__).parent
RELEASES = ["060086c"]
OBSERVED = ("json ", "mlflow ")


def recorded(kind):
    return {line for name in RELEASES for line in (FOLDER / f"{name}-{kind}.txt").read_text("utf-8").splitlines()}


@pytest.fixture(params=RELEASES)
def release(request, tmp_path):
    with tarfile.open(FOLDER / f"{request.param}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    expected = json.loads((tmp_path / "expected.json").read_text())
    return SimpleNamespace(**expected, data=tmp_path / "phantoms", at={"workspace": tmp_path / "workspace"})


def test_functions_flows_flags_settings_and_results_are_all_still_there():
    promised = {line for line in recorded("surface") if not line.startswith(OBSERVED)}
    assert sorted(promised - set(surface.declared())) == []


def test_commands_still_print_and_log_every_key(prefect_api, tmp_path):
    promised = {line for line in recorded("surface") if line.startswith(OBSERVED)}
    # It was wrong: a comparison's parent claimed to be a supervised run, and so spoiled grouping by method.
    promised.remove("mlflow compare params method")
    assert sorted(promised - set(surface.observed(write_small_phantoms(tmp_path / "phantoms"), tmp_path))) == []


def test_bad_settings_still_raise_pydantics_error():
    for values in ({"method": "nonsense"}, {"steps": 0}, {"stepz": 1}):
        with pytest.raises(pydantic.ValidationError):
            api.Settings(**values)


def assert_same_masks(outputs, folder):
    assert len(outputs) == 8
    for path in outputs:
        assert (expected := load(folder / path.name)).any()
        assert np.mean(load(path) == expected) > 0.999


def test_an_export_predicts_its_masks_and_can_be_exported_again(release, tmp_path):
    again = api.export(tmp_path / "export", tmp_path / "again", **release.at)
    for model in (tmp_path / "export", again):
        done = api.predict(model, release.data / "images", tmp_path / f"from {model.name}", **release.at)
        assert_same_masks(done.outputs, tmp_path / "masks")


def test_mlflow_loads_an_export_with_todays_segtrial_imported(release, tmp_path, clean_environment):
    script = """
import pathlib, segtrial, mlflow.pyfunc
scan = pathlib.Path("phantoms/images/phantom_0.nii.gz").read_bytes()
pathlib.Path("mask.nii.gz").write_bytes(mlflow.pyfunc.load_model("export").predict(scan))
"""
    environment = clean_environment | {"MLFLOW_DISABLE_TELEMETRY": "true"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    assert np.mean(load(tmp_path / "mask.nii.gz") == load(tmp_path / "masks" / "phantom_0.nii.gz")) > 0.999


def test_an_unchanged_retraining_stays_unchanged(prefect_api, release, tmp_path):
    settings, rules = load_settings(tmp_path / "settings.yaml").training(), api.Retraining(minimum_dice=0)
    result = api.retrain(release.data, settings, rules, **release.at)
    assert (result.decision, result.champion_version) == ("unchanged", "1")


def test_a_stopped_run_ends_as_it_would_have_in_its_release(prefect_api, release, tmp_path):
    from segtrial.models.saved import SavedModel

    result = api.resume(release.stopped, release.data, **release.at)
    assert (result.run_id, result.steps) == (release.stopped, 40)
    assert result.metrics["dice"] == pytest.approx(release.unbroken["metrics"]["dice"], abs=0.02)
    resumed = SavedModel.read(api.export(result.model_uri, tmp_path / "resumed", **release.at))
    # Another processor rounds otherwise, so the weights are near and not equal.
    for name, theirs in SavedModel.read(tmp_path / "unbroken").weights.items():
        assert np.linalg.norm(resumed.weights[name] - theirs) < 0.05 * np.linalg.norm(theirs)
    assert api.resume(release.stopped, release.data, **release.at) == result
