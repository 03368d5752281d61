"""All of the GPU path that a CPU can run."""

import subprocess
import sys
from typing import get_args

import numpy as np
import pytest

from segtrial import library
from segtrial.errors import SegtrialError
from segtrial.networks.devices import warn_of_idle_gpu
from segtrial.networks.precision import gpu_precision
from segtrial.networks.runtime import has_gpu, tf
from segtrial.settings import DefaultMethod
from segtrial.system import nvidia
from segtrial.system.machine import quota_cores, usable_cores
from segtrial.training import base_learner
from segtrial.training.methods import find_method
from segtrial.training.patches import sampler
from segtrial.training.records import TeacherFindings
from segtrial.training.stream import Stream
from tests.support import EXAMPLES, learner_for, losses_of, set_up, tiny, write_plugin

METHODS = [*get_args(DefaultMethod), "self-training"]
MASKS = TeacherFindings({0: ((5, 5, 5),)}, {0: np.ones((6, 6, 6), np.uint8)})


def update(card, settings, patches, steps=1, **options):
    """How the student's and the teacher's weights change, and the last losses."""
    learner, groups = learner_for(card, settings, **options), settings.groups or 1

    def weights():
        return np.concatenate(
            [part.ravel() for net in (learner.student, learner.teacher) for part in net.get_weights()]
        )

    before, guidance = weights(), MASKS if find_method(settings.method).whole_masks else None
    for step in range(steps):
        losses = losses_of(
            learner, [patches.group(step * groups + index, guidance) for index in range(groups)], 0.9, 0.01
        )
    return weights() - before, losses


def assert_alike(first, second, error):
    assert np.linalg.norm(first[0] - second[0]) < error * np.linalg.norm(first[0])
    assert first[1] == pytest.approx(second[1], rel=error)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_sixteen_bits_follow_float32(phantoms, workspace, precision):
    *_, card, patches = set_up(phantoms, workspace, tiny(method="copy-paste", batch=2))
    full, half = (update(card, tiny(method="copy-paste", precision=p), patches, 3) for p in ("float32", precision))
    assert_alike(full, half, 0.35)
    assert not np.array_equal(full[0], half[0])


def test_float16_skips_a_step_whose_scaled_gradients_overflow(phantoms, workspace):
    *_, card, patches = set_up(phantoms, workspace, settings := tiny(precision="float16", batch=2))
    learner = learner_for(card, settings)
    learner.optimiser.dynamic_scale.assign(2.0**60)
    before = learner.student.get_weights()[0]
    learner.step([patches.group(0)], 0.5, 0.01)
    np.testing.assert_array_equal(learner.student.get_weights()[0], before)
    assert float(learner.optimiser.dynamic_scale) == 2.0**59


@pytest.mark.parametrize("method", METHODS)
def test_xla_compiles_the_whole_step(phantoms, workspace, method):
    shared = {"method": method, "batch": 2, "precision": "float32", "convolution": "native"}
    *_, card, patches = set_up(phantoms, workspace, tiny(**shared))
    plain, compiled = (update(card, tiny(**shared, xla=xla), patches) for xla in (False, True))
    assert_alike(plain, compiled, 0.02)
    assert ("consistency" in compiled[1]) == (method != "supervised")


def test_only_a_step_that_xla_cannot_compile_is_tried_without(
    phantoms, workspace, tmp_path, monkeypatch, warnings_logged
):
    body = """
        @extend.loss("on-the-host")
        def on_the_host(logits, targets, valid):
            return tf.reduce_mean(logits) * tf.reshape(tf.numpy_function(lambda: tf.ones([]), [], tf.float32), [])
        """
    settings = tiny(plugins=write_plugin(tmp_path, body), loss="on-the-host", precision="float32")
    *_, card, patches = set_up(phantoms, workspace, settings)
    monkeypatch.setattr(base_learner, "has_gpu", lambda: True)
    assert np.isfinite(losses_of(learner_for(card, settings), [patches.group(0)], 0.5, 0.01)["on-the-host"])
    assert "XLA cannot compile" in warnings_logged.pop()

    def broken(*_):
        raise tf.errors.UnknownError(None, None, "cuDNN launch failure")

    learner = learner_for(card, tiny(precision="float32"))
    learner._traced = broken
    with pytest.raises(tf.errors.UnknownError):
        learner.step([patches.group(0)], 0.5, 0.01)
    assert not any("XLA" in text for text in warnings_logged)


