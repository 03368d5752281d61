"""segtrial's U-Net in PyTorch, so that both sides run the same operations on the same weights."""

import itertools
import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import nn


def conv_block(kernel: Sequence[int], inputs: int, outputs: int, norm: str) -> nn.Module:
    """Both norms compute the same.

    On a CPU `group` is the faster, since it keeps channels last. On a GPU, autocast would run it in float32, so
    `instance` is for there, as in nnU-Net.
    """
    convolution = nn.Conv3d(inputs, outputs, tuple(kernel), padding="same", bias=False)
    normalise = nn.GroupNorm(outputs, outputs) if norm == "group" else nn.InstanceNorm3d(outputs, affine=True)
    return nn.Sequential(convolution, normalise, nn.LeakyReLU(0.01, inplace=True))


class Twin(nn.Module):
    def __init__(self, levels: Sequence[dict], classes: int, norm: str) -> None:
        super().__init__()
        block = partial(conv_block, norm=norm)
        if any(1 in level["kernel"] for level in levels):
            raise ValueError("The twin has no thick-slice levels.")
        self.stem, widths = tuple(levels[0]["stride"]), [level["channels"] for level in levels]
        steps = [
            (tuple(level["stride"]), *pair) for level, pair in zip(levels[1:], itertools.pairwise(widths), strict=True)
        ]
        inputs = [math.prod(self.stem), *widths[1:]]
        self.first = nn.ModuleList(block(lv["kernel"], n, lv["channels"]) for lv, n in zip(levels, inputs, strict=True))
        self.second = nn.ModuleList(block(lv["kernel"], lv["channels"], lv["channels"]) for lv in levels)
        self.down = nn.ModuleList(nn.Conv3d(fine, coarse, by, by, bias=False) for by, fine, coarse in steps)
        self.up = nn.ModuleList(nn.ConvTranspose3d(coarse, fine, by, by) for by, fine, coarse in steps)
        self.decode = nn.ModuleList(block(lv["kernel"], lv["channels"], lv["channels"]) for lv in levels[:-1])
        self.head = nn.ConvTranspose3d(widths[0], classes, self.stem, self.stem)

    def load(self, weights: Sequence[np.ndarray]) -> None:
        """segtrial stores its named weights in the order of these attributes, with channels last."""
        transposed = {id(module.weight) for module in (*self.up, self.head)}
        for parameter, weight in zip(self.parameters(), map(torch.from_numpy, weights), strict=True):
            if parameter.ndim == 5 and id(parameter) in transposed:
                weight = weight.reshape(parameter.shape[0], *parameter.shape[2:], -1).permute(0, 4, 1, 2, 3)
            elif parameter.ndim == 5:
                weight = weight.reshape(*parameter.shape[2:], -1, parameter.shape[0]).permute(4, 3, 0, 1, 2)
            parameter.data.copy_(weight)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        sides = [side // step for side, step in zip(images.shape[2:], self.stem, strict=True)]
        blocks = images.reshape(len(images), *itertools.chain(*zip(sides, self.stem, strict=True)))
        x = blocks.permute(0, 1, 3, 5, 2, 4, 6).reshape(len(images), *sides, -1).permute(0, 4, 1, 2, 3)
        skips = []
        for level, (first, second) in enumerate(zip(self.first, self.second, strict=True)):
            x = first(self.down[level - 1](x) if level else x)
            x = x + second(x)
            skips.append(x)
        for level in reversed(range(len(self.up))):
            x = self.decode[level](self.up[level](x) + skips[level])
        return self.head(x)
