import json
import sqlite3
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import pytest

from segtrial import api
from segtrial.errors import InputError
from segtrial.models.saved import SavedModel
from segtrial.runs.folder import RunFolder
from segtrial.settings.files import load_settings, to_yaml
from segtrial.storage.workspace import Workspace
from tests.processes import artifacts_of
from tests.support import TINY_PAIRS, assert_exit, assert_same_arrays, blob, save, write_cases


def test_a_run_logs_settings_curves_costs_and_pictures(trained, tmp_path):
    client, run_id = trained.store.client, trained.result.run_id
    run = client.get_run(run_id)
    assert (run.info.status, run.data.metrics["dice"]) == ("FINISHED", trained.result.metrics["dice"])
    for key in ("loss/dice", "loss/cross_entropy", "learning_rate", "epoch/seconds", "epoch/input_wait_seconds"):
        assert [point.step for point in client.get_metric_history(run_id, key)] == [20, 40, 60]
    stages = [f"stage/{name}_seconds" for name in ("check", "prepare", "train", "validate", "register")]
    for key in (*stages, "system/process_memory_mb", "epoch/patches_per_second", "validation/seconds"):
        assert run.data.metrics[key] > 0
    assert {"validation/dice", "system/process_cpu_percent", "hd95_mm/2 label 2"} <= run.data.metrics.keys()
    assert {"data.digest", "split.digest", "window.roi"} <= run.data.params.keys()
    assert {"version.source_digest", "hardware.processor"} <= run.data.tags.keys()
    files = Path(client.download_artifacts(run_id, "", str(tmp_path)))
    assert sorted(path.name for path in (files / "pictures").iterdir()) == ["best.png", "median.png", "worst.png"]
    assert len((files / "cases.csv").read_text().splitlines()) == 1 + 2 * 2
    resolved = load_settings(files / "settings.yaml")
    assert (resolved.window.roi, resolved.batch, resolved.normalisation) == ((16, 16, 16), 8, "zscore")
    assert not (trained.workspace.outbox / run_id).exists()


def test_prefect_and_mlflow_link_to_each_other(trained, prefect_api):
    tags = trained.store.client.get_run(trained.result.run_id).data.tags
    flow_run = tags["prefect.flow_run_id"]
    assert tags["prefect.flow_run_url"].endswith(f"/runs/flow-run/{flow_run}")
    found = httpx.post(f"{prefect_api}/artifacts/filter", json={"artifacts": {"flow_run_id": {"any_": [flow_run]}}})
    artifacts = {artifact["key"]: artifact["data"] for artifact in found.json()}
    assert trained.result.run_url in artifacts["mlflow-run"]
    assert {"scores", "median-case"} <= artifacts.keys()
    assert trained.result.model_uri in artifacts["summary"]


def test_compiling_counts_as_start_up_and_not_as_an_epoch(trained):
    client, result = trained.store.client, trained.result
    start_up, epochs = (
        [point.value for point in client.get_metric_history(result.run_id, f"epoch/{name}")]
        for name in ("start_up_seconds", "seconds")
    )
    assert start_up[0] > 0 == start_up[1] == start_up[2]
    assert start_up[0] + sum(epochs) == pytest.approx(result.train_seconds)
    logged = client.get_run(result.run_id).data.metrics
    assert logged["cost/start_up_seconds"] >= start_up[0]
    assert logged["cost/epoch_seconds"] == pytest.approx(np.median(epochs))


def test_the_same_request_is_reused_and_a_live_one_is_refused(trained, phantoms, prefect_api):
    assert api.train(phantoms, trained.settings, workspace=trained.workspace.root) == trained.result
    assert artifacts_of(prefect_api)["median-case"].startswith("data:image/png")
    run = RunFolder.find(trained.workspace, trained.result.run_id)
    with run.lock(), pytest.raises(InputError, match="already running"):
        api.train(phantoms, trained.settings, workspace=trained.workspace.root)


