import numpy as np
import pytest

from segtrial.config import Level
from segtrial.inference.restore import restore_classes, restore_probabilities
from segtrial.inference.windows import flip_averaged, gaussian_weights, scan_windows, window_starts
from segtrial.networks.unet import UNet


def test_placement_and_weights_have_known_values():
    assert window_starts(110, 64, 0.5) == [0, 23, 46]
    assert window_starts(64, 64, 0.5) == window_starts(3, 64, 0.5) == [0]
    assert window_starts(4, 1, 0.5) == [0, 1, 2, 3]
    assert gaussian_weights((17, 1, 1))[[8, 10], 0, 0] == pytest.approx([1, np.exp(-0.5 * (2 / 2.125) ** 2)])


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
