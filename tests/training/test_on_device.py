"""The GPU's way of making patches, run on the processor and compared with NumPy's."""

import itertools

import numpy as np
import pytest

from segtrial import library
from segtrial.networks.runtime import tf
from segtrial.training.patches import sampler
from segtrial.training.patches.augment import IntensityChange
from segtrial.training.records import TeacherFindings
from segtrial.training.stream import Stream
from tests.support import load, save, set_up, tiny, write_cases

POINTS = TeacherFindings({0: ((3, 4, 5), (6, 8, 7))})
MASKS = TeacherFindings(POINTS.points, {0: np.random.default_rng(0).integers(0, 2, (4, 5, 3)).astype(np.uint8)})


def first_groups(patches, first, count, guidance=None):
    stream = Stream(
        lambda index: patches.draw(index, guidance or TeacherFindings()),
        first,
        variable_length_fields=patches.variable_length_fields,
    )
    return [patches.finish([cuts])[0] for cuts in itertools.islice(stream, count)]


@pytest.mark.parametrize("fits", [True, False], ids=["held by the device", "cut by the host"])
@pytest.mark.parametrize(
    ("changes", "known"),
    [
        ({"method": "mixmatch", "normalisation": "ct", "patch": [32, 16, 8]}, POINTS),
        ({"method": "self-training", "patch": [16, 16, 16]}, MASKS),
        ({"dimensions": 2, "spacing": None, "patch": None, "network": {}, "batch": 3}, None),
    ],
)
def test_the_device_makes_the_same_groups_as_the_host(data, workspace, monkeypatch, changes, known, fits):
    monkeypatch.setattr(sampler, "resident_scan_bytes", lambda: 2**30 if fits else 0)
    monkeypatch.setattr(IntensityChange, "noise_deviation", lambda self: np.float32(0))
    write_cases(data, 3, shape=(60, 20, 12))
    for path in (data / "images").iterdir():
        # Two channels, and one scan that the cache cannot hold in whole numbers.
        scale = np.float32(0.013) if path.name == "case1.nii.gz" else np.int16(9)
        save(path, scale * np.stack([load(path), 200 - load(path)[::-1]], axis=-1))
    augment = {"spatial_share": 0.7, "elastic": 0.05, "flips": ["x", "z"]}
    settings = tiny(**{"fold": "all", "labelled": 2, "spacing": [1, 1, 1], "augment": augment} | changes)
    *_, patches = set_up(data, workspace, settings, on_device=True)
    # The host copies no voxel of a scan that the device holds.
    assert (len(patches.draw(0, TeacherFindings()).labelled.images.voxels) == 0) == fits
    for index, group in enumerate(first_groups(patches, 3, 10, known), start=3):
        expected = patches.group(index, known)
        for name, ours, theirs in zip(group._fields, group, expected, strict=True):
            assert ours.shape == theirs.shape, name
            # TensorFlow would copy an int32 tensor to the host and back.
            assert ours.dtype == (tf.int64 if name == "lookup" else theirs.dtype), name
            if name in ("classes", "lookup", "pseudo_labels"):
                # A position halfway between two voxels may be rounded either way.
                assert np.sum(ours.numpy() != theirs) <= 2, name
            else:
                np.testing.assert_allclose(ours, theirs, atol=2e-3, err_msg=name)
    # Each trace is compiled anew, so boxes of every size must share a few.
    assert patches._augmenter.compiled.experimental_get_tracing_count() <= (1 if fits and known is not MASKS else 3)


@pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="this TensorFlow has no GPU kernels")
def test_what_xla_does_not_compile_has_a_gpu_kernel_for_its_types(data, workspace, monkeypatch):
    from tensorflow.python.framework.kernels import get_registered_kernels_for_op

    monkeypatch.setattr(sampler, "resident_scan_bytes", lambda: 0)
    settings = tiny(method="self-training", labelled=1, spacing=[1, 1, 1])
    *_, patches = set_up(write_cases(data), workspace, settings, on_device=True)
    padding = tf.function(lambda cuts: patches._augmenter.with_voxels(cuts, ""), autograph=False)
    graph = padding.get_concrete_function(tf.nest.map_structure(tf.constant, patches.draw(0, MASKS))).graph
    assert "Pad" in {operation.type for operation in graph.get_operations()}

    def suits(kernel, operation):
        types = [(operation.node_def.attr[each.name].type, each.allowed_values.list.type) for each in kernel.constraint]
        return kernel.device_type in ("GPU", "DEFAULT") and all(own in allowed for own, allowed in types)

    for operation in graph.get_operations():
        assert any(suits(each, operation) for each in get_registered_kernels_for_op(operation.type).kernel), operation


def test_noise_has_its_strength_and_is_a_function_of_seed_and_step(phantoms, workspace, monkeypatch):
    *_, patches = set_up(phantoms, workspace, tiny(), on_device=True)
    noisy = np.stack([group.images for group in first_groups(patches, 0, 8)])
    np.testing.assert_array_equal(noisy[5:], [group.images for group in first_groups(patches, 5, 3)])
    deviations = np.stack([patches.draw(step, TeacherFindings()).labelled.changes.noise_deviation for step in range(8)])
    monkeypatch.setattr(IntensityChange, "noise_deviation", lambda self: np.float32(0))
    noise = noisy - [group.images for group in first_groups(patches, 0, 8)]
    assert deviations.any()
    np.testing.assert_allclose(noise.std(axis=(2, 3, 4, 5)), deviations, rtol=0.05, atol=1e-6)


def test_a_run_learns_from_the_device_s_groups(data, workspace, tmp_path, monkeypatch):
    monkeypatch.setattr(sampler, "has_gpu", lambda: True)
    monkeypatch.setattr(sampler.on_host, "make_group", None)
    settings = tiny(
        steps=60,
        epoch_steps=30,
        learning_rate=0.02,
        spacing=[1, 1, 1],
        patch=[12, 10, 8],
        method="mean-teacher",
        labelled=2,
    )
    prepared = library.prepare(write_cases(data, 6), settings, workspace=workspace.root)
    assert library.score(library.train_model(prepared, tmp_path / "run")).metrics["dice"] > 0.8
