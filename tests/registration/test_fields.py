import re

import numpy as np
import pytest
from scipy import ndimage

from segtrial.data.resampling import axis_weights
from segtrial.networks.runtime import tf
from segtrial.registration import losses
from segtrial.registration.fields import compose, enlarged, integrate, jacobian_determinants, warp

SHAPE = (10, 12, 8)


def smooth(seed, channels, size=1.0, shape=SHAPE):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(2, *shape, channels)), (0, 3, 3, 3, 0))
    return (size * noise / np.abs(noise).max()).astype(np.float32)


def constant(*vector):
    return np.broadcast_to(np.array(vector, np.float32), (2, *SHAPE, 3))


def test_a_zero_field_changes_nothing():
    volume, zero = smooth(0, 2), constant(0, 0, 0)
    np.testing.assert_array_equal(warp(volume, integrate(zero)), volume)
    np.testing.assert_array_equal(jacobian_determinants(zero), 1)


def test_a_translation():
    volume, field = smooth(0, 1), integrate(constant(2, -1, 0.5))
    np.testing.assert_allclose(field, constant(2, -1, 0.5), atol=1e-5)
    expected = (volume[:, 2:, :-1, :-1] + volume[:, 2:, :-1, 1:]) / 2
    np.testing.assert_allclose(warp(volume, field)[:, :-2, 1:, :-1], expected, atol=1e-5)
    np.testing.assert_allclose(enlarged(field, (2, 2, 1))[0, 3, 3, 3], [4, -2, 0.5], atol=1e-5)


@pytest.mark.parametrize("shape", [SHAPE, (9, 7, 1)])
def test_the_warp_agrees_with_scipy(shape):
    volume, field = smooth(0, 1, shape=shape), smooth(1, 3, 4, shape)
    expected = ndimage.map_coordinates(
        volume[1, ..., 0], np.indices(shape) + np.moveaxis(field[1], -1, 0), order=1, mode="nearest"
    )
    np.testing.assert_allclose(warp(volume, field)[1, ..., 0], expected, atol=1e-5)


def test_a_field_composed_with_its_inverse_is_the_identity_and_does_not_fold():
    velocity = smooth(2, 3, 3, (24, 24, 24))
    forward, backward = integrate(velocity), integrate(-velocity)
    inner = (slice(None), *[slice(4, -4)] * 3)
    assert np.abs(compose(forward, backward)[inner]).max() < 0.15
    assert np.abs(compose(velocity, -velocity)[inner]).max() > 0.3
    assert np.min(jacobian_determinants(forward)) > 0


def test_the_determinant_of_a_stretch_and_of_a_mirror():
    grid = np.moveaxis(np.indices(SHAPE, np.float32), 0, -1)[None]
    np.testing.assert_allclose(jacobian_determinants(grid * np.float32([1, 0.5, 0])), 3)
    np.testing.assert_allclose(jacobian_determinants(grid * np.float32([-2, 0, 0])), -1)


def test_the_gradient_of_the_warp():
    # On a ramp, the gradient for the field is the ramp's slope, and that for the volume shares out each voxel.
    ramp = np.tensordot([1, 2, -3], np.indices(SHAPE), 1).astype(np.float32)
    volume, field = tf.constant(np.stack([ramp, ramp])[..., None]), tf.constant(constant(0.25, 0.5, 0.75))
    with tf.GradientTape() as tape:
        tape.watch([volume, field])
        one_voxel = warp(volume, field)[1, 4, 5, 3, 0]
    for_volume, for_field = (tf.convert_to_tensor(each).numpy() for each in tape.gradient(one_voxel, [volume, field]))
    np.testing.assert_allclose(for_field[1, 4, 5, 3], [1, 2, -3], atol=1e-4)
    shares = np.einsum("i,j,k", [0.75, 0.25], [0.5, 0.5], [0.25, 0.75])
    np.testing.assert_allclose(for_volume[1, 4:6, 5:7, 3:5, 0], shares, atol=1e-6)
    assert (np.count_nonzero(for_field), np.count_nonzero(for_volume)) == (3, 8)


