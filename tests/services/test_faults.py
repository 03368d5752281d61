import json
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest

from segtrial import api
from segtrial.models.saved import SavedModel
from segtrial.runs.folder import RunFolder
from segtrial.services.environment import variables
from segtrial.services.process import LOOPBACK, answers, free_port
from segtrial.services.servers import Address, mlflow_server
from segtrial.settings.files import to_yaml
from segtrial.storage.workspace import Workspace
from segtrial.tasks import train as train_task
from segtrial.tracking.outbox import RunLog, deliver
from segtrial.tracking.store import Store
from segtrial.training.checkpoint import read_checkpoint
from tests.processes import SEGTRIAL, PrefectApi
from tests.support import assert_exit, assert_same_arrays, load, tiny

# Runs a command, with a fault at the given call of the given function.
SABOTEUR = """
import importlib, os, resource, signal, sys
from segtrial.cli.main import main
module, name, count, fault = sys.argv[1:5]
del sys.argv[1:5]
owner, calls = importlib.import_module(module), []
original = getattr(owner, name)
def sabotaged(*args, **kwargs):
    calls.append(name)
    if len(calls) == int(count):
        if fault == "full":
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        else:
            if name == "savez":
                args[0].write(b"half a checkpoint")
                args[0].flush()
            os.kill(os.getpid(), signal.SIGKILL)
    return original(*args, **kwargs)
setattr(owner, name, sabotaged)
main()
"""


def sabotaged(trained, phantoms, workspace, *fault):
    (file := workspace.root.parent / "settings.yaml").write_text(to_yaml(trained.settings))
    command = [sys.executable, "-c", SABOTEUR, *fault, "train", phantoms, "-c", file, "--workspace", workspace.root]
    done = subprocess.run(command, capture_output=True, text=True)
    (record,) = workspace.runs.glob("*/run.json")
    return done, RunFolder(record.parent)


def assert_as_if_unbroken(trained, workspace, result):
    ours, theirs = (
        RunFolder.find(*pair).model for pair in ((workspace, result.run_id), (trained.workspace, trained.result.run_id))
    )
    assert_same_arrays(SavedModel.read(ours).weights, SavedModel.read(theirs).weights)
    client = Store.open(workspace).client
    (run,) = client.search_runs(["1"])
    assert (run.info.run_id, run.info.status) == (result.run_id, "FINISHED")
    steps = {key: sorted(m.step for m in client.get_metric_history(result.run_id, key)) for key in run.data.metrics}
    assert all(len(found) == len(set(found)) for found in steps.values())
    assert steps["loss/total"] == [20, 40, 60]
    assert steps.keys() == trained.store.client.get_run(trained.result.run_id).data.metrics.keys()
    assert len(client.search_model_versions()) == 1


@pytest.mark.parametrize(
    ("fault", "saved_step"),
    [
        (("segtrial.data.cache", "_store", "7"), {None}),
        # At the last epoch's end. Whether the second one's checkpoint was due depends on the machine.
        (("segtrial.training.loop", "_require_finite", "3"), {20, 40}),
        (("numpy", "savez", "2"), {20}),
    ],
    ids=["preparation", "training", "checkpoint write"],
)
def test_a_killed_run_resumes_exactly(trained, phantoms, workspace, prefect_api, fault, saved_step):
    done, run = sabotaged(trained, phantoms, workspace, *fault, "kill")
    assert done.returncode == -signal.SIGKILL, done.stderr
    assert (read_checkpoint(run.checkpoint)[0].step if run.checkpoint.exists() else None) in saved_step
    (flow_run,) = (marker.name for marker in workspace.flows.glob("*-*-*-*-*"))
    with pytest.raises(api.InputError):
        api.resume("any other command", workspace=workspace.root)
    assert Store.open(workspace).client.get_run(run.read().run_id).info.status == "KILLED"
    assert PrefectApi(f"{prefect_api}/").state(flow_run)["type"] == "CRASHED"
    assert_as_if_unbroken(trained, workspace, api.train(phantoms, trained.settings, workspace=workspace.root))


def test_a_full_disk_is_explained_and_a_later_version_resumes_the_run(trained, phantoms, workspace, monkeypatch):
    done, run = sabotaged(trained, phantoms, workspace, "numpy", "savez", "2", "full")
    assert done.returncode == 1, done.stderr
    assert "Traceback" not in done.stderr
    assert f"no room to write {run.checkpoint}" in done.stderr
    assert read_checkpoint(run.checkpoint)[0].step == 20
    monkeypatch.setattr("segtrial.runs.identity.source_digest", lambda: "a later version")
    assert_as_if_unbroken(trained, workspace, api.resume(run.read().run_id, workspace=workspace.root))


