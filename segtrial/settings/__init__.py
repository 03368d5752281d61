"""The typed settings and their defaults. Sizes and spacings are in (x, y, z) order: right, front, head."""

from segtrial.settings.commands import (
    Cluster,
    Code,
    Comparison,
    DefaultMethod,
    MaskFormat,
    Registration,
    Retraining,
    SettingsFile,
    Slurm,
)
from segtrial.settings.groups import AUTO, RESNET, UNET, Augment, Level, Network, Reading, Sweep, Window, WindowChange
from segtrial.settings.run import BASELINE, FOLDS, MAX_CLASSES, Settings

__all__ = [
    "AUTO",
    "BASELINE",
    "FOLDS",
    "MAX_CLASSES",
    "RESNET",
    "UNET",
    "Augment",
    "Cluster",
    "Code",
    "Comparison",
    "DefaultMethod",
    "Level",
    "MaskFormat",
    "Network",
    "Reading",
    "Registration",
    "Retraining",
    "Settings",
    "SettingsFile",
    "Slurm",
    "Sweep",
    "Window",
    "WindowChange",
]  # fmt: skip