def test_the_losses():
    rng, inside = np.random.default_rng(0), np.ones((2, *SHAPE, 1), np.float32)
    image, other = rng.normal(size=(2, 2, *SHAPE, 1)).astype(np.float32)
    assert float(losses.correlation_loss(3 * image + 5, image, inside)) == pytest.approx(0, abs=0.01)
    assert float(losses.correlation_loss(other, image, inside)) == pytest.approx(1, abs=0.02)
    assert float(losses.squared_error(image + 2, image, inside)) == pytest.approx(2, rel=1e-4)
    assert float(
        losses.roughness(tf.constant(np.moveaxis(np.indices(SHAPE, np.float32), 0, -1)[None]))
    ) == pytest.approx(1 / 3)
    mask = np.float32(image > 0)
    # The second label is in one volume only, and so does not count.
    assert float(
        losses.dice_loss(np.concatenate([mask, mask], -1), np.concatenate([mask, 0 * mask], -1))
    ) == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("shape", [SHAPE, (13, 3, 1)])
def test_the_window_means_and_their_gradient_agree_with_scipy(shape):
    def box(values):
        return ndimage.uniform_filter(np.float64(values), (1, 9, 9, 9, 1), mode="constant")

    volume, weights = np.random.default_rng(0).normal(size=(2, 2, *shape, 3)).astype(np.float32)
    covered, volume = box(np.ones_like(volume)), tf.constant(volume)
    with tf.GradientTape() as tape:
        tape.watch(volume)
        means = losses.window_means(volume)
    np.testing.assert_allclose(means, box(volume.numpy()) / covered, atol=1e-6)
    np.testing.assert_allclose(tape.gradient(means, volume, tf.constant(weights)), box(weights / covered), atol=1e-6)


def test_a_bright_flat_region_correlates_with_nothing():
    # With 10 bits, the means of these values and of their products would leave a covariance far over the noise.
    inside = np.ones((2, *SHAPE, 1), np.float32)
    assert float(losses.correlation_loss(2.7183 * inside, 3.1416 * inside, inside)) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(("shape", "factors"), [(SHAPE, (2, 2, 1)), ((5, 1, 4), (3, 2, 4))])
def test_a_field_is_enlarged_as_a_scan_is_resampled(shape, factors):
    field = np.random.default_rng(0).normal(size=(2, *shape, 3)).astype(np.float32)
    matrices = [axis_weights(size, size * factor) for size, factor in zip(shape, factors, strict=True)]
    expected = np.einsum("bxyzc,ix,jy,kz->bijkc", field * factors, *matrices, optimize=True)
    np.testing.assert_allclose(enlarged(field, factors), expected, atol=1e-5)


def test_the_loss_holds_no_matrix_product_and_compiles_under_xla():
    moving, fixed, velocity = smooth(0, 1), smooth(1, 1), tf.constant(smooth(2, 3, shape=(5, 6, 4)))

    def loss_and_gradient(velocity):
        with tf.GradientTape() as tape:
            tape.watch(velocity)
            warped = warp(moving, enlarged(integrate(velocity), (2, 2, 2)))
            loss = losses.correlation_loss(warped, fixed, tf.ones_like(fixed)) + losses.roughness(velocity)
        return loss, tape.gradient(loss, velocity)

    traced = tf.function(loss_and_gradient, autograph=False)
    graph = traced.get_concrete_function(velocity).graph.as_graph_def()
    operations = {node.op for function in graph.library.function for node in function.node_def}
    operations |= {node.op for node in graph.node}
    assert {"GatherV2", "Pad"} <= operations, "The nested functions were not searched."
    assert not [name for name in operations if re.search("MatMul|Einsum|Conv|Dot", name)]
    compiled = tf.function(loss_and_gradient, jit_compile=True, autograph=False)
    for found, expected in zip(compiled(velocity), traced(velocity), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-5)