def test_what_is_logged_while_mlflow_is_away_arrives_later(trained, phantoms, workspace, monkeypatch, warnings_logged):
    address, report = Address(LOOPBACK, free_port()), train_task.LoggingListener.on_epoch
    login = {"MLFLOW_TRACKING_USERNAME": "admin", "MLFLOW_TRACKING_PASSWORD": (password := "only-for-this-test")}
    with ExitStack() as serving:
        server = serving.enter_context(mlflow_server(workspace, address, Store.open(workspace).uri, password))
        server.wait_until(lambda: answers(f"{address.url}/health"))
        monkeypatch.setattr(train_task.LoggingListener, "on_epoch", lambda *args: (serving.close(), report(*args)))
        with variables({"MLFLOW_TRACKING_URI": address.url, **login}):
            result = api.train(phantoms, trained.settings, workspace=workspace.root)
    assert "delivered when MLflow is back" in "".join(warnings_logged)
    assert "dice" not in Store.open(workspace).client.get_run(result.run_id).data.metrics
    assert api.train(phantoms, trained.settings, workspace=workspace.root).run_id == result.run_id
    assert_as_if_unbroken(trained, workspace, result)
    assert (
        len(
            api.predict(result.model_uri, phantoms / "images", workspace.root / "out", workspace=workspace.root).outputs
        )
        == 12
    )


def test_an_entry_that_mlflow_refuses_holds_up_no_other(trained, warnings_logged):
    log = RunLog(trained.workspace, trained.store.create_run("refusals", "run", 1))
    for value in (1, 2):
        log.params({"fixed": value})
    log.metrics({"later": 3})
    assert deliver(trained.store, log.run_id) is None
    assert trained.store.client.get_run(log.run_id).data.metrics == {"later": 3}
    assert "MLflow refused a log entry" in "".join(warnings_logged)


@pytest.mark.long
def test_two_first_commands_share_a_workspace(phantoms, tmp_path, clean_environment):
    (file := tmp_path / "settings.yaml").write_text(to_yaml(tiny()))
    command = [SEGTRIAL, "train", phantoms, "-c", file, "--json", "--seed"]
    both = [
        subprocess.Popen([*command, seed], cwd=tmp_path, env=clean_environment, stdout=subprocess.PIPE) for seed in "01"
    ]
    results = [json.loads(process.communicate()[0]) for process in both]
    assert {result.get("model_uri") for result in results} == {"models:/phantoms/1", "models:/phantoms/2"}, results


def test_mlflows_default_experiment_keeps_its_artifacts_in_the_workspace(trained):
    assert trained.store.client.get_experiment("0").artifact_location == trained.workspace.artifacts.as_uri()


def test_a_copied_and_cleaned_workspace_keeps_its_own_models(trained, phantoms, tmp_path, cli):
    copy, scan = (
        Workspace(shutil.copytree(trained.workspace.root, tmp_path / "copy")),
        phantoms / "images/phantom_000.nii.gz",
    )
    expected = cli("predict", trained.result.model_uri, scan, tmp_path / "a", *trained.at).json["outputs"][0]
    at = ["--workspace", copy.root]
    counted = cli("clean", "--dry-run", *at).json["freed_bytes"]
    assert cli("clean", *at).json["freed_bytes"] == counted > 0
    assert (list(copy.cache.glob("*/*")), list(copy.runs.glob("*/checkpoint.npz"))) == ([], [])
    hidden = trained.workspace.artifacts.rename(tmp_path / "hidden")
    try:
        found = cli("predict", trained.result.model_uri, scan, tmp_path / "b", *at).json["outputs"][0]
        assert api.train(phantoms, trained.settings, workspace=copy.root).run_id == trained.result.run_id
        api.validate(trained.result.model_uri, phantoms, workspace=copy.root)
        assert not trained.workspace.artifacts.exists()
    finally:
        hidden.rename(trained.workspace.artifacts)
    np.testing.assert_array_equal(load(found), load(expected))
    copy.marker.write_text('{"format": 99}')
    done = cli("train", phantoms, *at)
    assert_exit(done, 2, "workspace.json: holds WorkspaceMarker format 99")
