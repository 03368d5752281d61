"""What earlier versions stored still opens."""

import json
import sqlite3
import subprocess
import tarfile
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from segtrial import api
from segtrial.data.splits import split_cases
from segtrial.runs.folder import RunFolder
from segtrial.settings.files import load_settings
from segtrial.storage.workspace import Workspace
from segtrial.training.checkpoint import read_checkpoint
from tests.processes import SEGTRIAL
from tests.support import load, survey

FOLDER = Path(__file__).parent


@pytest.fixture(params=sorted({FOLDER / "workspace-1.tar.xz", *FOLDER.glob("*.tar.xz")}), ids=lambda path: path.name)
def stored(request, tmp_path):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    expected = json.loads((tmp_path / "expected.json").read_text())
    return SimpleNamespace(**expected, data=tmp_path / "phantoms", workspace=Workspace.open(tmp_path / "workspace"))


def test_the_champion_predicts_and_scores_as_it_did(prefect_api, stored, tmp_path):
    model, at = "models:/kept@champion", {"workspace": stored.workspace.root}
    (mask,) = api.predict(model, stored.data / "images" / "phantom_0.nii.gz", tmp_path / "out", **at).outputs
    assert np.mean(load(mask) == load(tmp_path / "mask.nii.gz")) > 0.999
    result = api.validate(model, stored.data, **at)
    assert result.left_out == stored.validated["left_out"]
    assert 0.3 < result.metrics["dice"] == pytest.approx(stored.validated["metrics"]["dice"], abs=0.005)


@pytest.mark.parametrize("stored", [FOLDER / "workspace-2.tar.xz"], indirect=True)
def test_an_onnx_file_and_a_registration_model_work_as_they_did(prefect_api, stored, tmp_path):
    at = {"workspace": stored.workspace.root}
    scan = stored.data / "images" / "phantom_0.nii.gz"
    (mask,) = api.predict(tmp_path / "kept.onnx", scan, tmp_path / "out", **at).outputs
    assert np.mean(load(mask) == load(tmp_path / "mask.nii.gz")) > 0.999
    result = api.registration_validate("models:/aligning/1", stored.data, **at)
    assert result.metrics["dice"] == pytest.approx(stored.aligning["metrics"]["dice"], abs=0.005)


def test_the_settings_and_the_split_are_those_of_the_stored_runs(stored, tmp_path):
    settings = load_settings(tmp_path / "settings.yaml", [], {}).training()
    split = split_cases(survey(stored.data, stored.workspace), settings, stored.workspace)
    assert (settings.steps, settings.name) == (100, "kept")
    assert {case.name for case in split.validation} == {row["case"] for row in stored.validated["cases"]}


def test_the_report_is_rebuilt(stored):
    result = api.report(stored.compared["run_id"], workspace=stored.workspace.root)
    assert [run.metrics for run in result.runs] == [run["metrics"] for run in stored.compared["runs"]]
    assert "data:image/png" in Path(result.report).read_text()


def test_a_stopped_training_resumes_beside_the_earlier_flow_runs(stored, clean_environment):
    def flow_runs():
        with closing(sqlite3.connect(stored.workspace.prefect_home / "prefect.db")) as database:
            return {row[0] for row in database.execute("SELECT id FROM flow_run")}

    run, before = RunFolder.find(stored.workspace, stored.stopped), flow_runs()
    first = read_checkpoint(run.checkpoint)[0].epochs[0]
    command = [SEGTRIAL, "train", stored.data, "--resume", stored.stopped, "--workspace", stored.workspace.root]
    result = json.loads(subprocess.run([*command, "--json"], env=clean_environment, stdout=subprocess.PIPE).stdout)
    assert (result.get("run_id"), result.get("steps")) == (stored.stopped, 6), result
    assert read_checkpoint(run.checkpoint)[0].epochs[0] == first
    assert set() < before < flow_runs()
