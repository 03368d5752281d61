"""A network as a model stores it. This module needs no TensorFlow."""

from collections.abc import Sequence
from typing import Any, Literal

from segtrial.settings import UNET, Level
from segtrial.settings.types import Frozen, Size

NORM_EPSILON, LEAK = 1e-5, 0.01
"""What the U-Net's norms add to the variance, and the slope of its activation below zero."""


class NetworkSpec(Frozen):
    name: str = UNET
    multiple: Size
    """What the sides of a patch or window must be multiples of."""
    levels: tuple[Level, ...] = ()
    """The U-Net's, as is `norm`."""
    norm: Literal["instance", "channel"] | None = None
    layers: dict[str, Any] | None = None
    """Keras's description of a plug-in's network, if that has only built-in layers. It then needs no plug-in."""
    sample_logits: tuple[float, ...] = ()
    """What a trained network that needs its plug-in gives for a fixed image, so that changed code is noticed."""

    @property
    def needs_plugin(self) -> bool:
        return self.name != UNET and not self.layers


def axis_order(levels: Sequence[Level]) -> tuple[int, ...]:
    """The U-Net's own. The slice axis goes first, where a kernel of size 1 makes the convolution a 2D one."""
    return tuple(sorted(range(3), key=lambda axis: (levels[0].kernel[axis], axis)))
