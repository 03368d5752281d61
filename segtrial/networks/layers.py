"""The built-in networks' layers, on (batch, depth, height, width, channels) tensors of known shape.

Resolution changes by a reshape and a matrix product, because strided and transposed 3D convolutions have
slow gradients on a CPU.
"""

import math
from collections.abc import Sequence

import numpy as np

from segtrial.networks.convolution import convolve
from segtrial.networks.norm import normalise_and_activate
from segtrial.networks.runtime import keras, tf

_PRIOR_BACKGROUND_LOGIT = 3.0


class ConvBlock(keras.layers.Layer):
    """Convolution, norm and activation. `kernel` has the layout of Keras's `Conv3D`."""

    def __init__(
        self, size: Sequence[int], inputs: int, outputs: int, norm: str, sliced: bool, name: str | None = None
    ) -> None:
        super().__init__(autocast=False, name=name)
        self.norm, self.sliced = norm, sliced
        self.kernel = self.add_weight((*size, inputs, outputs), "zeros", name="kernel")
        self.scale = self.add_weight((outputs,), "ones", name="scale")
        self.offset = self.add_weight((outputs,), "zeros", name="offset")

    def call(self, x: tf.Tensor) -> tf.Tensor:
        kernel, scale, offset = map(tf.convert_to_tensor, (self.kernel, self.scale, self.offset))
        return normalise_and_activate(convolve(x, tf.cast(kernel, x.dtype), self.sliced), scale, offset, self.norm)


class Down(keras.layers.Layer):
    """A convolution whose kernel size equals its stride."""

    def __init__(self, stride: Sequence[int], inputs: int, outputs: int, name: str | None = None) -> None:
        super().__init__(autocast=False, name=name)
        self.stride = tuple(stride)
        self.kernel = self.add_weight((math.prod(stride) * inputs, outputs), "zeros", name="kernel")

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return _product(space_to_depth(x, self.stride), self.kernel)


class Up(keras.layers.Layer):
    """A transposed convolution whose kernel size equals its stride."""

    def __init__(self, stride: Sequence[int], inputs: int, outputs: int, name: str | None = None) -> None:
        super().__init__(autocast=False, name=name)
        self.stride = tuple(stride)
        self.kernel = self.add_weight((inputs, math.prod(stride) * outputs), "zeros", name="kernel")
        self.bias = self.add_weight((outputs,), "zeros", name="bias")

    def call(self, x: tf.Tensor) -> tf.Tensor:
        bias = tf.tile(self.bias, [math.prod(self.stride)])
        return depth_to_space(tf.nn.bias_add(_product(x, self.kernel), tf.cast(bias, x.dtype)), self.stride)


def initialise(network: keras.Layer, head: Up, seed: int) -> None:
    """Draw a network's kernels from NumPy, whose stream is the same on every device. `head` gives its logits."""
    rng = np.random.default_rng(seed)
    for weight in network.weights:
        if weight.name == "kernel":
            fan_in = math.prod(weight.shape[:-1])
            weight.assign(rng.normal(0, fan_in**-0.5, weight.shape).astype(np.float32))
    head.kernel.assign(0.1 * head.kernel)
    # Most voxels are background. Predicting background from the start saves the steps that would only learn that.
    head.bias.assign(_PRIOR_BACKGROUND_LOGIT * np.eye(head.bias.shape[0], dtype=np.float32)[0])


def space_to_depth(x: tf.Tensor, stride: Sequence[int]) -> tf.Tensor:
    """Move each block of `stride` voxels into the channels of one voxel."""
    batch, depth, height, width, channels = x.shape
    d, h, w = stride
    blocks = tf.reshape(x, [-1, d, height // h, h, width // w, w * channels])
    blocks = tf.transpose(blocks, [0, 2, 4, 1, 3, 5])
    return tf.reshape(blocks, [batch, depth // d, height // h, width // w, d * h * w * channels])


def depth_to_space(x: tf.Tensor, stride: Sequence[int]) -> tf.Tensor:
    batch, depth, height, width, channels = x.shape
    d, h, w = stride
    blocks = tf.reshape(x, [-1, height, width, d, h, channels // (d * h)])
    blocks = tf.transpose(blocks, [0, 3, 1, 4, 2, 5])
    return tf.reshape(blocks, [batch, depth * d, height * h, width * w, channels // (d * h * w)])


def _product(x: tf.Tensor, matrix: tf.Tensor) -> tf.Tensor:
    rows = tf.matmul(tf.reshape(x, [-1, x.shape[-1]]), tf.cast(matrix, x.dtype))
    return tf.reshape(rows, [*x.shape[:-1], matrix.shape[-1]])
