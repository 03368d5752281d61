"""Your own methods, losses and networks. docs/extending.md explains them.

    from segtrial import extend

    @extend.method("entropy", unlabelled=True)
    def losses(context, group):
        return {**context.supervised_losses(context.student(group.images), group), "entropy": ...}

Importing this module imports TensorFlow, with the settings that segtrial needs. So import it before Keras.
"""

from segtrial.networks.conv3d import Conv3D
from segtrial.plugins.catalogue import loss, method, network
from segtrial.plugins.loading import load
from segtrial.training.losses import on_augmented, pseudo_labels_from, segmentation_losses, squared_error
from segtrial.training.methods.context import Context
from segtrial.training.patches.group import Group

__all__ = [
    "Context", "Conv3D", "Group", "load", "loss", "method", "network", "on_augmented", "pseudo_labels_from",
    "segmentation_losses", "squared_error",
]  # fmt: skip
