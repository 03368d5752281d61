"""Scans resampled once and kept as memory-mapped arrays, unnormalised so that any fold can reuse them."""

import functools
import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from segtrial.data.arrays import map_array
from segtrial.data.boxes import corners
from segtrial.data.facts import CaseFacts, ImageFacts, cached_mask, image_facts, read_again
from segtrial.data.formats.volume import MAX_VOXELS
from segtrial.data.geometry import Box
from segtrial.data.intensity import AIR_HU, Intensity, describe
from segtrial.data.labels import UNKNOWN_CLASS, LabelEncoding
from segtrial.data.partial import completed
from segtrial.data.resampling import Resampling
from segtrial.data.scans import Scan
from segtrial.errors import FileError
from segtrial.storage.records import Stored, atomic_write, digest, same_values
from segtrial.storage.workspace import Workspace
from segtrial.system.machine import Progress, map_scans
from segtrial.text import format_size

Point = tuple[int, int, int]
_POINTS = 128


class ImageEntry(Stored):
    VERSION = 2
    MIGRATIONS = {1: same_values}

    intensities: tuple[Intensity, ...]
    body: tuple[Point, ...]
    """A sample of voxels that are not background."""


class ClassesEntry(Stored):
    VERSION = 2
    MIGRATIONS = {1: lambda old: {"points": old["points"]}}

    points: dict[int, tuple[Point, ...]]
    """A sample of the voxels of each class that is present."""


@dataclass(frozen=True)
class PreparedCase:
    """Where a case lies in the cache. It holds no open file, so there may be any number of them."""

    facts: CaseFacts
    image_path: Path
    classes_path: Path | None
    box: Box = ()
    """The part of the scan that the methods below give, which must hold the whole mask. All of it if empty."""

    def image(self) -> np.ndarray:
        """Raw (x, y, z, channels) voxels on the model's grid, memory-mapped."""
        return map_array(self.image_path)[self.box]

    def classes(self) -> np.ndarray:
        """The (x, y, z) class map on the model's grid, memory-mapped. It may hold `UNKNOWN_CLASS`."""
        assert self.classes_path is not None
        return map_array(self.classes_path)[self.box]

    @property
    def has_unknown_voxels(self) -> bool:
        return self.facts.mask is not None and self.facts.mask.known_fraction < 1

    def estimated_classes(self, resampling: Resampling) -> np.ndarray:
        """The class map with an estimate in place of unknown voxels, for the structures' sizes and places."""
        if not self.has_unknown_voxels:
            return self.classes()
        return _estimated(self.classes(), model_spacing(self.facts.image, resampling))

    def image_entry(self) -> ImageEntry:
        """Read the scan's intensities and sample points. For a box, the intensities are still the whole scan's."""
        entry = ImageEntry.read(self.image_path.with_suffix(".json"))
        return _image_entry(self.image(), entry.intensities) if self.box else entry

    def classes_entry(self) -> ClassesEntry:
        assert self.classes_path is not None
        entry = ClassesEntry.read(self.classes_path.with_suffix(".json"))
        if not self.box:
            return entry
        first, _ = corners(self.box)
        points = {index: tuple(map(tuple, (found - first).tolist())) for index, found in entry.points.items()}
        return entry.model_copy(update={"points": points})


@dataclass(frozen=True)
class Cache:
    workspace: Workspace
    resampling: Resampling
    labels: LabelEncoding

    def locate(self, case: CaseFacts) -> PreparedCase:
        folder = self.workspace.cache / "prepared"
        image = digest(ImageEntry.VERSION, case.image.digest, self.resampling)
        values = [label.values for label in self.labels]
        classes = case.mask and digest(ClassesEntry.VERSION, image, case.mask.digest, values, *self.labels.overlaps)
        return PreparedCase(case, folder / f"{image}.npy", folder / f"{classes}.npy" if classes else None)

    def prepare(self, cases: Sequence[CaseFacts], progress: Progress | None = None) -> list[PreparedCase]:
        """Resample the cases that the cache lacks. If the process is killed, only the unfinished cases are lost."""
        located = [self.locate(case) for case in cases]
        missing = [
            case
            for case in located
            if not (_is_intact(case.image_path, ImageEntry) and _is_intact(case.classes_path, ClassesEntry))
        ]
        self._refuse_if_too_large(missing)
        map_scans(self._prepare, missing, progress)
        return located

    def _prepare(self, case: PreparedCase) -> None:
        if not _is_intact(case.image_path, ImageEntry):
            scan = read_again(case.facts)
            if image_facts(scan).digest != case.facts.image.digest:
                raise FileError(scan.source, "changed after it was checked. Run the command again.")
            voxels = resample_scan(scan, case.facts.image, self.resampling)
            _store(case.image_path, voxels, _image_entry(voxels, describe(voxels)))
        if case.classes_path and not _is_intact(case.classes_path, ClassesEntry):
            values, known = cached_mask(case.facts, self.workspace)
            classes = self.resampling.classes(self.labels.to_classes(values), case.facts.image.spacing, known)
            store_classes(case.classes_path, classes)

    def _refuse_if_too_large(self, cases: Sequence[PreparedCase]) -> None:
        needed = 0
        for case in cases:
            image = case.facts.image
            voxel_bytes = len(image.channels) * (2 if _is_ct(image, self.resampling) else 4) + bool(case.classes_path)
            needed += voxel_bytes * math.prod(_checked_shape(image, self.resampling, case.facts.case.images[0]))
        free = shutil.disk_usage(self.workspace.root).free
        if needed > free:
            raise FileError(
                self.workspace.root,
                f"has {free / 1e9:.2f} GB free, but the prepared scans need {needed / 1e9:.2f} GB. "
                "Free some space, give another --workspace, or set a coarser spacing.",
            )


