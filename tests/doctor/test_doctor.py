"""`segtrial doctor` passes on a sound machine, and each of its checks can fail."""

import getpass
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from segtrial.doctor import examination, training
from segtrial.doctor.graphs import Placement, gradient_placements
from segtrial.doctor.prediction import compare_masks
from segtrial.doctor.results import describe_error
from segtrial.doctor.speed import BusyMeter, steps_per_second
from segtrial.library import Epoch
from segtrial.networks.devices import training_devices
from segtrial.networks.runtime import has_gpu, tf
from segtrial.plugins.catalogue import BUILT_IN
from tests.support import assert_exit, write_plugin

CHECKS = ["gpu", *BUILT_IN["method"], "learning", "prediction"]
TWO_DEVICES = """
tf.config.set_visible_devices([], "GPU")
processor = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(processor, [tf.config.LogicalDeviceConfiguration()] * 2)
extend.loss("unused")(lambda logits, targets, valid: 0.0)
"""


@pytest.fixture
def only(monkeypatch):
    """Limit the command to some trials."""
    return lambda *names: monkeypatch.setattr(examination.examine, "__defaults__", (names,))


@pytest.mark.long
def test_it_passes_and_leaves_nothing_behind(tmp_path, clean_environment):
    command = [sys.executable, "-m", "segtrial", "doctor", "--workspace", "mine", "--json"]
    environment = clean_environment | {"TMPDIR": str(tmp_path)}
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert [check["name"] for check in result["checks"] if check["ok"]] == CHECKS + ["onnx"] * has_gpu()
    assert result["device"] == ("GPU" if has_gpu() else "CPU")
    assert result["steps_per_second"] > 0
    assert result["busy_percent"] > 0
    assert [path.name for path in tmp_path.iterdir() if "segtrial" in path.name or path.name == "mine"] == []
    assert str(tmp_path) not in done.stdout + done.stderr


@pytest.mark.long
def test_it_passes_on_two_devices(tmp_path, clean_environment):
    """The devices are laid out by a plug-in, since the doctor's own processes load those too."""
    plugin = write_plugin(tmp_path, TWO_DEVICES)
    script = (
        "from segtrial import api; from segtrial.plugins import loading; "
        f"loading.load({plugin!r}); print(api.doctor().model_dump_json())"
    )
    environment = clean_environment | {"CUDA_VISIBLE_DEVICES": "-1"}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    checks = {check["name"]: check for check in json.loads(done.stdout)["checks"]}
    assert [name for name, check in checks.items() if check["ok"]] == CHECKS, checks
    for method in BUILT_IN["method"]:
        assert "on CPU:0, CPU:1" in checks[method]["detail"]


def test_a_crash_and_an_exception_fail_their_checks_and_hide_no_other(cli, only, monkeypatch):
    def broken(names, folder):
        from segtrial.doctor import examination

        def trial(name):
            if name == "mixmatch":
                os._exit(134)
            if name == "copy-paste":
                raise OSError(f"cannot open {folder}/libcudnn.so")
            return real(name)

        real, examination._trial = examination._trial, trial
        examination._run_trials(names, folder)

    monkeypatch.setattr(examination, "_run_trials", broken)
    only("mixmatch", "copy-paste", "devices", "prediction")
    done = cli("doctor")
    assert_exit(done, 1, "failed: mixmatch, copy-paste, prediction")
    crash, exception, gpu, prediction = done.json["checks"]
    assert "ended with code 134" in crash["detail"]
    assert exception == {"name": "copy-paste", "ok": False, "detail": "OSError: cannot open libcudnn.so"}
    assert gpu["ok"]
    assert "no model" in prediction["detail"]


def test_a_step_that_is_not_compiled_and_changes_nothing_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "_COMPILED", training._COMPILED | {"xla": False, "learning_rate": 1e-12})
    [check] = training.try_method("supervised", tmp_path).checks
    assert not check.ok
    assert "The weights did not change. The step ran without XLA" in check.detail


def test_a_device_that_takes_no_part_fails(monkeypatch):
    monkeypatch.setattr(training, "training_devices", lambda: ["/device:GPU:0", "/device:GPU:1"])
    assert training.placement_faults({Placement("GPU:0", True)}) == ["No gradients were computed on GPU:1."]


def test_a_function_that_is_only_traced_does_not_count():
    step = tf.function(
        lambda x: tf.raw_ops.Conv2DBackpropFilter(
            input=x, filter_sizes=[1] * 4, out_backprop=x, strides=[1] * 4, padding="SAME"
        ),
        jit_compile=True,
    )
    outer = tf.function(lambda x: step(x))
    with gradient_placements() as traced:
        outer.get_concrete_function(images := tf.ones([1, 2, 2, 1]))
    with gradient_placements() as run:
        outer(images)
    assert traced == set()
    assert run == {Placement(training_devices()[0].removeprefix("/device:"), True)}


def test_background_does_not_hide_masks_that_differ_or_are_empty():
    reference = np.zeros(10_000, np.uint8)
    assert not compare_masks("prediction", "It", reference, reference).ok
    reference[:100] = 1
    assert compare_masks("prediction", "It", reference, reference).ok
    assert not compare_masks("prediction", "It", np.roll(reference, 5), reference).ok


def test_the_step_rate_leaves_out_the_epoch_that_compiles():
    epochs = [Epoch(step=step, ended=0, metrics={"epoch/seconds": time}) for step, time in [(10, 60), (20, 2), (30, 3)]]
    assert steps_per_second(epochs) == 4


def test_busy_is_the_mean_utilisation_of_the_visible_gpus_in_the_second_half(machine, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    meter = BusyMeter(gpus=2)
    meter.on_step(0.1)
    assert meter.percent() is None
    meter.on_step(1.0)
    assert meter.percent() == 40


def test_an_error_names_no_user_host_or_folder():
    error = OSError(f"{getpass.getuser()} on {socket.gethostname()} cannot read '{Path.home()}/study/lib.so'")
    assert describe_error(error) == "OSError: USER on HOST cannot read 'lib.so'"
