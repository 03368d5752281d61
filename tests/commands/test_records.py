"""What MLflow holds of runs and models, and how `runs` and `models` list it."""

import csv
import shutil
import subprocess
import sys

import pytest

from segtrial import api
from segtrial.services.environment import variables
from segtrial.tracking.store import Store
from tests.processes import artifacts_of
from tests.support import assert_exit, for_blobs, load, save, write_cases


@pytest.fixture
def train(data, workspace, stand_in):
    write_cases(data, 6)

    def call(level=2.0, data=data, **changes):
        stand_in.level = level
        return api.train(data, for_blobs(**changes), workspace=workspace.root)

    return call


def test_a_run_and_its_model_say_what_they_are(trained):
    client, result = trained.store.client, trained.result
    run = client.get_run(result.run_id)
    assert run.info.run_name.startswith("supervised on phantoms")
    assert [each.dataset.name for each in run.inputs.dataset_inputs] == ["phantoms"]
    assert run.data.tags["mlflow.source.name"] == "segtrial train"
    assert f"{result.metrics['dice']:.3f}" in run.data.tags["mlflow.note.content"].replace("\\", "")
    (output,) = run.outputs.model_outputs
    assert client.get_logged_model(output.model_id).name == "phantoms"
    version = client.get_model_version("phantoms", "1")
    facts = {"method": "supervised", "data": "phantoms", "labelled": "8", "fold": "0", "seed": "0"}
    assert version.tags == facts | {"dice": f"{result.metrics['dice']:.4f}"}
    assert "supervised" in version.description
    assert run.data.metrics["validation/cases"] == 2


def test_a_reused_run_logs_its_model_again_and_shows_the_same_page(train, workspace, stand_in, prefect_api):
    first, client = train(), Store.open(workspace).client
    client.delete_registered_model("data")
    assert train(0.5, seed=1).model_uri == first.model_uri == "models:/data/1"
    again = train()
    assert (again.run_id, again.model_uri, stand_in.trainings) == (first.run_id, "models:/data/2", 2)
    assert client.get_model_version("data", "2").run_id == first.run_id
    page = artifacts_of(prefect_api)
    assert "models:/data/2" in page["summary"]
    assert first.run_url in page["summary"]
    assert "scores" in page
    assert "segtrial up" in page["summary"], "no server holds MLflow's pages yet"


def test_an_alias_is_recorded_as_its_version(train, data, workspace):
    train(), train(0.5, seed=1)
    (client := Store.open(workspace).client).set_registered_model_alias("data", "champion", "1")
    for uri, version in (("models:/data@champion", 1), ("models:/data/latest", 2)):
        run = client.get_run(api.validate(uri, data, workspace=workspace.root).run_id)
        assert run.data.params["model"] == f"models:/data/{version}"
        assert len(run.inputs.model_inputs) == 1


@pytest.mark.parametrize("kept", ["names", "masks"])
def test_an_edited_copy_of_a_training_scan_is_still_known(data, workspace, tmp_path, stand_in, kept):
    for index in range(6):
        write_cases(data, 1, first=index, shape=(12 + index, 10, 8))
    result = api.train(data, for_blobs(), workspace=workspace.root)
    for path in data.glob("*/*"):
        voxels, is_mask = load(path), path.parent.name == "labels"
        if kept == "names" or not is_mask:
            voxels[0, 0, 0] += 1
        save(tmp_path / "copy" / path.parent.name / (path.name if kept == "names" else f"x{path.name}"), voxels)
    assert api.validate(result.model_uri, tmp_path / "copy", workspace=workspace.root).left_out == result.labelled


@pytest.mark.parametrize("name", [".", "..v2", " ", "a/b"])
def test_a_name_that_mlflow_would_refuse_is_refused_first(phantoms, workspace, cli, name):
    done = cli("train", phantoms, f"--name={name}", "--workspace", workspace.root)
    assert_exit(done, 2, "name cannot")
    assert "^" not in done.err
    assert not workspace.database.exists()


def test_runs_and_models_filter_sort_and_write(train, data, workspace, tmp_path, cli):
    other = shutil.copytree(data, tmp_path / "=other")
    poor, good, third = train(0.3), train(2.0, seed=1), train(0.8, other, name="Third", method="mixmatch", labelled=2)
    Store.open(workspace).client.set_registered_model_alias("data", "champion", "2")
    at = ["--workspace", workspace.root]

    def listed(*flags):
        return [run["run_id"] for run in cli("runs", *flags, *at).json["runs"]]

    assert listed() == [third.run_id, good.run_id, poor.run_id]
    assert listed("--sort", "dice", "--limit", "2") == [good.run_id, third.run_id]
    assert listed("--method", "mixmatch") == listed("--data", other) == listed("--name", "third") == [third.run_id]
    one = cli("runs", good.run_id[:8], *at).json
    assert (one["settings"]["seed"], one["runs"][0]["model_uri"], one["runs"][0]["dice"]) == ("1", "models:/data/2", 1)
    assert cli("runs", "nobody", *at).code == cli("runs", "--workspace", tmp_path / "nowhere").code == 2
    best = cli("models", "--sort", "dice", "--csv", file := tmp_path / "models.csv", *at).json["models"][0]
    assert (best["model_uri"], best["aliases"], best["labelled"]) == ("models:/data/2", ["champion"], good.labelled)
    assert [row["data"] for row in csv.DictReader(file.open())] == ["data", "'=other", "data"]
    assert cli("models", "--csv", file, *at).code == 2

    store = Store.open(workspace)
    store.client.delete_run(poor.run_id)
    store.client.delete_model_version("data", "2")
    direct = api.runs(workspace=workspace.root), api.models(workspace=workspace.root)
    assert (len(direct[0].runs), [model.version for model in direct[1].models]) == (2, [1, 1])
    assert direct[1].models[1].dice == pytest.approx(poor.metrics["dice"], abs=1e-4)
    with variables({"MLFLOW_TRACKING_URI": store.uri}), pytest.MonkeyPatch.context() as patch:
        patch.setattr("segtrial.tracking.reading._PAGE", 1)
        assert (api.runs(workspace=workspace.root), api.models(workspace=workspace.root)) == direct


def test_listing_imports_no_heavy_library(trained):
    script = """
import sys
from segtrial.cli.main import run
assert run(["runs", "--workspace", sys.argv[1]]) == run(["models", "--workspace", sys.argv[1]]) == 0
assert not {"tensorflow", "prefect", "mlflow"} & sys.modules.keys()
"""
    done = subprocess.run([sys.executable, "-c", script, trained.workspace.root], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "models:/phantoms/1" in done.stdout
