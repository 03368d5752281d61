"""segtrial's U-Net in stock Keras layers."""

from collections.abc import Sequence

import keras
from keras import layers


def stock_unet(patch: Sequence[int], widths: Sequence[int], classes: int) -> keras.Model:
    def block(x: keras.KerasTensor, channels: int, size: int = 3, stride: int = 1) -> keras.KerasTensor:
        x = layers.Conv3D(channels, size, stride, padding="same", use_bias=False)(x)
        return layers.LeakyReLU(0.01)(layers.GroupNormalization(groups=-1)(x))

    inputs, skips = keras.Input((*patch, 1)), []
    x = inputs
    for level, channels in enumerate(widths):
        # Folding 2x2x2 voxels into channels and convolving by 3 is a convolution by 6 with stride 2.
        x = block(layers.Conv3D(channels, 2, 2)(x), channels) if level else block(x, channels, 6, 2)
        x = x + block(x, channels)
        skips.append(x)
    for skip, channels in reversed(list(zip(skips, widths, strict=True))[:-1]):
        x = block(layers.Conv3DTranspose(channels, 2, 2)(x) + skip, channels)
    model = keras.Model(inputs, layers.Conv3DTranspose(classes, 2, 2)(x))
    model.compile(keras.optimizers.AdamW(), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model