@pytest.mark.long
def test_every_method_on_two_devices_gives_the_update_of_one(phantoms, workspace):
    """In a process of its own, since devices are laid out before TensorFlow's first operation."""
    command = [sys.executable, "-m", "tests.training.test_devices", phantoms, workspace.root]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.split() == [*METHODS, "supervised", "prefetch", "plug-in"], done.stderr


def test_running_out_of_memory_names_the_settings_to_lower(phantoms, workspace):
    *_, card, patches = set_up(phantoms, workspace, settings := tiny())
    learner = learner_for(card, settings)
    learner._traced = lambda *_: tf.fill([2**24, 2**24], 1.0)
    with pytest.raises(SegtrialError, match=r"ran out of memory\. Lower batch or patch"):
        learner.step([patches.group(0)], 0.5, 0.01)


def test_a_gpus_generation_decides_its_precision():
    assert [gpu_precision(each) for each in ((6, 1), (7, 5), (8, 0))] == ["float32", "float16", "bfloat16"]


@pytest.mark.skipif(has_gpu(), reason="it needs a machine without a usable GPU")
def test_a_gpu_that_tensorflow_cannot_use_gets_a_warning(tmp_path, monkeypatch, warnings_logged):
    for name in ("CUDA_VISIBLE_DEVICES", "SLURM_JOB_ID"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(nvidia, "DEVICE_FILES", tmp_path)
    warn_of_idle_gpu.__wrapped__()
    assert warnings_logged == []
    (tmp_path / "nvidia0").touch()
    warn_of_idle_gpu.__wrapped__()
    assert "`cuda` extra" in warnings_logged[0]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            {
                "proc/self/cgroup": "0::/a/b",
                "sys/fs/cgroup/a/b/cpu.max": "max 100",
                "sys/fs/cgroup/a/cpu.max": "300 100",
            },
            [3],
        ),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "50000 100000"}, [1]),
        (
            {
                "proc/self/cgroup": "5:cpuset:/x\n4:cpu,cpuacct:/docker/1",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "400000",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            },
            [4],
        ),
        ({}, []),
    ],
)
def test_a_containers_quota_is_found(tmp_path, files, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(quota_cores(tmp_path)) == expected


def test_slurm_limits_the_cores(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    assert usable_cores() == 1


if __name__ == "__main__":
    from pathlib import Path

    from segtrial.storage.workspace import Workspace

    tf.config.set_visible_devices([], "GPU")
    processor = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(processor, [tf.config.LogicalDeviceConfiguration()] * 2)
    for method, precision, channels in [*((method, "float32", 8) for method in METHODS), ("supervised", "float16", 6)]:
        settings = tiny(
            method=method, batch=2, groups=2, precision=precision, network={"levels": [{"channels": channels}]}
        )
        *_, card, patches = set_up(Path(sys.argv[1]), Workspace(Path(sys.argv[2])), settings)
        one, two = (update(card, settings, patches, 2, devices=names) for names in (["CPU:0"], ["CPU:0", "CPU:1"]))
        assert_alike(one, two, 0.002)
        print(method)

    stream = Stream(patches.group, 0, device="/CPU:1")
    assert next(stream).images.device.endswith("CPU:1")
    assert stream.dataset.options().autotune.enabled is False
    print("prefetch")

    # With its patches made on both devices too, as on two GPUs.
    sampler.has_gpu = lambda: True
    own = {"method": "entropy", "loss": "focal", "network": {"name": "small"}, "plugins": EXAMPLES / "plugin.py"}
    prepared = library.prepare(sys.argv[1], tiny(**own), workspace=sys.argv[2])
    trained = library.train_model(prepared, Path(sys.argv[2]) / "plug-in")
    assert (prepared.recipe.groups, trained.steps) == (2, 4)
    assert trained.epochs[1].metrics["loss/focal"] < trained.epochs[0].metrics["loss/focal"]
    print("plug-in")
