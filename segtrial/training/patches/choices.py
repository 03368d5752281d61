"""All that is random about a step's patches, decided before any voxel is read."""

from dataclasses import dataclass

import numpy as np

from segtrial.data.cache import PreparedCase
from segtrial.data.geometry import Box
from segtrial.data.labels import UNKNOWN_CLASS
from segtrial.training.patches.augment import IntensityChange

_KNOWN_POINTS = 512


class PatchSource:
    """A prepared case with the places at which patches are drawn."""

    def __init__(self, case: PreparedCase) -> None:
        self.case, self.shape, self.dtype = case, np.array(case.image().shape[:3]), case.image().dtype
        entry = case.image_entry()
        self.intensities = entry.intensities
        self.body = np.array(entry.body)
        points = case.classes_entry().points if case.classes_path else {}
        self.structures = [np.array(found) for found in points.values()]
        self.known = _known_points(case.classes()) if case.has_unknown_voxels else None


@dataclass(frozen=True)
class PatchPlacement:
    start: np.ndarray
    """The first voxel of the unwarped patch."""
    control: np.ndarray | None
    """The warp, as `augment.draw_control_points` gives it."""
    mirrored: tuple[int, ...]


@dataclass(frozen=True)
class MaskCrop:
    """The classes to teach for a patch."""

    classes: np.ndarray
    """(x, y, z), for the whole scan or a part of it."""
    start: np.ndarray
    """The unwarped patch's first voxel in `classes`."""
    outside: int


@dataclass(frozen=True)
class PatchSpec:
    """One patch."""

    source: PatchSource
    place: PatchPlacement
    change: IntensityChange | None
    mask: MaskCrop | None = None
    reach: Box | None = None
    """The part of the unwarped patch that may hold foreground, if that is known of an unlabelled one."""


@dataclass(frozen=True)
class GroupSpec:
    """One group. `draws` and `undrawn` are as in `Group`."""

    labelled: list[PatchSpec]
    unlabelled: list[PatchSpec]
    draws: np.ndarray
    undrawn: np.ndarray


def _known_points(classes: np.ndarray) -> np.ndarray | None:
    """An (n, 3) sample of the known voxels of an (x, y, z) class map, or None if it has none."""
    known = np.flatnonzero(classes != UNKNOWN_CLASS)
    if not len(known):
        return None
    return np.transpose(np.unravel_index(np.random.default_rng(0).choice(known, _KNOWN_POINTS), classes.shape))