def resample_scan(scan: Scan, facts: ImageFacts, resampling: Resampling) -> np.ndarray:
    """Raw (x, y, z, channels) voxels on the model's grid, the same for training and for prediction."""
    _checked_shape(facts, resampling, scan.source)
    if not _is_ct(facts, resampling):
        return resampling.image(scan.voxels, facts.spacing)
    # Scanners pad outside their field of view with -2048 or -3024, which is only more air.
    voxels = resampling.image(scan.voxels, facts.spacing, least=AIR_HU)
    return np.rint(voxels.clip(max=np.iinfo(np.int16).max)).astype(np.int16)


def store_classes(path: Path, classes: np.ndarray) -> None:
    """Write an (x, y, z) class map on a model's grid, as the `classes_path` of a `PreparedCase`."""
    _store(path, classes, _classes_entry(classes))


def model_spacing(facts: ImageFacts, resampling: Resampling) -> tuple[float, ...]:
    """A scan's true voxel size in mm on the model's grid."""
    sizes = zip(resampling.axes(facts.spacing), resampling.shape(facts.shape, facts.spacing), strict=True)
    return tuple(facts.spacing[axis] * facts.shape[axis] / size for axis, size in sizes)


def _estimated(classes: np.ndarray, spacing: Sequence[float]) -> np.ndarray:
    known = classes != UNKNOWN_CLASS
    return completed(classes * known, known, spacing)


def _checked_shape(facts: ImageFacts, resampling: Resampling, source: Path) -> tuple[int, ...]:
    shape = resampling.shape(facts.shape, facts.spacing)
    if math.prod(shape) * len(facts.channels) > MAX_VOXELS // 2:
        raise FileError(
            source,
            f"has voxels of {format_size(facts.spacing)} mm, so it would be {format_size(shape)} at the model's "
            f"{format_size(resampling.spacing)} mm, which is too large. "
            "Check the header's units, or set a coarser spacing.",
        )
    return shape


def _is_ct(facts: ImageFacts, resampling: Resampling) -> bool:
    return not resampling.keep_negative and all(channel.ct for channel in facts.channels)


def _classes_entry(classes: np.ndarray) -> ClassesEntry:
    where = np.argwhere((classes != 0) & (classes != UNKNOWN_CLASS))
    found = classes[tuple(where.T)]
    return ClassesEntry(
        points={index: _sample(where[found == index], _POINTS).tolist() for index in np.unique(found).tolist()}
    )


def _image_entry(voxels: np.ndarray, intensities: tuple[Intensity, ...]) -> ImageEntry:
    first = intensities[0]
    candidates = np.random.default_rng(0).integers(voxels.shape[:3], size=(20 * _POINTS, 3))
    inside = voxels[(*candidates.T, 0)] > first.low + 0.1 * (first.high - first.low)
    body = candidates[inside] if inside.any() else candidates
    return ImageEntry(intensities=intensities, body=body[:_POINTS].tolist())


def _sample(rows: np.ndarray, most: int) -> np.ndarray:
    return rows[np.random.default_rng(0).choice(len(rows), min(most, len(rows)), replace=False)]


def _is_intact(path: Path | None, kind: type[Stored]) -> bool:
    """Whether a cache entry exists and can be read. One that cannot is made again."""
    if path is None:
        return True
    try:
        map_array(path)
        status = path.with_suffix(".json").stat()
        _require_readable(kind, path.with_suffix(".json"), status.st_size, status.st_mtime_ns)
    except (FileNotFoundError, FileError, ValueError, EOFError):
        return False
    return True


@functools.lru_cache(maxsize=2**16)
def _require_readable(kind: type[Stored], path: Path, *version: int) -> None:
    """Read an entry once, though each task looks it up. `version` is only a cache key, so that a change is seen."""
    kind.read(path)


def _store(path: Path, array: np.ndarray, entry: Stored) -> None:
    with atomic_write(path) as file:
        np.save(file, array)
    entry.write(path.with_suffix(".json"))
