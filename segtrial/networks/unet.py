"""The U-Net. Thick slices and 2D need only different `levels`, and use the same code."""

import math
from collections.abc import Sequence

import numpy as np

from segtrial.networks.layers import ConvBlock, Down, Up, initialise, space_to_depth
from segtrial.networks.runtime import keras, tf
from segtrial.networks.spec import NetworkSpec, axis_order
from segtrial.settings import Level


class UNet(keras.layers.Layer):
    """Maps (batch, x, y, z, channels) images to (batch, x, y, z, classes) logits.

    The stem folds blocks of voxels into channels and the head unfolds them, so with a stem stride of 2 no
    convolution runs at full resolution. Sides must be multiples of the product of the strides.
    """

    def __init__(
        self,
        levels: Sequence[Level],
        channels: int,
        classes: int,
        norm: str,
        sliced: bool = True,
        precision: str = "float32",
    ) -> None:
        """`precision` is the number type of the convolutions. Weights, norms and logits are always float32."""
        super().__init__()
        self.precision = precision
        self.axes = axis_order(levels)
        strides = [[level.stride[axis] for axis in self.axes] for level in levels]
        widths = [level.channels for level in levels]

        def block(name: str, index: int, inputs: int) -> ConvBlock:
            kernel = [levels[index].kernel[axis] for axis in self.axes]
            return ConvBlock(kernel, inputs, widths[index], norm, sliced, f"{name}{index}")

        # Weights are stored under these layers' names.
        self.stem = tuple(strides[0])
        inputs = [channels * math.prod(self.stem), *widths[1:]]
        above = range(len(levels) - 1)
        self.first = [block("first", index, count) for index, count in enumerate(inputs)]
        self.second = [block("second", index, width) for index, width in enumerate(widths)]
        self.down = [Down(strides[index + 1], widths[index], widths[index + 1], f"down{index}") for index in above]
        self.up = [Up(strides[index + 1], widths[index + 1], widths[index], f"up{index}") for index in above]
        self.decode = [block("decode", index, widths[index]) for index in above]
        self.head = Up(self.stem, widths[0], classes, "head")

    def initialise(self, seed: int) -> None:
        initialise(self, self.head, seed)

    def call(self, images: tf.Tensor) -> tf.Tensor:
        order = [0, *(axis + 1 for axis in self.axes), 4]
        x = space_to_depth(tf.transpose(tf.cast(images, self.precision), order), self.stem)
        skips = []
        for level, (first, second) in enumerate(zip(self.first, self.second, strict=True)):
            x = first(self.down[level - 1](x) if level else x)
            x = x + second(x)
            skips.append(x)
        for level in reversed(range(len(self.up))):
            x = self.decode[level](self.up[level](x) + skips[level])
        return tf.cast(tf.transpose(self.head(x), np.argsort(order)), tf.float32)


def unet(spec: NetworkSpec, channels: int, classes: int, sliced: bool, precision: str) -> UNet:
    """Build the U-Net. Unlike a plug-in's network, it takes its levels from the plan."""
    return UNet(spec.levels, channels, classes, spec.norm or "instance", sliced, precision)
