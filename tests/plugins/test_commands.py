import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from segtrial import api
from segtrial.plugins import loading
from segtrial.runs.folder import RunFolder
from segtrial.settings.files import load_settings
from segtrial.system import time_limit
from segtrial.tracking.store import Store
from tests.processes import SEGTRIAL
from tests.support import EXAMPLES, TINY, TINY_PAIRS, assert_exit, load, write_plugin

LOSS = """
@extend.loss("mine")
def mine(logits, targets, valid):
    return extend.segmentation_losses(logits, targets, valid)["dice"]
"""


@pytest.mark.long
def test_the_example_plugin_is_compared_on_workers_and_its_model_outlives_it(
    prefect_api, phantoms, workspace, tmp_path, cli, clean_environment
):
    plugin, at = Path(shutil.copy(EXAMPLES / "plugin.py", tmp_path)), ["--workspace", workspace.root]
    variants = "compare.variants={usual: null, own: {loss: focal, network: {name: small}}}"
    flags = ["--plugin", plugin, "--methods", "entropy", "--steps", "120", "--workers", "2", "batch=2"]
    done = cli("compare", phantoms, *flags, *TINY_PAIRS, "epoch_steps=60", "learning_rate=0.02", variants, *at)
    assert done.code == 0, done.err
    usual, own = done.json["runs"]
    assert min(usual["metrics"]["dice"], own["metrics"]["dice"]) > 0.1
    client = Store.open(workspace).client
    logged = client.get_run(own["run_id"]).data
    assert [logged.params[key] for key in ("method", "loss", "network.name")] == ["entropy", "focal", "small"]
    assert {"loss/entropy", "loss/focal", "loss/dice"} <= logged.metrics.keys()
    assert Path(client.download_artifacts(own["run_id"], "plugins/plugin.py")).read_text() == plugin.read_text()
    report = Path(done.json["report"])
    assert load_settings(report.with_name("settings.yaml")).plugins == (str(plugin),)
    scan = phantoms / "images" / "phantom_000.nii.gz"
    expected = load(cli("predict", own["model_uri"], scan, tmp_path / "a", *at).json["outputs"][0])

    plugin.unlink()
    loading.unload()
    command = [SEGTRIAL, "predict", own["model_uri"], scan, tmp_path / "b", *at]
    subprocess.run(command, env=clean_environment, check=True)
    np.testing.assert_array_equal(load(tmp_path / "b" / scan.name), expected)
    assert expected.any()
    assert Path(cli("report", done.json["run_id"], *at).json["report"]).read_text() == report.read_text()


def test_an_edit_makes_a_new_run_and_a_move_does_not(prefect_api, phantoms, workspace, tmp_path, cli):
    def retrain(plugin):
        loading.unload()
        rules = ["retrain.minimum_dice=0", "retrain.settle_seconds=0", "--workspace", workspace.root]
        return cli("retrain", phantoms, "--plugin", plugin, "loss=mine", "--steps", "2", *TINY_PAIRS, *rules).json

    first = retrain(write_plugin(tmp_path / "a", LOSS))
    assert retrain(write_plugin(tmp_path / "moved", LOSS))["decision"] == "unchanged"
    edited = retrain(write_plugin(tmp_path / "moved", LOSS.replace("dice", "cross_entropy")))
    assert edited["challenger"]["run_id"] != first["challenger"]["run_id"]


def test_a_stopped_run_resumes_only_with_its_own_plugin(prefect_api, phantoms, workspace, tmp_path, cli):
    plugin, at = write_plugin(tmp_path, LOSS), ["--workspace", workspace.root]
    time_limit.near.set()
    stopped = cli("train", phantoms, "--plugin", plugin, "loss=mine", "--steps", "3", *TINY_PAIRS, *at)
    time_limit.near.clear()
    assert stopped.code == 75, stopped.err
    run_id = RunFolder(next(workspace.runs.iterdir())).read().run_id
    write_plugin(tmp_path, LOSS + "# Edited")
    refused = cli("train", "--resume", run_id, *at)
    assert_exit(refused, 2, "A plug-in has changed")
    loading.unload()
    assert cli("train", "--resume", run_id, "--plugin", write_plugin(tmp_path / "kept", LOSS), *at).json["steps"] == 3


@pytest.mark.long
def test_a_script_compares_its_own_method_with_an_installed_plugins_loss(
    prefect_api, phantoms, workspace, tmp_path, clean_environment
):
    write_plugin(site := tmp_path / "site", LOSS, "lab_losses.py")
    (site / "lab-1.dist-info").mkdir()
    (site / "lab-1.dist-info" / "METADATA").write_text("Metadata-Version: 2.1\nName: lab\nVersion: 1")
    (site / "lab-1.dist-info" / "entry_points.txt").write_text("[segtrial.plugins]\nlab = lab_losses")
    script = f"""
    from segtrial import api
    HALF = 0.5

    @extend.method("half", title="<b>$Half$")
    def half(context, group):
        return HALF * context.supervised_losses(context.student(group.images), group)["mine"]

    settings, methods = api.Settings(**{TINY}, loss="mine"), api.Comparison(methods=["supervised", "half"])
    print(api.compare("{phantoms}", settings, methods, workspace="{workspace.root}").model_dump_json())
    """
    environment = clean_environment | {"PREFECT_API_URL": prefect_api, "PYTHONPATH": str(site)}
    command = [sys.executable, write_plugin(tmp_path, script)]
    result = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
    assert result["verdicts"][0]["text"].startswith("<b>$Half$: ")
    assert "&lt;b&gt;$Half$" in Path(result["report"]).read_text()
    folder = Path(Store.open(workspace).client.download_artifacts(result["runs"][1]["run_id"], "plugins"))
    assert sorted(os.listdir(folder)) == ["half.py", "lab_losses.py"]  # noqa: PTH208
    assert "HALF = 0.5" in (folder / "half.py").read_text()


def test_an_unknown_name_is_refused_before_any_server_starts(phantoms, workspace, cli):
    for arguments in (["train", "--method", "mine"], ["train", "loss=mine"], ["compare", "--methods", "mine"]):
        done = cli(arguments[0], phantoms, *arguments[1:], "--workspace", workspace.root)
        assert_exit(done, 2, "'mine'. Choose '", "--plugin")
    assert not workspace.database.exists()


def test_a_flow_never_loads_what_its_settings_name(prefect_api, phantoms, workspace, tmp_path):
    from segtrial.flows.compare import compare_flow
    from segtrial.flows.retrain import retrain_flow
    from segtrial.flows.train import train_flow
    from segtrial.services.session import flow_session

    plugin = write_plugin(tmp_path, f"open({str(tmp_path / 'ran')!r}, 'w')")
    with flow_session(workspace):
        for flow in (train_flow, compare_flow, retrain_flow):
            with pytest.raises(api.InputError, match="never loads code"):
                flow(str(phantoms), {"plugins": [plugin]})
    assert not (tmp_path / "ran").exists()
