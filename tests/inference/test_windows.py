import itertools
import tracemalloc

import numpy as np
import pytest

from segtrial.data.components import keep_largest_clusters
from segtrial.inference.restore import restore_classes, restore_probabilities, restore_slabs
from segtrial.inference.shortcuts import near_foreground, not_air
from segtrial.inference.windows import WindowGrid, blend, flip_averaged, gaussian_weights, window_starts
from segtrial.models.network import within_memory
from segtrial.networks.unet import UNet
from segtrial.settings import Level


def scan_windows(volume, predictor, roi, overlap=0.5, batch=1, padding=0.0):
    return np.concatenate(list(blend(WindowGrid(volume, roi, overlap, padding), predictor, batch)), axis=2)


def test_placement_and_weights_have_known_values():
    assert window_starts(110, 64, 0.5) == [0, 23, 46]
    assert window_starts(64, 64, 0.5) == window_starts(3, 64, 0.5) == [0]
    assert window_starts(4, 1, 0.5) == [0, 1, 2, 3]
    assert gaussian_weights(17)[[8, 10]] == pytest.approx([1, np.exp(-0.5 * (2 / 2.125) ** 2)])


@pytest.mark.parametrize("seed", range(25))
def test_a_pointwise_predictor_gives_the_same_through_any_windows(seed):
    rng = np.random.default_rng(seed)
    volume, matrix = rng.normal(size=(*rng.integers(1, 20, 3), 2)).astype(np.float32), rng.normal(size=(2, 3))
    roi, shapes = tuple(rng.integers(1, 16, 3)), set()

    def predictor(windows):
        shapes.add(windows.shape)
        return np.tanh(windows @ matrix)

    blended = scan_windows(volume, predictor, roi, rng.uniform(0, 0.8), batch=int(rng.integers(1, 6)), padding=9)
    assert len(shapes) == 1
    np.testing.assert_allclose(blended, predictor(volume), atol=1e-5)


def test_the_window_batch_does_not_change_the_result():
    network = UNet([Level(channels=8), Level(channels=8)], channels=1, classes=3, norm="instance")
    network.initialise(0)
    volume = np.random.default_rng(0).normal(size=(21, 13, 6, 1)).astype(np.float32)
    one, *others = (scan_windows(volume, lambda x: network(x).numpy(), (8, 8, 8), batch=n) for n in (1, 4, 64))
    for other in others:
        np.testing.assert_allclose(other, one, atol=1e-5)


def test_flip_averaging_mirrors_only_the_chosen_axes():
    windows = np.random.default_rng(0).random((1, 3, 3, 3, 1))
    ramps = np.indices((3, 3, 3))[..., None]
    averaged = flip_averaged(lambda batch: batch + ramps[0] + 10 * ramps[1], axes=[0])(windows)
    np.testing.assert_allclose(averaged, windows + 1 + 10 * ramps[1])


@pytest.mark.parametrize("seed", range(10))
def test_restoring_only_a_box_equals_restoring_everything(seed):
    rng, models = np.random.default_rng(seed), []
    for _ in range(1 + seed % 2):
        scores = rng.random((*rng.integers(8, 14, 3), 3)).astype(np.float32)
        scores[..., 0] += 1
        scores[3:6, 2:5, 4:7, 1:] *= 4
        models.append(scores)
    shape = tuple(rng.integers(5, 30, 3))
    np.testing.assert_array_equal(restore_classes(models, shape), restore_probabilities(models, shape).argmax(-1))


@pytest.mark.parametrize("seed", range(20))
def test_restoring_slab_by_slab_equals_restoring_at_once(seed):
    rng = np.random.default_rng(seed)
    scores, shape = rng.random((*rng.integers(1, 20, 3), 4)).astype(np.float32), tuple(rng.integers(1, 40, 3))
    scores[..., 0] += rng.choice([0, 0.9])
    slabs = np.split(scores, np.sort(rng.integers(0, scores.shape[2] + 1, 4)), axis=2)
    np.testing.assert_array_equal(restore_slabs(slabs, scores.shape[:3], shape), restore_classes([scores], shape))


def test_blending_matches_a_direct_implementation():
    network, roi = UNet([Level(channels=8), Level(channels=8)], channels=1, classes=3, norm="instance"), (8, 12, 8)
    network.initialise(0)
    volume = np.random.default_rng(0).normal(size=(21, 13, 27, 1)).astype(np.float32)
    weights = np.exp(-0.5 * (((np.indices(roi).T - (np.array(roi) - 1) / 2) / (np.array(roi) / 8)) ** 2).sum(-1)).T
    total, coverage = np.zeros((21, 13, 27, 3)), np.zeros((21, 13, 27))
    for start in itertools.product(*(window_starts(n, side, 0.5) for n, side in zip(volume.shape, roi, strict=False))):
        box = tuple(slice(first, first + side) for first, side in zip(start, roi, strict=True))
        total[box] += network(volume[box][None]).numpy()[0] * weights[..., None]
        coverage[box] += weights
    blended = scan_windows(volume, lambda windows: network(windows).numpy(), roi, batch=3)
    np.testing.assert_allclose(blended, total / coverage[..., None], atol=1e-5)


def bright(windows):
    """Background, and foreground where the intensity is over 2."""
    return np.concatenate([windows <= 2, windows > 2], axis=-1).astype(np.float32)


