"""ResNet-18 (He et al. 2016) on single slices, as the encoder of a small U-shaped network."""

import numpy as np

from segtrial.networks.convolution import convolve_slices
from segtrial.networks.layers import ConvBlock, Up, initialise
from segtrial.networks.runtime import keras, tf
from segtrial.networks.spec import BATCH_NORM_EPSILON, NetworkSpec, slices_first

WIDTHS, DECODER_WIDTH = (64, 64, 128, 256), 32
"""The channels of the encoder's features, at a half to a sixteenth of the resolution, and those of the decoder."""
_IN_PLANE = (1, 2, 2)
_DECODER_KERNELS = ((1, 3, 3), (3, 3, 3), (3, 3, 3))
"""From fine to coarse. The coarse ones see the neighbouring slices, which tells an organ from a look-alike."""


class ConvNorm(keras.layers.Layer):
    """A 2D convolution and a batch norm that keeps the statistics of its pretraining.

    A few patches give poor statistics. Fixed ones also let the norm be folded into the kernel, where it costs nothing.
    """

    def __init__(self, side: int, inputs: int, outputs: int, stride: int, name: str) -> None:
        super().__init__(autocast=False, name=name)
        self.stride = stride
        self.kernel = self.add_weight((side, side, inputs, outputs), "zeros", name="kernel")
        self.scale = self.add_weight((outputs,), "ones", name="scale")
        self.offset = self.add_weight((outputs,), "zeros", name="offset")
        self.mean = self.add_weight((outputs,), "zeros", trainable=False, name="mean")
        self.variance = self.add_weight((outputs,), "ones", trainable=False, name="variance")

    def call(self, x: tf.Tensor) -> tf.Tensor:
        factor = self.scale * tf.math.rsqrt(self.variance + BATCH_NORM_EPSILON)
        kernel, bias = (tf.cast(each, x.dtype) for each in (self.kernel * factor, self.offset - self.mean * factor))
        if self.stride == 1:
            return tf.nn.bias_add(convolve_slices(x, kernel), bias)
        return tf.nn.bias_add(tf.nn.conv2d(_padded(x, kernel.shape[0] // 2), kernel, self.stride, "VALID"), bias)


class Residual(keras.layers.Layer):
    """ResNet's basic block. It halves the resolution where it gains channels."""

    def __init__(self, inputs: int, outputs: int, name: str) -> None:
        super().__init__(autocast=False, name=name)
        self.first = ConvNorm(3, inputs, outputs, 1 if inputs == outputs else 2, "first")
        self.second = ConvNorm(3, outputs, outputs, 1, "second")
        self.shortcut = None if inputs == outputs else ConvNorm(1, inputs, outputs, 2, "shortcut")

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return tf.nn.relu(self.second(tf.nn.relu(self.first(x))) + (self.shortcut(x) if self.shortcut else x))


class Encoder(keras.layers.Layer):
    """Maps (slices, height, width, channels) to four features, with the channels of `WIDTHS`."""

    def __init__(self, channels: int) -> None:
        super().__init__(autocast=False, name="encoder")
        self.stem = ConvNorm(7, channels, WIDTHS[0], 2, "stem")
        self.levels = [
            [Residual(WIDTHS[level - 1], WIDTHS[level], f"layer{level}a"), Residual(width, width, f"layer{level}b")]
            for level, width in enumerate(WIDTHS)
            if level
        ]

    def call(self, slices: tf.Tensor) -> list[tf.Tensor]:
        features = [tf.nn.relu(self.stem(slices))]
        x = tf.nn.max_pool2d(_padded(features[0], 1), 3, 2, "VALID")
        for first, second in self.levels:
            features.append(x := second(first(x)))
        return features


class ResNet18(keras.layers.Layer):
    """Maps (batch, x, y, z, channels) images to (batch, x, y, z, classes) logits."""

    def __init__(self, spec: NetworkSpec, channels: int, classes: int, sliced: bool, precision: str) -> None:
        super().__init__()
        self.precision, self.axes = precision, slices_first(spec)
        self.encoder = Encoder(channels)
        below = range(len(WIDTHS) - 1)
        self.lateral = [Up((1, 1, 1), width, DECODER_WIDTH, f"lateral{level}") for level, width in enumerate(WIDTHS)]
        self.up = [Up(_IN_PLANE, DECODER_WIDTH, DECODER_WIDTH, f"up{level}") for level in below]
        self.decode = [
            ConvBlock(kernel, DECODER_WIDTH, DECODER_WIDTH, "instance", sliced, f"decode{level}")
            for level, kernel in enumerate(_DECODER_KERNELS)
        ]
        self.head = Up(_IN_PLANE, DECODER_WIDTH, classes, "head")

    def initialise(self, seed: int) -> None:
        initialise(self, self.head, seed)

    def call(self, images: tf.Tensor) -> tf.Tensor:
        order = [0, *(axis + 1 for axis in self.axes), 4]
        stacks = tf.transpose(tf.cast(images, self.precision), order)
        features = self.encoder(tf.reshape(stacks, [-1, *stacks.shape[2:]]))
        *skips, x = (
            lateral(tf.reshape(each, [*stacks.shape[:2], *each.shape[1:]]))
            for lateral, each in zip(self.lateral, features, strict=True)
        )
        for level in reversed(range(len(skips))):
            x = self.decode[level](self.up[level](x) + skips[level])
        return tf.cast(tf.transpose(self.head(x), np.argsort(order)), tf.float32)


def resnet18(spec: NetworkSpec, channels: int, classes: int, sliced: bool, precision: str) -> ResNet18:
    """Build the network with random weights. `pretrained.encoder_weights` gives those that replace its encoder's."""
    return ResNet18(spec, channels, classes, sliced, precision)


def _padded(x: tf.Tensor, width: int) -> tf.Tensor:
    """The weights expect equal padding on both sides, which TensorFlow's SAME does not give with a stride."""
    return tf.pad(x, [[0, 0], [width, width], [width, width], [0, 0]])