def test_a_fresh_workspace_needs_no_server_and_repeats_the_weights(trained, phantoms, tmp_path, clean_environment):
    (tmp_path := tmp_path / "My%20Data" / "a?b").mkdir(parents=True)
    (tmp_path / "s.yaml").write_text(to_yaml(trained.settings))
    for shadow in ("tasks.py", "uvicorn.py"):
        (tmp_path / shadow).write_text("raise SystemExit('a file of the user was imported')")
    command = [Path(sys.executable).with_name("segtrial"), "train", phantoms, "-c", "s.yaml", "--json"]
    done = subprocess.run(command, cwd=tmp_path, env=clean_environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    result, workspace = json.loads(done.stdout), Workspace(tmp_path / "segtrial-workspace")
    ours = SavedModel.read(RunFolder.find(workspace, result["run_id"]).model)
    theirs = SavedModel.read(RunFolder.find(trained.workspace, trained.result.run_id).model)
    assert_same_arrays(ours.weights, theirs.weights)
    assert (result["model_uri"], result["metrics"]) == ("models:/phantoms/1", trained.result.metrics)
    with sqlite3.connect(workspace.prefect_home / "prefect.db") as database:
        tasks = database.execute("select name, state_type from task_run order by start_time").fetchall()
    expected = [(name, "COMPLETED") for name in ("check", "prepare", "train", "validate", "register")]
    assert [(name.split("-")[0], state) for name, state in tasks] == expected


def test_fold_all_trains_on_every_case_and_reports_no_dice(trained, phantoms, cli):
    done = cli("train", phantoms, "--fold", "all", "--minutes", "0.01", "tuning_cases=1", *TINY_PAIRS, *trained.at)
    assert (done.json["labelled"], done.json["validation_cases"], done.json["metrics"]["dice"]) == (10, [], None)
    assert done.json["train_seconds"] >= 0.6


def test_bad_input_exits_2_before_any_run(trained, data, phantoms, cli):
    write_cases(data, 6)
    (data / "images" / "case0.nii.gz").write_text("text")
    save(data / "labels" / "case1.nii.gz", blob()[1], np.diag([2, 1, 1, 1]))
    before = len(trained.store.client.search_runs(["1"]))
    for arguments, expected in (
        ([data / "missing"], ["missing: does not exist"]),
        ([data], ["case0.nii.gz: is not a NIfTI file", "case1.nii.gz: is on a different grid"]),
        ([phantoms, "stepz=3"], ["Did you mean 'steps'"]),
        ([phantoms, "compare.seeds=3"], ["has no effect here"]),
        ([phantoms, "keep_largest=[7]"], ["keep_largest names [7]"]),
        ([phantoms, "--stepz", "3"], ["--stepz"]),
        ([phantoms, "--steps", "3", "--roi", "30,32,32"], ["Use 24,32,32 or 32,32,32"]),
        ([phantoms, "--labelled", "9"], ["more than the 8"]),
        (["--resume", "0123"], ["no training with the run id 0123"]),
    ):
        done = cli("train", *arguments, *trained.at)
        assert_exit(done, 2)
        assert "Traceback" not in done.err
        assert all(text in done.err and text in done.json["error"] for text in expected), done.err
    assert len(trained.store.client.search_runs(["1"])) == before


def test_the_data_folder_is_never_a_workspace(data, cli):
    done = cli("train", write_cases(data), "--workspace", data / "runs")
    assert (done.code, (data / "runs").exists()) == (2, False)


def test_a_password_in_a_server_address_reaches_no_message(phantoms, workspace, cli, monkeypatch, prefect_api):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", prefect_api.replace("//", "//me:hunter2@"))
    done = cli("train", phantoms, "--workspace", workspace.root)
    assert_exit(done, 2, "me:***@")
    assert "hunter2" not in done.err + str(done.json)
