"""Why a GPU is unusable, and whether the locked packages serve the cards that the docs name."""

import sys
import tomllib
from pathlib import Path

import onnx
import onnxruntime
import pynvml
import pytest
from onnx import helper
from packaging.requirements import Requirement
from packaging.version import Version

from segtrial.doctor import installation
from segtrial.doctor.installation import LIBRARIES, check_gpu
from segtrial.models import runtimes
from segtrial.networks.runtime import has_gpu
from segtrial.system.nvidia import Card

ROOT = Path(__file__).parents[2]
LOCKED = {each["name"]: Version(each["version"]) for each in tomllib.loads((ROOT / "uv.lock").read_text())["package"]}


@pytest.fixture
def wheels(monkeypatch):
    """The versions of NVIDIA's wheels, as if the `cuda` extra were installed. A library loads if its wheel is there."""
    installed = {package: str(LOCKED[package]) for package in LIBRARIES.values()}
    monkeypatch.setattr(installation, "_installed", installed.get)
    monkeypatch.setattr(installation, "_load_error", lambda name: None if LIBRARIES[name] in installed else "absent")
    return installed


def fault(in_use=()):
    check = check_gpu(in_use)
    assert not check.ok, check.detail
    return check.detail


def test_a_machine_without_a_card_passes(machine):
    machine.device_file.unlink()
    (machine.pci / "vendor").write_text("0x8086\n")
    assert check_gpu([]).ok


def test_a_card_without_a_driver(machine, wheels):
    machine.device_file.unlink()
    assert "No driver offers it. Install NVIDIA's driver" in fault()


def test_a_driver_that_does_not_answer(machine, wheels, monkeypatch):
    def mismatch():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)

    monkeypatch.setattr(pynvml, "nvmlInit", mismatch)
    assert "version mismatch" in fault()


def test_an_old_driver(machine, wheels):
    machine.cuda = 11080
    assert "Driver 1.2.3 is too old: it serves CUDA 11.8" in fault()


def test_a_missing_extra(machine, wheels, monkeypatch):
    wheels.clear()
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert "The `cuda` extra is not installed. Run `make install EXTRAS=cuda`" in fault()
    assert "driver" not in fault()


def test_a_library_that_fails_to_load_is_named(machine, wheels):
    del wheels["nvidia-cusolver-cu12"]
    assert "libcusolver.so.11 fails to load (absent). Install nvidia-cusolver-cu12 again." in fault()
    assert "libcudnn" not in fault()


def test_a_damaged_library_gives_the_loaders_reason(tmp_path, monkeypatch):
    (record := tmp_path / "some_wheel-1.dist-info").mkdir()
    (record / "METADATA").write_text("Name: some-wheel\nVersion: 1\n")
    (record / "RECORD").write_text("libsome.so.1,,\n")
    (tmp_path / "libsome.so.1").write_text("cut")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(installation, "LIBRARIES", {"libsome.so.1": "some-wheel"})
    assert installation._load_error("libsome.so.1") == "OSError: libsome.so.1: file too short"


def test_a_card_that_tensorflow_does_not_serve(machine, wheels):
    machine.capability = (5, 2)
    assert "The card has compute capability 5.2, and TensorFlow needs 6.0" in fault()


def test_a_v100_passes_with_the_locked_cudnn_and_fails_with_a_later_one(wheels):
    in_use = [Card("V100", (7, 0))]
    assert check_gpu(in_use).ok
    wheels["nvidia-cudnn-cu12"] = "9.11.0.98"
    assert "which cuDNN 9.11.0.98 does not serve" in fault(in_use)
    assert check_gpu([Card("T4", (7, 5))]).ok


@pytest.mark.parametrize(
    ("variable", "value", "ok", "remedy"),
    [
        ("CUDA_VISIBLE_DEVICES", "-1", True, "Unset it"),
        ("SLURM_JOB_ID", "7", True, "--gres=gpu:1"),
        ("CUDA_VISIBLE_DEVICES", "3", False, "nvidia-smi -L"),
    ],
)
def test_a_hidden_gpu_fails_only_if_that_was_not_meant(machine, wheels, monkeypatch, variable, value, ok, remedy):
    monkeypatch.setenv(variable, value)
    check = check_gpu([])
    assert check.ok == ok
    assert remedy in check.detail


def test_the_lock_has_one_cuda_for_all_and_a_cudnn_that_tensorflow_and_a_v100_accept():
    # The next version of TensorFlow may be built against a cuDNN that no V100 runs.
    assert LOCKED["tensorflow"].release[:2] == (2, 22)
    assert Version("9.10.2.21") <= LOCKED["nvidia-cudnn-cu12"] < Version("9.11")
    assert LOCKED["onnxruntime-gpu"] < Version("1.27")
    assert {name for name in LOCKED if name.startswith("nvidia-") and not name.endswith("-cu12")} == {"nvidia-ml-py"}


@pytest.mark.parametrize(
    ("system", "processor", "expected"),
    [("linux", "x86_64", "onnxruntime-gpu"), ("linux", "aarch64", "onnxruntime"), ("darwin", "arm64", "onnxruntime")],
)
def test_each_platform_gets_one_onnx_runtime_whatever_its_extras(system, processor, expected):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    texts = project["dependencies"] + [text for extra in project["optional-dependencies"].values() for text in extra]
    platform = {"sys_platform": system, "platform_machine": processor}
    names = [each.name for each in map(Requirement, texts) if not each.marker or each.marker.evaluate(platform)]
    assert [name for name in names if name.startswith("onnxruntime")] == [expected]


@pytest.fixture
def onnx_file(tmp_path):
    ends = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None] * 5) for name in "xy"]
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "relu", ends[:1], ends[1:])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, path := tmp_path / "relu.onnx")
    return path


@pytest.mark.skipif(has_gpu(), reason="it needs a machine without a usable GPU")
def test_onnx_on_the_cpu_beside_a_gpu_warns_once(machine, onnx_file, monkeypatch, warnings_logged, capfd):
    runtimes._warn_of_idle_gpu.cache_clear()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    runtimes.open_runtime(onnx_file)
    assert warnings_logged == []
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    for _ in range(2):
        runtimes.open_runtime(onnx_file)
    [warning] = warnings_logged
    assert "ONNX files run on its CPU" in warning
    assert "`cuda` extra" in warning or "segtrial doctor" in warning
    assert capfd.readouterr().out == ""


def test_cuda_is_asked_for_without_tf32_and_its_failure_is_told(machine, onnx_file, monkeypatch):
    asked, real = [], onnxruntime.InferenceSession

    def session(path, options, providers, **more):
        asked.append(providers[0])
        if len(providers) > 1:
            raise RuntimeError("CUDA failure 100")
        return real(path, options, providers, **more)

    monkeypatch.setattr(runtimes, "_load_cuda", lambda: None)
    monkeypatch.setattr(onnxruntime, "InferenceSession", session)
    assert "CUDA failure 100" in runtimes.onnx_session(onnx_file)[1]
    assert asked == [("CUDAExecutionProvider", {"use_tf32": "0"}), "CPUExecutionProvider"]
