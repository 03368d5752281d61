"""The benchmarks still run. Their figures are not judged here."""

import ast
import importlib
import inspect
import json
import os
import pkgutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import benchmarks
from benchmarks.gpu import __main__ as gpu
from benchmarks.gpu.stages import DEFAULT_STAGES, MACHINE, STAGES, Job, Stages, full_size
from benchmarks.versus.processes import Outcome, run
from segtrial.plugins.catalogue import BUILT_IN
from segtrial.settings import Settings

TORCH_VARIABLE = "SEGTRIAL_TEST_TORCH"
ROOT = Path(__file__).parents[1]
OURS = [
    module.name
    for module in pkgutil.walk_packages(benchmarks.__path__, "benchmarks.")
    if not module.name.endswith(("theirs", "twin"))
]


@pytest.fixture(autouse=True)
def visible_devices_restored(monkeypatch):
    """The GPU benchmark narrows this variable for its processes."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))


@pytest.mark.parametrize("name", OURS)
def test_all_that_our_side_imports_exists(name):
    """Many imports are inside functions, so that a process loads only what it measures."""
    for node in ast.walk(ast.parse(inspect.getsource(importlib.import_module(name)))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith(("segtrial", "benchmarks", "tests")):
            names = [alias.name for alias in node.names]
            source = __import__(node.module, fromlist=names)
            assert [each for each in names if not hasattr(source, each)] == [], node.module


@pytest.mark.parametrize("chosen", [DEFAULT_STAGES, ["hippocampus", "head_neck"], ["busy"], ["ablation"]])
def test_each_documented_set_of_stages_is_allowed_under_ten_minutes(chosen, tmp_path):
    stages = Stages(full_size(tmp_path, tmp_path), sys.executable, tmp_path, tmp_path)
    assert MACHINE.seconds + sum(job.seconds for name in chosen for job in getattr(stages, name)()) <= 590


@pytest.mark.parametrize("stage", ["predict", "hippocampus", "head_neck", "busy", "ablation"])
def test_the_full_size_settings_are_valid(stage, tmp_path):
    given = {name: value for name, value in getattr(full_size(tmp_path, tmp_path), stage).items() if name != "data"}
    assert Settings.model_validate(given).model_fields_set == given.keys()


def test_stages_that_cannot_fit_are_refused_before_any_work(tmp_path):
    with pytest.raises(SystemExit, match="Choose fewer, or raise --minutes"):
        gpu.main(["none", str(tmp_path), str(tmp_path), *STAGES])
    assert not list(tmp_path.iterdir())


def test_full_size_is_refused_without_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "run", lambda command, seconds: Outcome([{"device": "CPU"}], 0, ""))
    with pytest.raises(SystemExit, match="did not start on a GPU"):
        gpu.main(["none", str(tmp_path), str(tmp_path)])


def test_a_job_gets_its_share_of_the_time_that_is_left(monkeypatch):
    jobs = [Job("stage", "name", seconds, "module", "function") for seconds in (10, 10, 20)]
    # The first job uses all of its share, and the second none.
    monkeypatch.setattr(gpu.time, "monotonic", iter([0, 20, 20]).__next__)
    shares = [seconds for _, seconds in gpu.shares(jobs, deadline=80)]
    monkeypatch.undo()
    assert shares == [20, 20, 60]


def test_a_slow_process_is_killed_with_its_children_and_its_results_are_kept():
    script = "sleep 600 & echo '{\"child\": '$!'}'; echo 'a library prints'; wait"
    outcome = run(["sh", "-c", script], seconds=3)
    assert outcome.exit_code is None
    (result,) = outcome.results
    patience = time.monotonic() + 60
    while _is_running(result["child"]) and time.monotonic() < patience:
        time.sleep(0.05)
    assert not _is_running(result["child"])


def _is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_failed_or_slow_job_is_reported_and_the_later_ones_still_run(tmp_path, monkeypatch):
    outcomes = [
        Outcome([{"device": "GPU"}], 0, ""),
        Outcome([{"seconds": 2.0}], 0, ""),
        Outcome([{"seconds": 3.0}], 0, ""),
        Outcome([], 1, "Traceback\nRuntimeError: no compiler\n"),
        Outcome([{"name": "supervised", "busy_percent": 50.0}], None, ""),
        Outcome([{"dice": 0.5}], 0, ""),
    ]
    monkeypatch.setattr(gpu, "run", lambda command, seconds: outcomes.pop(0))
    code = gpu.main([sys.executable, str(tmp_path), str(tmp_path), "step", "busy", "hippocampus", "--minutes", "20"])
    rows = _rows(tmp_path)
    assert code == 1
    assert rows["step", "torch.compile"]["status"] == "failed"
    assert rows["step", "torch.compile"]["error"] == "RuntimeError: no compiler"
    assert [row["ratio"] for row in rows.values() if "ratio" in row] == [1.5]
    assert rows["busy", "supervised"]["busy_percent"] == 50
    assert rows["busy", "the methods"]["status"] == "out of time"
    assert rows["hippocampus", "segtrial"]["dice"] == 0.5


def _rows(scratch):
    (path,) = scratch.glob("gpu-*/results.json")
    return {(row["stage"], row["name"]): row for row in json.loads(path.read_text())["rows"]}


@pytest.fixture(scope="module")
def toy_run(tmp_path_factory):
    """The rows of all stages at toy size, with PyTorch's side if the environment names a Python that has it."""
    scratch, torch = tmp_path_factory.mktemp("benchmark"), os.environ.get(TORCH_VARIABLE) or "none"
    command = [sys.executable, "-m", "benchmarks.gpu", torch, scratch, scratch, *STAGES, "--toy", "--minutes", "120"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return _rows(scratch)


@pytest.mark.long
def test_our_side_of_every_gpu_stage_runs_at_toy_size(toy_run):
    assert {"device", "model", "precision", "tensorflow"} <= toy_run["machine", "segtrial"].keys()
    for row in (("step", "segtrial"), ("predict", "segtrial, all windows"), ("predict", "segtrial, shortcuts")):
        assert toy_run[row]["seconds"] > 0
    for stage in ("hippocampus", "head_neck"):
        assert {"dice", "steps"} <= toy_run[stage, "segtrial"].keys()
    for method in BUILT_IN["method"]:
        assert toy_run["busy", method]["busy_percent"] >= 0
    assert toy_run["busy", "mean-teacher"]["patches_a_step"] == 2 * toy_run["busy", "supervised"]["patches_a_step"]
    assert toy_run["ablation", "plain"]["total_gain"] == 1
    for name in ("XLA", "augmentation on the device", "scans held on the card", "validation on the card"):
        assert toy_run["ablation", name]["total_gain"] > 0


@pytest.mark.long
def test_pytorch_runs_the_same_network_and_draws_the_same_mask(request):
    if not os.environ.get(TORCH_VARIABLE):
        reason = f"{TORCH_VARIABLE} does not name a Python with PyTorch and MONAI"
        (pytest.fail if os.environ.get("SEGTRIAL_TEST_ALL") else pytest.skip)(reason)
    rows = request.getfixturevalue("toy_run")
    for name in ("PyTorch, eager", "torch.compile"):
        assert rows["step", name]["weights"] == rows["step", "segtrial"]["weights"]
        assert rows["step", f"{name} / segtrial"]["ratio"] > 0
    assert rows["predict", "MONAI / segtrial, all windows"]["ratio"] > 0
    assert rows["predict", "the two masks"]["dice"] > 0.98
