import json
import subprocess
import sys

import numpy as np
import psutil
import pytest

from segtrial.services.process import free_port
from segtrial.services.workers import local_share
from segtrial.training.checkpoint import read_checkpoint
from tests.processes import SEGTRIAL, eventually, started
from tests.support import TINY_PAIRS, assert_exit, load


def holder_of(lock, command):
    for process in command.children(recursive=True):
        if any(file.path == str(lock) for file in process.open_files()):
            return process


@pytest.mark.long
def test_two_workers_give_the_sequential_scores_though_one_is_killed(
    prefect_api, phantoms, tmp_path, clean_environment
):
    flags = [phantoms, "--steps", "200", "batch=2", *TINY_PAIRS, "epoch_steps=25", "learning_rate=0.02", "--json"]
    command = [SEGTRIAL, "compare", *flags, "--methods", "supervised", "--seeds", "2", "--workspace"]
    environment = clean_environment | {"PREFECT_API_URL": prefect_api, "SEGTRIAL_THREADS": "1"}
    workspace = tmp_path / "workers"
    with started([*command, workspace, "--workers", 2], env=environment, stdout=subprocess.PIPE) as process:
        eventually(lambda: any(workspace.glob("runs/*/checkpoint.npz")) or process.poll() is not None, 600)
        checkpoint = next(workspace.glob("runs/*/checkpoint.npz"))
        training = holder_of(workspace / "locks" / f"run-{checkpoint.parent.name}.lock", process)
        training.parent().kill()
        reached = read_checkpoint(checkpoint)[0]
        family = process.children(recursive=True)
        shared = json.loads(process.stdout.read())
        assert process.wait() == 0, shared
    assert psutil.wait_procs(family, timeout=20)[1] == []
    assert reached.step < 200
    assert read_checkpoint(checkpoint)[0].epochs[0] == reached.epochs[0]
    alone = json.loads(subprocess.run([*command, tmp_path / "alone"], env=environment, stdout=subprocess.PIPE).stdout)
    assert [run["cases"] for run in shared["runs"]] == [run["cases"] for run in alone["runs"]]
    assert shared["runs"][0]["metrics"]["dice"] > 0.1


@pytest.mark.long
def test_predict_fans_out(trained, phantoms, tmp_path, cli):
    model, scans = trained.result.model_uri, phantoms / "images"
    shared = cli("predict", model, scans, tmp_path / "shared", "--workers", "2", *trained.at)
    alone = cli("predict", model, scans, tmp_path / "alone", *trained.at)
    assert (shared.code, len(shared.json["outputs"])) == (0, 12), shared.err
    for ours, theirs in zip(shared.json["outputs"], alone.json["outputs"], strict=True):
        assert np.mean(load(ours) == load(theirs)) > 0.9999


def test_other_nodes_are_never_given_sqlite(prefect_api, phantoms, workspace, cli):
    done = cli("compare", phantoms, "cluster.slurm={}", "--workspace", workspace.root)
    assert_exit(done, 2, "SQLite must not be opened from several")


def test_a_running_schedulers_workers_are_asked_what_they_reach(prefect_api, workspace, monkeypatch, tmp_path):
    from distributed import Client

    from segtrial.errors import InputError
    from segtrial.services.workers import require_reach

    address = f"127.0.0.1:{free_port()}"
    scheduler = [sys.executable, "-m", "distributed.cli.dask_scheduler", "--host", address, "--no-dashboard"]
    worker = [sys.executable, "-m", "distributed.cli.dask_worker", address, "--no-nanny", "--no-dashboard"]
    monkeypatch.setenv("PREFECT_API_URL", f"{prefect_api}/nothing")
    with (
        started([*scheduler, "--dashboard-address", "127.0.0.1:0"]),
        started([*worker, "--host", "127.0.0.1"]),
        Client(address, timeout=120, set_as_default=False) as client,
    ):
        client.wait_for_workers(1)
        with pytest.raises(InputError, match=r"does not see .*missing.*shared file system"):
            require_reach(client, workspace, [tmp_path / "missing"])
        with pytest.raises(InputError, match=r"Prefect at .* cannot be used"):
            require_reach(client, workspace, [])


def test_local_workers_share_cores_and_gpus_evenly():
    def gpus(workers, names):
        return [local_share(index, workers, 8, names)["CUDA_VISIBLE_DEVICES"] for index in range(workers)]

    assert (gpus(2, "0123"), gpus(3, "01"), gpus(2, "012")) == (["0,1", "2,3"], ["0", "1", "0"], ["0", "1"])
    assert [local_share(0, workers, 8, []) for workers in (3, 20)] == [{"SEGTRIAL_THREADS": n} for n in "21"]
