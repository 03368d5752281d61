"""The built-in training methods, one a file. Importing this package adds them and their losses to the catalogue."""

from typing import cast

from segtrial.plugins.catalogue import Method, find
from segtrial.training.methods import copy_paste, mean_teacher, mixmatch, self_training, supervised

__all__ = ["copy_paste", "find_method", "mean_teacher", "mixmatch", "self_training", "supervised"]


def find_method(name: str) -> Method:
    return cast(Method, find("method", name))
