import numpy as np
import pytest

from segtrial.networks.convolution import convolve
from segtrial.networks.layers import Down, Up
from segtrial.networks.norm import normalise_and_activate
from segtrial.networks.runtime import keras, tf
from segtrial.networks.unet import UNet
from segtrial.settings import Level


def random(*shape):
    return tf.constant(np.random.default_rng(shape).normal(size=shape), tf.float32)


def assert_same_with_gradients(ours, theirs, inputs):
    results = []
    for function in (ours, theirs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            output = function(*inputs)
        results.append([output, *tape.gradient(output, inputs, random(*output.shape))])
    for found, expected in zip(*results, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=2e-4)


@pytest.mark.parametrize(("depth", "height"), [(1, 6), (2, 6), (5, 6), (2, 2), (3, 1)])
@pytest.mark.parametrize("size", [(3, 3, 3), (1, 3, 3), (3, 3, 1), (5, 3, 3)])
def test_the_fast_convolution_equals_the_stock_layer(size, depth, height):
    x, kernel = random(3, depth, height, 7, 4), random(*size, 4, 5)
    stock = keras.layers.Conv3D(5, size, padding="same", use_bias=False)
    stock.build(x.shape)
    assert_same_with_gradients(
        lambda x, kernel: convolve(x, kernel, sliced=True),
        lambda x, kernel: stock.stateless_call([kernel], [], x)[0],
        [x, kernel],
    )


@pytest.mark.parametrize(("norm", "axes"), [("instance", [1, 2, 3]), ("channel", [4])])
def test_the_fused_norm_equals_the_plain_formula(norm, axes):
    def plain(x, scale, offset):
        mean, variance = tf.nn.moments(x, axes, keepdims=True)
        return tf.nn.leaky_relu(tf.nn.batch_normalization(x, mean, variance, offset, scale, 1e-5), 0.01)

    inputs = [3 * random(2, 3, 4, 5, 6) + 2, random(6), random(1, 6)[0]]
    assert_same_with_gradients(lambda *args: normalise_and_activate(*args, norm), plain, inputs)


@pytest.mark.parametrize("stride", [(2, 2, 2), (1, 2, 2)])
def test_down_and_up_are_strided_convolutions(stride):
    x, down, up = random(2, 4, 6, 8, 3), Down(stride, 3, 5), Up(stride, 5, 3)
    kernel = random(*stride, 3, 5)
    down.kernel.assign(tf.reshape(kernel, [-1, 5]))
    up.kernel.assign(tf.transpose(down.kernel))
    coarse = tf.nn.conv3d(x, kernel, [1, *stride, 1], "VALID")
    np.testing.assert_allclose(down(x), coarse, atol=1e-4)
    np.testing.assert_allclose(up(coarse), tf.nn.conv3d_transpose(coarse, kernel, x.shape, stride, "VALID"), atol=1e-4)


@pytest.mark.parametrize("axis", range(3))
def test_a_2d_network_never_mixes_slices(axis):
    flat = [1 if other == axis else None for other in range(3)]
    level = Level(channels=4, stride=[one or 2 for one in flat], kernel=[one or 3 for one in flat])
    network = UNet([level, level], channels=2, classes=3, norm="channel")
    network.initialise(0)
    images = random(1, 8, 12, 4, 2)
    first = np.take(images, [0], axis + 1)
    np.testing.assert_allclose(network(first), np.take(network(images), [0], axis + 1), atol=1e-5)
