import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from segtrial.data.cache import Cache
from segtrial.data.components import in_one_piece
from segtrial.data.formats import nifti
from segtrial.data.labels import choose_labels
from segtrial.data.resampling import Resampling, apply_weights, axis_weights
from segtrial.errors import FileError, InputError
from segtrial.planning.normalisation import ct_channels
from tests.support import blob, save, survey, write_cases


def prepare(data, workspace, progress=None, spacing=(2, 2, 2)):
    found = survey(data, workspace)
    cache = Cache(workspace, Resampling(spacing=spacing), choose_labels(found.label_names(), None))
    return cache.prepare(found.cases, progress)


@pytest.fixture
def reads(monkeypatch):
    """The NIfTI files that are read."""
    paths = []
    monkeypatch.setattr(nifti, "read", lambda path: paths.append(path) or nifti.read_nifti(path))
    return paths


def test_a_second_run_reads_no_nifti_and_a_change_redoes_one_case(data, workspace, reads):
    first = prepare(write_cases(data), workspace)
    assert isinstance(first[0].image(), np.memmap)
    assert len(reads) == 15
    reads.clear()
    assert prepare(data, workspace) == first
    assert not reads
    save(data / "labels" / "case2.nii.gz", blob(values=(1, 1))[1])
    changed = prepare(data, workspace)
    assert {path.name for path in reads} == {"case2.nii.gz"}
    assert changed[2].classes().sum() > first[2].classes().sum()
    assert changed[2].image_path == first[2].image_path


def test_an_entry_cut_short_is_redone_alone(data, workspace, reads):
    prepared = prepare(write_cases(data), workspace)
    expected = np.array(prepared[3].image())
    prepared[3].image_path.with_suffix(".json").unlink()
    reads.clear()
    np.testing.assert_array_equal(prepare(data, workspace)[3].image(), expected)
    assert [path.name for path in reads] == ["case3.nii.gz"]


def test_too_small_a_disk_is_refused_before_any_work(data, workspace, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100))
    with pytest.raises(FileError, match="prepared scans need"):
        prepare(write_cases(data), workspace)
    assert not (workspace.cache / "prepared").exists()


def test_ct_padding_is_only_air_and_large_mri_values_survive(data, workspace):
    image, mask = blob()
    for index, padding in enumerate((-1024, -2048, -3024)):
        ct = image.copy()
        ct[-3:] = padding
        save(data / "images" / f"ct{index}.nii", ct)
    save(data / "images" / "mri.nii", np.float32(1.7e6) * image / image.max())
    save(data / "labels" / "mri.nii", mask)
    *cts, mri = (case.image() for case in prepare(data, workspace))
    assert all(ct.dtype == np.int16 and (ct == cts[0]).all() for ct in cts)
    assert 1e6 < mri.max() <= 1.7e6


def test_resampling_keeps_a_ramp_in_place():
    ramp = np.broadcast_to(np.arange(30.0)[:, None, None] + 0.5, (30, 4, 4))
    for size in (10, 15, 60):
        resampled = apply_weights(ramp, [axis_weights(30, size), axis_weights(4, 4), axis_weights(4, 7)])
        np.testing.assert_allclose(resampled[1:-1, 0, 0], ((np.arange(size) + 0.5) * 30 / size)[1:-1], rtol=1e-5)


def test_thick_slices_are_never_interpolated():
    resampling = Resampling(spacing=(1.4, 1.4, 10))
    stack = np.broadcast_to(np.arange(12.0)[:, None] ** 2, (8, 8, 12, 1))
    assert resampling.shape((8, 8, 12), (0.7, 1.42, 7)) == (4, 8, 12)
    assert set(resampling.image(stack, (1.4, 1.4, 3))[0, 0, :, 0]) < set(stack[0, 0, :, 0])


@pytest.mark.parametrize("seed", range(5))
def test_resampled_classes_are_those_with_the_largest_share(seed):
    rng = np.random.default_rng(seed)
    classes = np.pad(rng.integers(0, 4, (4, 3, 3)).repeat(3, 0).repeat(2, 1), 3).astype(np.uint8)
    resampling, spacing = Resampling(spacing=(1, 1, 1)), rng.uniform(0.4, 2, 3)
    shares = resampling.image(np.eye(4)[classes], spacing)
    chosen = np.take_along_axis(shares, resampling.classes(classes, spacing)[..., None], axis=-1)
    np.testing.assert_allclose(chosen[..., 0], shares.max(axis=-1), atol=1e-5)


def test_declared_ct_that_is_not_in_hounsfield_units_is_z_scored(data, workspace, warnings_logged):
    image, mask = blob()
    save(data / "images" / "a.nii", np.float32(image / 150))
    save(data / "labels" / "a.nii", mask)
    cases = survey(data, workspace).labelled
    assert ct_channels(cases, None, ["CT"]) == [False]
    assert "z-scored" in warnings_logged[-1]
    with pytest.raises(InputError, match="needs Hounsfield units"):
        ct_channels(cases, "ct", None)


@pytest.mark.parametrize("seed", range(6))
def test_resampling_in_slabs_and_bands_equals_the_whole_products(seed):
    rng = np.random.default_rng(seed)
    voxels = rng.integers(-2048, 2000, (*rng.integers(90, 150, 3), 2)).astype(np.int16)[::-1]
    spacing = np.where(np.arange(3) == seed, 1, rng.uniform(0.8, 2.3, 3))
    resampled = Resampling(spacing=spacing.tolist()).image(voxels, (1, 1, 1), least=-1024)
    x, y, z = map(axis_weights, voxels.shape[:3], resampled.shape[:3])
    expected = np.einsum("ia,jb,kc,abcn->ijkn", x, y, z, np.maximum(voxels, -1024.0), optimize=True)
    np.testing.assert_allclose(resampled, expected, atol=0.01)


def test_one_piece_means_nine_cases_of_ten():
    assert in_one_piece([1] * 9 + [0.3])
    assert not in_one_piece([0.94, 1, 1])
