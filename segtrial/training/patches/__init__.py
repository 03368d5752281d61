"""Training patches: where they are drawn, and how they are augmented."""

from segtrial.training.patches.drawing import VIEWS, Group, Patches

__all__ = ["VIEWS", "Group", "Patches"]
