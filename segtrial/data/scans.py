"""Images and masks as the rest of segtrial sees them: in RAS order, finite, and on one grid."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np

from segtrial.data.canvas import Canvas
from segtrial.data.findings import Finding
from segtrial.data.formats import read_volume
from segtrial.data.formats.volume import Volume
from segtrial.data.geometry import Grid, bounding_box, turn, turn_back
from segtrial.data.layers import top
from segtrial.data.regridding import channel_onto, mask_onto, nearest
from segtrial.errors import FileError
from segtrial.settings import MAX_CLASSES

ROUNDING_TOLERANCE = 0.1
_VALUES_OF_A_MASK = 12
LIKE_A_MASK = "is read as a channel, but looks like a mask."


@dataclass(frozen=True)
class Scan:
    """Voxels in RAS order: (x, y, z, channels) for an image, (x, y, z) integers for a mask.

    An image is float32, or a view of the 8 or 16 bit integers that its one file holds.
    """

    source: Path
    voxels: np.ndarray
    grid: Grid
    header: nib.Nifti1Header
    orientation: np.ndarray
    warnings: tuple[Finding, ...]
    canvas: Canvas
    unknown: np.ndarray | None = None
    """(x, y, z) booleans for a mask that was read with values to ignore. Its voxels are 0 there."""
    modalities: tuple[str, ...] = ()
    """For each channel of an image, what DICOM says it is. Empty text for other formats."""

    def as_stored(self, voxels: np.ndarray) -> np.ndarray:
        """An (x, y, z, ...) array on this scan's grid, in the axis order of the scan's file."""
        return turn_back(voxels, self.orientation)


def voxel_hash(voxels: np.ndarray) -> str:
    """A hash of an image or mask that does not depend on the file's format, numeric type or axis order."""
    content = hashlib.sha256(repr(voxels.shape).encode())
    dtype = np.float32 if voxels.ndim == 4 else voxels.dtype
    for index in np.ndindex(voxels.T.shape[:-2]):
        content.update(np.ascontiguousarray(voxels.T[index], dtype).data)
    return content.hexdigest()[:20]


def read_image(paths: Sequence[Path], is_preferred: Callable[[Canvas], bool] | None = None) -> Scan:
    """One case's image, from one file or from a file for each channel.

    If the channels have different grids, the image gets the first that `is_preferred`, or else the finest.
    """
    return as_image([read_volume(path) for path in paths], is_preferred)


def as_image(files: Sequence[Volume], is_preferred: Callable[[Canvas], bool] | None = None) -> Scan:
    first = _with_the_grid(files, is_preferred)
    canvas, warnings = (
        canvas_of(first),
        [Finding(file=str(f.source), message=text) for f in files for text in f.warnings],
    )
    grid, orientation = canvas.grid, canvas.orientation
    channels = [(file.source, channel) for file in files for channel in _channels_on(canvas, file, warnings)]
    stored = first.voxels.dtype
    as_stored = len(files) == 1 and stored.kind in "iu" and stored.itemsize <= 2 and stored.isnative
    # Fortran order is NIfTI's own, so that the usual axial file is copied without a transpose.
    voxels = turn(first.voxels, orientation) if as_stored else np.empty((*grid.shape, len(channels)), np.float32, "F")
    varied = False
    for index, (source, channel) in enumerate(channels):
        if not as_stored:
            with np.errstate(over="ignore"):
                voxels[..., index] = channel
        if channel.dtype.kind == "f":
            warnings += _fill_not_finite(voxels[..., index], source)
        if any((plane != voxels[0, 0, 0, index]).any() for plane in voxels[..., index].T):
            varied = True
            if len(files) > 1 and len(np.unique(channel[::3, ::3])) <= _VALUES_OF_A_MASK:
                warnings.append(Finding(file=str(source), message=LIKE_A_MASK))
        else:
            warnings.append(Finding(file=str(source), message=f"channel {index} is constant. Check the export."))
    if not varied:
        raise FileError(first.source, "has one value throughout, so there is nothing to segment. Export it again.")
    modalities = tuple(file.modality for file in files for _ in range(file.voxels.shape[3]))
    return Scan(first.source, voxels, grid, first.header, orientation, tuple(warnings), canvas, modalities=modalities)


