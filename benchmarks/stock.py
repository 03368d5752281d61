"""segtrial's U-Net in stock Keras layers."""

from collections.abc import Sequence

import keras
import numpy as np
from keras import layers

from segtrial.settings import Level


def stock_unet(patch: Sequence[int], levels: Sequence[Level], classes: int) -> keras.Model:
    def block(x: keras.KerasTensor, level: Level, stride: Sequence[int] = (1, 1, 1)) -> keras.KerasTensor:
        # Folding 2x2x2 voxels into channels and convolving by 3 is a convolution by 6 with stride 2.
        size = np.multiply(level.kernel, stride).tolist()
        x = layers.Conv3D(level.channels, size, stride, padding="same", use_bias=False)(x)
        return layers.LeakyReLU(0.01)(layers.GroupNormalization(groups=-1)(x))

    x = inputs = keras.Input((*patch, 1))
    skips: list[keras.KerasTensor] = []
    for level in levels:
        by = level.stride
        x = block(layers.Conv3D(level.channels, by, by)(x), level) if skips else block(x, level, by)
        x = x + block(x, level)
        skips.append(x)
    for index in reversed(range(len(levels) - 1)):
        level, by = levels[index], levels[index + 1].stride
        x = block(layers.Conv3DTranspose(level.channels, by, by)(x) + skips[index], level)
    model = keras.Model(inputs, layers.Conv3DTranspose(classes, levels[0].stride, levels[0].stride)(x))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    # On a GPU, Keras would turn XLA on by itself, and that has a row of its own in the ablation.
    model.compile(keras.optimizers.AdamW(), loss, jit_compile=False)
    return model
