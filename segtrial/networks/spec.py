"""A network as a model stores it. This module needs no TensorFlow."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from segtrial.plugins.catalogue import BUILT_IN
from segtrial.settings import RESNET, UNET, Level
from segtrial.settings.types import Frozen, Size

NORM_EPSILON, LEAK = 1e-5, 0.01
"""What the U-Net's norms add to the variance, and the slope of its activation below zero."""
BATCH_NORM_EPSILON = 1e-5
"""The same for the pretrained encoder's norms."""


@dataclass(frozen=True)
class Abilities:
    """What a kind of network can do. The defaults are all that may be assumed of a plug-in's."""

    planned_levels: bool = False
    """It takes its levels and its norm from the plan, so its cost and its memory can be estimated."""
    half_precision: bool = False
    """It trains and predicts in 16 bits."""
    any_window: bool = False
    """It takes windows of any multiple, and has an ONNX graph that does too."""
    class_weights: tuple[str, ...] = ()
    """The weights that have entries for each class, with the class varying fastest."""
    pretrained: bool = False
    """Its encoder starts from pretrained weights, and sees one slice at a time."""


_ABILITIES = {
    UNET: Abilities(
        planned_levels=True, half_precision=True, any_window=True, class_weights=("head/kernel", "head/bias")
    ),
    RESNET: Abilities(
        half_precision=True, any_window=True, class_weights=("head/kernel", "head/bias"), pretrained=True
    ),
}


def abilities_of(network_name: str) -> Abilities:
    return _ABILITIES.get(network_name, Abilities())


class Pretrained(Frozen):
    """The weights from which an encoder started."""

    source: str
    """A URL or a file."""
    sha256: str
    licence: str | None
    """None if the file is not one that segtrial knows."""


class NetworkSpec(Frozen):
    name: str = UNET
    multiple: Size
    """What the sides of a patch or window must be multiples of."""
    levels: tuple[Level, ...] = ()
    """Only the U-Net has `levels` and `norm`."""
    norm: Literal["instance", "channel"] | None = None
    layers: dict[str, Any] | None = None
    """Keras's description of a plug-in's network, if that has only built-in layers. It then needs no plug-in."""
    sample_logits: tuple[float, ...] = ()
    """What a trained network that needs its plug-in gives for a fixed image, so that changed code is noticed."""
    pretrained: Pretrained | None = None

    @property
    def abilities(self) -> Abilities:
        return abilities_of(self.name)

    @property
    def needs_plugin(self) -> bool:
        return self.name not in BUILT_IN["network"] and not self.layers


def axis_order(levels: Sequence[Level]) -> tuple[int, ...]:
    """Return the U-Net's internal axis order. The slice axis is first, so that a kernel of 1 there is 2D."""
    return tuple(sorted(range(3), key=lambda axis: (levels[0].kernel[axis], axis)))


def slices_first(spec: NetworkSpec) -> tuple[int, ...]:
    """Return the internal axis order of a network that sees one slice at a time. That axis has a multiple of 1."""
    return tuple(sorted(range(3), key=lambda axis: (spec.multiple[axis], axis)))