def read_mask(path: Path, like: Scan | Canvas | None = None, ignored: Sequence[int] = ()) -> Scan:
    """Read a mask of whole numbers. If `like` is given, the mask is brought onto that grid."""
    file = read_volume(path)
    if file.voxels.shape[3] != 1:
        raise FileError(
            path,
            f"has {file.voxels.shape[3]} channels. Save a mask as one volume with a number for each label.",
        )
    canvas = like.canvas if isinstance(like, Scan) else like or canvas_of(file)
    stored, unknown = file.voxels[..., 0], None
    # A mask with nothing in it needs no place.
    is_blank = not canvas.is_strict and not canvas.fit(file.grids) and not stored.any()
    grid, placing = (file.grid, "") if is_blank else canvas.locate_mask(file)
    if ignored:
        own = np.isin(np.rint(stored) if stored.dtype.kind == "f" else stored, ignored)
        stored, unknown = np.where(own, 0, stored), _unknown_on(canvas, own, grid)
    drawn = bounding_box(stored) or (slice(0, 1),) * 3
    values, notes = _whole_numbers(stored[drawn], path)
    box, part = mask_onto(canvas, values, grid.cropped(drawn), path)
    voxels = np.zeros(canvas.grid.shape, values.dtype, order="F")
    voxels[box] = part
    warnings = tuple(Finding(file=str(path), message=text) for text in (*file.warnings, *notes, placing) if text)
    orientation = grid.orientation(like=canvas.grid)
    return Scan(path, voxels, canvas.grid, file.header, orientation, warnings, canvas, unknown)


def canvas_of(file: Volume) -> Canvas:
    orientation = file.grid.orientation()
    grid, *others = (each.turned(orientation) for each in file.grids)
    return Canvas(file.source, grid, tuple(others), file.series, orientation, file.is_placeholder)


def value_counts(mask: np.ndarray) -> dict[int, int]:
    """The number of voxels that have each non-zero value in a mask, which may have layers."""
    inside = mask[bounding_box(top(mask)) or (slice(0, 0),)].T
    values, counts = np.unique(inside[inside != 0], return_counts=True)
    return dict(zip(values.tolist(), counts.tolist(), strict=True))


def _with_the_grid(files: Sequence[Volume], is_preferred: Callable[[Canvas], bool] | None) -> Volume:
    if all(map(canvas_of(files[0]).is_grid_of, files[1:])):
        return files[0]
    placed = [file for file in files if not file.is_placeholder] or files
    preferred = [file for file in placed if is_preferred and is_preferred(canvas_of(file))]
    # Rounded, so that the first of channels with about the same voxels is taken.
    return min(preferred or placed, key=lambda file: round(math.log(math.prod(file.grid.spacing)), 1))


def _channels_on(canvas: Canvas, file: Volume, warnings: list[Finding]) -> Iterator[np.ndarray]:
    """A file's channels as (x, y, z) arrays on the scan's grid."""
    grids = file.grids
    if not canvas.is_grid_of(file):
        grid, note = canvas.locate(file)
        grids = (grid,)
        warnings.append(Finding(file=str(file.source), message=note))
    for channel in np.moveaxis(file.voxels, -1, 0):
        if (found := canvas.fit(grids)) and channel.size == math.prod(canvas.grid.shape):
            yield turn(channel, found[0])
        else:
            warnings += _fill_not_finite(finite := channel.astype(np.float32), file.source)
            yield channel_onto(canvas, finite, grids[0], file.source)


def _unknown_on(canvas: Canvas, unknown: np.ndarray, grid: Grid) -> np.ndarray:
    if not (found := canvas.fit([grid])):
        return nearest(unknown, grid, canvas.grid)
    placed = np.zeros(canvas.grid.shape, bool, order="F")
    placed[found[1]] = turn(unknown, found[0])
    return placed


def _fill_not_finite(channel: np.ndarray, source: Path) -> list[Finding]:
    finite = np.isfinite(channel)
    count = channel.size - np.count_nonzero(finite)
    if not count:
        return []
    if count == channel.size:
        raise FileError(source, "holds only NaN or infinite voxels. Export it again.")
    channel[~finite] = channel.min(where=finite, initial=np.inf)
    message = f"has {count:,} NaN or infinite voxels, which were filled with its background (lowest) value."
    return [Finding(file=str(source), message=message)]


def _whole_numbers(values: np.ndarray, path: Path) -> tuple[np.ndarray, list[str]]:
    notes = []
    remedy = "Resample masks by nearest neighbour, and check that image and label are not swapped."
    if values.dtype.kind == "f":
        if count := np.count_nonzero(~np.isfinite(values)):
            notes.append(f"has {count:,} NaN or infinite voxels, which were taken as background.")
            values = np.nan_to_num(values, nan=0, posinf=0, neginf=0)
        rounded = np.rint(values)
        error = np.abs(values - rounded)
        if (worst := error.max()) > ROUNDING_TOLERANCE:
            example = values[error == worst][0]
            raise FileError(path, f"holds values like {example:.4g}, so it was interpolated or is not a mask. {remedy}")
        if worst > 0:
            notes.append(f"holds values up to {worst:.2g} from whole numbers, which were rounded.")
        values = rounded
    found = list(value_counts(values))
    if len(found) >= MAX_CLASSES:
        raise FileError(path, f"holds {len(found):,} values besides 0; the limit is {MAX_CLASSES - 1}. {remedy}")
    if found and (found[0] < 0 or found[-1] >= 2**32):
        raise FileError(
            path,
            f"holds values from {found[0]:g} to {found[-1]:g}. Number labels from 1, background as 0, and give the "
            f"value of unknown voxels as ignore_value. {remedy}",
        )
    return values.astype(np.min_scalar_type(int(max(found, default=0)))), notes
