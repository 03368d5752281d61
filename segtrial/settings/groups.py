"""The groups of settings that describe a network, its patches, its scan windows, and how data is read."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field, create_model
from pydantic.fields import FieldInfo

from segtrial.settings.types import (
    CommaSeparated,
    Count,
    Fraction,
    Frozen,
    IgnoreValue,
    Location,
    Name,
    NameOf,
    Pattern,
    Positive,
    SettingsSection,
    Size,
)

UNET, RESNET = "unet", "resnet18"
AUTO = "auto"
"""In place of a method's or a network's name, it asks for the one that suits the data and the budget."""


class Level(Frozen):
    """One resolution of the U-Net."""

    channels: Annotated[int, Field(ge=1, le=1024)]
    """Feature channels."""
    stride: Size = (2, 2, 2)
    """The factor by which each axis shrinks on the way into this level."""
    kernel: Annotated[tuple[Literal[1, 3, 5], Literal[1, 3, 5], Literal[1, 3, 5]], CommaSeparated] = (3, 3, 3)
    """Convolution size."""


class Network(SettingsSection):
    """The network. `levels` and `norm` shape the U-Net, and mean nothing to any other."""

    name: Annotated[str, NameOf("network", also=(AUTO,))] = AUTO
    """`unet`, `resnet18` with its pretrained encoder, or a plug-in's network. `auto` chooses one of the first two."""
    weights: Location | None = None
    """A safetensors file with the pretrained weights of `resnet18`. They are downloaded once if empty."""
    levels: Annotated[tuple[Level, ...], Field(min_length=1, max_length=8)] | None = None
    """Levels from fine to coarse. Planned if empty."""
    norm: Literal["instance", "channel"] | None = None
    """`instance` normalises each channel over the window, `channel` each voxel. Planned if empty."""


class Augment(SettingsSection):
    """Random changes to training patches."""

    spatial_share: Fraction = 0.9
    """The fraction of patches that are rotated, scaled and bent."""
    rotation_degrees: float = Field(default=15, ge=0, le=180)
    """Largest rotation about each axis. Thick slices rotate in their plane only."""
    scale: float = Field(default=0.25, ge=0, le=0.5)
    """Largest relative change of size."""
    elastic: float = Field(default=0.03, ge=0, le=0.2)
    """How far patches are bent: the standard deviation of the displacement, as a fraction of the patch's side."""
    intensity: float = Field(default=1.6, ge=0, le=3)
    """Strength of noise, blur, brightness, contrast and gamma; half of it for unlabelled patches. 0 turns them off."""
    lesion_intensity: float = Field(default=0.5, ge=0, le=3)
    """The most that `intensity` may be if a label is a lesion and over 20 scans are labelled."""
    flips: Annotated[tuple[Literal["x", "y", "z"], ...], CommaSeparated] = ()
    """Axes to mirror. Leave out x if labels tell left from right."""


class Window(SettingsSection):
    """Scan windows for validation and prediction."""

    roi: Size | None = None
    """Window size in voxels. The training patch if empty."""
    overlap: float = Field(default=0.5, ge=0, le=0.9)
    """The fraction of a window that its neighbour covers too."""
    batch: int = Field(default=4, ge=1, le=1024)
    """Windows in one call of the network. Changes speed only."""
    flip_average: bool = False
    """Average over mirrored windows, on the axes that were trained with flips."""
    skip_air: bool = True
    """Skip windows that hold only air, and count them as background."""
    coarse_pass: bool = True
    """First run just enough windows to cover the scan, then run the others only where those found foreground."""
    half_precision: bool = False
    """Convolve in 16 bits on a CPU, if that is faster there. On a GPU, the U-Net does so anyway."""


def _as_change(field: FieldInfo) -> Any:
    """The field with None as its default, and without the sentence that says what it means when it is empty."""
    description = re.sub(r" [^.]* if empty\.$", "", field.description or "")
    return field.rebuild_annotation() | None, Field(default=None, description=description)


_OptionalWindow: Any = create_model(
    "_OptionalWindow", __base__=Frozen, **{name: _as_change(field) for name, field in Window.model_fields.items()}
)


class WindowChange(_OptionalWindow):
    """Changes to a model's own scan windows. What is empty stays as the model has it."""

    def on(self, window: Window) -> Window:
        return window.model_copy(update=self.model_dump(exclude_none=True))


class Sweep(SettingsSection):
    """The scan windows that `tune` tries."""

    rois: Annotated[tuple[Size, ...], Field(max_length=20)] = ()
    """Window sizes in voxels. If empty, from the model's own up to the whole scan."""
    overlaps: Annotated[
        tuple[Annotated[float, Field(ge=0, le=0.9)], ...], CommaSeparated, Field(min_length=1, max_length=10)
    ] = (
        0.0,
        0.25,
        0.5,
    )
    """Overlaps, each tried with every size."""
    batches: Annotated[tuple[Annotated[int, Field(ge=1, le=1024)], ...], CommaSeparated, Field(max_length=10)] = (
        1,
        4,
        16,
    )
    """Window batches, tried with the best size and overlap."""
    dice_tolerance: Fraction = 0.002
    """How far below the best Dice the recommended candidate may be."""
    cases: Count = 8
    """How many held-out cases each candidate is measured on."""
    memory_gb: Positive | None = None
    """A candidate that needs more memory than this is stopped. Four fifths of the free memory if empty."""


# `Settings` has these fields too.
SubjectPattern = Annotated[
    Pattern | None,
    Field(
        description="A regular expression that finds the subject in a case's name, as its first group. "
        "Detected if empty."
    ),
]
Segments = Annotated[
    tuple[Name, ...],
    CommaSeparated,
    Field(description="Which named segments of the masks to read, numbered from 1; `*` is all others. All if empty."),
]
IgnoreValueSetting = Annotated[
    IgnoreValue | None, Field(description="Mask voxels of this value are unknown: neither background nor any label.")
]
EmptySlices = Annotated[
    Literal["background", "unknown"] | None,
    Field(
        description="What a mask's slices are when nothing is drawn in them. If empty, they are background, and a "
        "mask that seems to be drawn on a few slices only is refused."
    ),
]
Organs = Annotated[
    Annotated[tuple[Count, ...], CommaSeparated] | None,
    Field(description="The mask values that are organs; all others are treated as lesions. Decided for you if empty."),
]
UseTestScans = Annotated[
    bool, Field(description="Also learn from the unlabelled scans of a test folder, such as imagesTs.")
]


class Reading(SettingsSection):
    """What the data's files leave open. Training takes these from its settings."""

    subject_pattern: SubjectPattern = None
    segments: Segments = ()
    ignore_value: IgnoreValueSetting = None
    empty_slices: EmptySlices = None
    organs: Organs = None
    use_test_scans: UseTestScans = False