def test_the_blending_buffers_do_not_grow_with_the_scan():
    peaks = []
    for slices in (40, 400):
        grid = WindowGrid(np.zeros((48, 48, slices, 1), np.float32), (16, 16, 16), 0.5)
        tracemalloc.start()
        assert sum(slab.shape[2] for slab in blend(grid, lambda w: np.repeat(w, 20, -1), batch=2)) == slices
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]


@pytest.mark.parametrize("seed", range(10))
def test_shortcuts_skip_most_windows_and_keep_what_is_there(seed):
    rng = np.random.default_rng(seed)
    volume = np.zeros((70, 64, 81, 1), np.float32)
    volume[17:] = 1
    volume[tuple(slice(first, first + 5) for first in rng.integers((17, 0, 0), (66, 60, 77)))] = 3
    grid = WindowGrid(volume, (16, 16, 16), 0.5)
    tissue = not_air(grid)
    chosen = near_foreground(grid, bright, 4, tissue)
    assert (tissue[0].any(), tissue[1:].all(), 0 < chosen.sum() <= 27) == (False, True, True)
    scores = np.concatenate(list(blend(grid, bright, 4, chosen)), axis=2)
    np.testing.assert_allclose(scores, bright(volume), atol=0.12)
    np.testing.assert_allclose(scores.sum(-1), 1, atol=1e-5)
    nothing = np.concatenate(list(blend(grid, bright, 4, np.zeros_like(chosen))), axis=2)
    np.testing.assert_allclose(nothing[..., 0], 1, atol=1e-5)


@pytest.mark.parametrize("seed", range(30))
def test_the_shortcuts_never_run_more_batches_than_all_windows_do(monkeypatch, seed):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr("segtrial.inference.windows._KEPT_BYTES", int(rng.choice([0, 20_000, 2**28])))
    volume = np.zeros((*rng.integers(8, 40, 3), 1), np.float32)
    volume[rng.integers(6) :, : rng.integers(6, 40)] = 1
    volume[rng.random(volume.shape) < rng.choice([0.0002, 0.002, 0.2])] = 3
    grid, batch, calls = WindowGrid(volume, (8, 8, 8), rng.choice([0, 0.25, 0.5])), int(rng.integers(1, 6)), []

    def counted(windows):
        calls.append(1)
        return bright(windows)

    chosen = near_foreground(grid, counted, batch, not_air(grid), skip_air=True)
    scores = np.concatenate(list(blend(grid, counted, batch, chosen)), axis=2)
    assert len(calls) <= np.ceil(np.prod(grid.shape) / batch)
    np.testing.assert_array_equal(scores.argmax(-1), volume[..., 0] > 2)


@pytest.mark.parametrize("overlap", [0.5, 0.75, 0.9])
def test_at_any_overlap_the_coarse_pass_costs_a_find_at_most_a_tenth(overlap):
    volume = np.ones((30, 30, 30, 1), np.float32)
    volume[11:15, 14:18, 8:12] = 3
    grid = WindowGrid(volume, (12, 12, 12), overlap)
    chosen = near_foreground(grid, bright, 4, np.ones(grid.shape, bool))
    scores = np.concatenate(list(blend(grid, bright, 4, chosen)), axis=2)
    assert (scores[volume[..., 0] > 2, 1].min() > 0.899, chosen.mean() < 0.5) == (True, True)


@pytest.mark.parametrize("room", [0, 2**28])
def test_the_window_batch_does_not_change_what_the_coarse_pass_finds(monkeypatch, room):
    def away_from_edges(windows):
        inner = np.zeros_like(windows)
        inner[:, 2:-2, 2:-2, 2:-2] = windows[:, 2:-2, 2:-2, 2:-2]
        return bright(inner)

    monkeypatch.setattr("segtrial.inference.windows._KEPT_BYTES", room)
    volume = np.ones((36, 36, 36, 1), np.float32)
    volume[10:14, 16:20, 16:20] = volume[27:30, 15:18, 4:7] = 3
    grids = {batch: WindowGrid(volume, (12, 12, 12), 0.5) for batch in (1, 4, 16, 200)}
    everywhere = np.ones(grids[1].shape, bool)
    first, *others = (near_foreground(each, away_from_edges, batch, everywhere) for batch, each in grids.items())
    assert first.any()
    assert all(np.array_equal(first, other) for other in others)


def test_the_coarse_pass_covers_only_the_body_and_the_air_inside_it():
    volume = np.zeros((64, 64, 16, 1), np.float32)
    volume[8:10, 24:40] = volume[54:56, 24:40] = 1
    grid, seen = WindowGrid(volume, (16, 16, 16), 0.5), []
    near_foreground(grid, lambda w: seen.append(w.sum()) or bright(w), 1, np.ones(grid.shape, bool), True)
    assert seen == [512, 0, 512]


def test_a_batch_that_runs_out_of_memory_is_halved(warnings_logged):
    def small(windows):
        if len(windows) > 2:
            raise MemoryError
        return windows

    windows = np.arange(9.0).reshape(9, 1, 1, 1, 1)
    np.testing.assert_array_equal(within_memory(small)(windows), windows)
    assert "so it is 2 from here on" in warnings_logged[-1]


def test_a_stray_takes_the_class_around_it():
    classes = np.zeros((90, 9, 9), np.uint8)
    classes[:60, 1:8, 1:8] = 1
    classes[2:8, 3:6, 3:6] = 2
    expected = classes.copy()
    classes[50, 4, 4] = classes[88, 4, 4] = 2
    keep_largest_clusters(classes, [2], (1, 1, 1))
    np.testing.assert_array_equal(classes, expected)
