"""Training patches: where they are drawn, and how they are augmented."""

from segtrial.training.patches.drawing import Patches
from segtrial.training.patches.group import VIEWS, Group

__all__ = ["VIEWS", "Group", "Patches"]
