"""Read a DICOM series: its slices in the order of their positions, with their rescaling applied."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pydicom

from segtrial.data.formats.dicom_frames import Frame, frames_of, is_parallel, is_same_plane, pixels_of
from segtrial.data.formats.dicom_index import explained, files_of, read_header, require_complete, summary
from segtrial.data.formats.volume import LPS, NotOneVolume, Series, Volume, checked_shape, header_of, usable
from segtrial.data.geometry import Grid, body_scale
from segtrial.errors import FileError
from segtrial.text import first_few

_EVEN_STEPS, _ROUNDING_MM, _MOST_ROUNDING_STEPS = 0.1, 0.101, 0.35
"""How far a slice may lie from its place on an even grid. Positions are often rounded to 0.1 mm."""
_WIDEST_GAP_STEPS, _WIDEST_GAP_MM = 4, 10.0
_SEVERAL_AT_ONE_PLACE = (
    "has several slices at one position, as from echoes, phases or time points. Export each as a series."
)


def read(path: Path) -> Volume:
    require_complete(path)
    with explained(path):
        frames = _distinct_frames(path)
        usual = usual_plane(frames)
        stack, odd = ([frame for frame in frames if is_same_plane(frame, usual) == kind] for kind in (True, False))
        _require_one_stack(path, stack, odd)
        names = first_few([frame.file.name for frame in odd])
        warnings = [f"has slices of another size or direction, like localisers, which were left out: {names}."]
        return _read_stack(path, stack, warnings if odd else [])


def is_tilted(path: Path) -> bool:
    if not (frames := [frame for file in files_of(path) for frame in summary(file).ends if frame.position]):
        return False
    with explained(path):
        if not (usual := usual_plane(frames)).directions or not usual.spacing:
            return False
        to_pixels = np.linalg.inv(plane_affine(usual.directions, usual.spacing, usual.position)) @ LPS
        places = np.array([[*frame.position, 1] for frame in frames if is_same_plane(frame, usual)]) @ to_pixels.T
    return bool(np.ptp(places[:, :2], axis=0).max() > 0.5)


def usual_plane(frames: Sequence[Frame]) -> Frame:
    """A slice with the size and direction that most have."""
    counts = Counter((frame.shape, frame.directions, frame.spacing) for frame in frames)
    kinds = [frames[0]._replace(shape=a, directions=b, spacing=c) for (a, b, c), _ in counts.most_common(8)]
    best = max(kinds, key=lambda kind: sum(is_same_plane(frame, kind) for frame in frames))
    return next(frame for frame in frames if is_same_plane(frame, best))


def plane_affine(directions: Sequence[float], spacing: Sequence[float], position: Sequence[float]) -> np.ndarray:
    """Make the affine from a slice's column and row to RAS, with a step of 1 mm across it, from DICOM's values."""
    along_row, along_column = np.reshape(np.array(directions, float), (2, 3))
    affine = np.eye(4)
    steps = along_row * float(spacing[1]), along_column * float(spacing[0]), np.cross(along_row, along_column)
    affine[:3] = np.column_stack([*steps, np.array(position, float)])
    return usable(LPS @ affine)


def _distinct_frames(path: Path) -> list[Frame]:
    """All slices of the series. One that was copied twice counts once."""
    frames, parts, total = dict[tuple, Frame](), set(), 0
    for file in files_of(path):
        header = read_header(file)
        checked = frames_of(file, header)
        if len(checked) != int(header.get("NumberOfFrames") or 1):
            raise NotOneVolume(path, "has frames whose positions it does not state. Export it as a classic series.")
        parts.add(header.get("InConcatenationNumber"))
        total = max(total, header.get("InConcatenationTotalNumber") or 0, header.get("InConcatenationNumber") or 0)
        instance = str(header.get("SOPInstanceUID")), str(header.get("InstanceNumber"))
        frames |= {(instance, frame._replace(file=path)): frame for frame in checked}
    if len(parts) < total:
        raise FileError(path, f"has only {len(parts)} of the {total} files of its image. Copy the others.")
    return list(frames.values())


def _require_one_stack(path: Path, stack: Sequence[Frame], odd: Sequence[Frame]) -> None:
    """Refuse a series that goes on with other pixels, or whose acquisitions each cover the same stretch."""
    if not stack[0].directions or not all(frame.position for frame in stack):
        return
    normal = np.cross(stack[0].directions[:3], stack[0].directions[3:])
    heights = [normal @ frame.position for frame in stack]
    parallel = [normal @ frame.position for frame in odd if frame.position and is_parallel(frame, stack[0])]
    if sum(not min(heights) <= height <= max(heights) for height in parallel) > 1:
        raise NotOneVolume(
            path, "changes the size of its slices or pixels along the way. Export each part as a series."
        )
    by_acquisition = defaultdict(list)
    for frame, height in zip(stack, heights, strict=True):
        by_acquisition[frame.acquisition].append(height)
    # MRI often acquires every other slice at a time, and those belong together.
    touching = (1 + _EVEN_STEPS) * stack[0].thickness
    whole = sorted(
        (min(own), max(own)) for own in by_acquisition.values() if own[1:] and np.diff(sorted(own)).max() <= touching
    )
    if any(after[0] < before[1] - touching for before, after in itertools.pairwise(whole)):
        raise NotOneVolume(path, _SEVERAL_AT_ONE_PLACE)


def _read_stack(path: Path, frames: list[Frame], warnings: list[str]) -> Volume:
    first = frames[0]
    if not first.spacing or not first.directions or not all(frame.position for frame in frames):
        raise NotOneVolume(
            path, "states no voxel size or orientation. Export it with PixelSpacing and its orientation."
        )
    affine = plane_affine(first.directions, first.spacing, first.position)
    positions = np.array([frame.position for frame in frames]) @ LPS[:3, :3]
    order = np.argsort(positions @ affine[:3, 2])
    frames, positions = [frames[index] for index in order], positions[order]
    places = _places(positions @ affine[:3, 2], first.spacing, path, warnings)
    # With a tilted gantry, the step from slice to slice is not square to the slices.
    step = (positions[-1] - positions[0]) / places[-1] if places[-1] else affine[:3, 2] * first.thickness
    affine[:3, 2], affine[:3, 3] = step, positions[0]
    if np.abs(np.linalg.solve(affine[:3, :3], (positions - positions[0]).T)[:2]).max() > 0.5:
        raise NotOneVolume(path, "has slices that are shifted against each other. Export one stack as a series.")
    checked_shape((*first.shape, len(frames)), path)
    shape = checked_shape((*first.shape, round(places[-1]) + 1), path)
    own, grid = summary(first.file), Grid(shape[:3], affine)
    files, numbers = zip(*((frame.file, frame.number) for frame in frames), strict=True)
    series = Series(own.uid, own.frames_of_reference[0], files, numbers, positions)
    voxels = _voxels(frames, places, shape)
    return Volume(path, voxels, grid, header_of(grid), tuple(warnings), series=series, modality=own.modality)


def _places(heights: np.ndarray, pixel_mm: Sequence[float], path: Path, warnings: list[str]) -> np.ndarray:
    """Where sorted slices lie on an even grid, in steps from the first. `heights` are in millimetres."""
    gaps, heights = np.diff(heights), heights - heights[0]
    if not len(gaps):
        return np.zeros(1)
    if gaps.min() < 0.02 * min(pixel_mm):
        raise NotOneVolume(path, _SEVERAL_AT_ONE_PLACE)
    even = np.arange(len(heights), dtype=float)
    if np.abs(heights / gaps.mean() - even).max() <= np.clip(
        _ROUNDING_MM / gaps.mean(), _EVEN_STEPS, _MOST_ROUNDING_STEPS
    ):
        return even
    usual, widest = np.sort(gaps)[(len(gaps) - 1) // 2], gaps.max()
    found = f"has gaps or uneven spacing: its slices are {gaps.min():.3g} to {widest:.3g} mm apart"
    if widest > max(_WIDEST_GAP_STEPS * usual, _WIDEST_GAP_MM * body_scale([*pixel_mm, usual])):
        raise NotOneVolume(path, f"{found}, which is too far to fill in. Copy the missing slices.")
    if gaps.mean() > _WIDEST_GAP_STEPS * usual:
        raise NotOneVolume(path, _SEVERAL_AT_ONE_PLACE)
    warnings.append(f"{found}. It was interpolated to every {usual:.3g} mm. Check that no slice is missing.")
    return heights / heights[-1] * round(heights[-1] / usual)


def _voxels(frames: Sequence[Frame], places: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Read the slices as (columns, rows, slices, 1), and interpolate them from `places` to an even grid."""
    opened = functools.lru_cache(1)(functools.partial(pydicom.dcmread, force=True))

    @functools.lru_cache(2)
    def pixels(index: int) -> np.ndarray:
        with explained(file := frames[index].file):
            return pixels_of(opened(file), frames[index])

    voxels = np.empty(shape, np.float32, "F")
    for index, source in enumerate(np.interp(np.arange(shape[2]), places, np.arange(len(frames))).round(3)):
        lower, weight = int(source), source % 1
        voxels[:, :, index, 0] = (1 - weight) * pixels(lower) + weight * pixels(lower + 1) if weight else pixels(lower)
    return voxels
