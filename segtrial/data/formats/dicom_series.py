"""Read a DICOM series: its slices in the order of their positions, with their rescaling applied."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pydicom
import SimpleITK as sitk

from segtrial.data.formats import itk
from segtrial.data.formats.dicom_index import explained, files_of, read_header, summary
from segtrial.data.formats.volume import LPS, Series, Volume, checked_shape, header_of, usable
from segtrial.data.geometry import Grid
from segtrial.errors import FileError
from segtrial.text import first_few

_EVEN = 0.1
"""How far a slice may lie from its place on an even grid, in steps. Positions are often rounded to 0.1 mm."""
_WIDEST_GAP_STEPS, _WIDEST_GAP_MM = 4, 10.0


def read(path: Path) -> Volume:
    files = files_of(path)
    with explained(path):
        # A slice that was copied twice counts once.
        unique = {(_identity(header), _plane(header)): (file, header) for file, header in _headers(files)}
        headers = dict(unique.values())
        if "PerFrameFunctionalGroupsSequence" in headers.get(files[0], ()):
            return _read_frames(path, files[0], headers[files[0]])
        usual = Counter(map(_plane, headers.values())).most_common(1)[0][0]
        odd = [file.name for file, header in headers.items() if _plane(header) != usual]
        warnings = [f"has slices of another size or direction, like localisers, which were left out: {first_few(odd)}."]
        stack = {file: header for file, header in headers.items() if _plane(header) == usual}
        return _read_stack(path, stack, warnings if odd else [])


def plane_affine(directions: Sequence[float], spacing: Sequence[float], position: Sequence[float]) -> np.ndarray:
    """Make the affine from a slice's column and row to RAS, with a step of 1 mm across it, from DICOM's values."""
    along_row, along_column = np.reshape(np.array(directions, float), (2, 3))
    affine = np.eye(4)
    steps = along_row * float(spacing[1]), along_column * float(spacing[0]), np.cross(along_row, along_column)
    affine[:3] = np.column_stack([*steps, np.array(position, float)])
    return usable(LPS @ affine)


def _headers(files: Sequence[Path]) -> list[tuple[Path, pydicom.Dataset]]:
    return [(file, read_header(file)) for file in files]


def _identity(header: pydicom.Dataset) -> tuple[str, ...]:
    return tuple(str(header.get(tag)) for tag in ("SOPInstanceUID", "InstanceNumber", "ImagePositionPatient"))


def _plane(header: pydicom.Dataset) -> tuple[float, ...]:
    stated = [*(header.get("ImageOrientationPatient") or ()), *(header.get("PixelSpacing") or ())]
    return (header.Columns, header.Rows, *np.round(np.array(stated, float), 2).tolist())


def _read_stack(path: Path, headers: dict[Path, pydicom.Dataset], warnings: list[str]) -> Volume:
    first = next(iter(headers.values()))
    if not first.get("PixelSpacing") or not first.get("ImageOrientationPatient"):
        raise FileError(path, "states no voxel size or orientation. Export it with PixelSpacing and its orientation.")
    affine = plane_affine(first.ImageOrientationPatient, first.PixelSpacing, first.ImagePositionPatient)
    positions = np.array([header.ImagePositionPatient for header in headers.values()], float) @ LPS[:3, :3]
    order = np.argsort(positions @ affine[:3, 2])
    listed = list(headers)
    files, positions = [listed[index] for index in order], positions[order]
    places = _places(positions @ affine[:3, 2], path, warnings)
    # With a tilted gantry, the step from slice to slice is not square to the slices.
    step = (positions[-1] - positions[0]) / places[-1] if places[-1] else affine[:3, 2] * _thickness(first)
    affine[:3, 2], affine[:3, 3] = step, positions[0]
    if np.abs(np.linalg.solve(affine[:3, :3], (positions - positions[0]).T)[:2]).max() > 0.5:
        raise FileError(path, "has slices that are shifted against each other. Export one stack as a series.")
    checked_shape((first.Columns, first.Rows, len(files)), path)
    shape = checked_shape((first.Columns, first.Rows, round(places[-1]) + 1), path)
    own, grid = summary(files[0]), Grid(shape[:3], affine)
    series = Series(own.uid, own.frames_of_reference[0], tuple(files), positions)
    return Volume(path, _voxels(files, places, shape), grid, header_of(grid), tuple(warnings), series=series)


def _thickness(header: pydicom.Dataset) -> float:
    return abs(float(header.get("SpacingBetweenSlices") or header.get("SliceThickness") or 1))


def _places(heights: np.ndarray, path: Path, warnings: list[str]) -> np.ndarray:
    """Where sorted slices lie on an even grid, in steps from the first. `heights` are in millimetres."""
    gaps, heights = np.diff(heights), heights - heights[0]
    if not len(gaps):
        return np.zeros(1)
    if gaps.min() < 0.01:
        raise FileError(
            path,
            "has several slices at one position, as from echoes, phases or time points. Export each as a series.",
        )
    even = np.arange(len(heights), dtype=float)
    if np.abs(heights / gaps.mean() - even).max() <= _EVEN:
        return even
    usual, widest = np.sort(gaps)[(len(gaps) - 1) // 2], gaps.max()
    found = f"has gaps or uneven spacing: its slices are {gaps.min():.3g} to {widest:.3g} mm apart"
    if widest > max(_WIDEST_GAP_STEPS * usual, _WIDEST_GAP_MM):
        raise FileError(path, f"{found}, which is too far to fill in. Copy the missing slices.")
    warnings.append(f"{found}. It was interpolated to every {usual:.3g} mm. Check that no slice is missing.")
    return heights / heights[-1] * round(heights[-1] / usual)


def _voxels(files: Sequence[Path], places: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Read the slices as (columns, rows, slices, 1), and interpolate them from `places` to an even grid."""
    voxels, loaded = np.empty(shape, np.float32, "F"), dict[int, np.ndarray]()
    for index, source in enumerate(np.interp(np.arange(shape[2]), places, np.arange(len(files))).round(3)):
        lower, weight = int(source), source % 1
        needed = (lower, lower + 1) if weight else (lower,)
        loaded = {each: loaded[each] if each in loaded else _pixels(files[each]) for each in needed}
        voxels[:, :, index, 0] = (1 - weight) * loaded[lower] + weight * loaded[needed[-1]]
    return voxels


def _pixels(file: Path) -> np.ndarray:
    """Read one slice as (columns, rows). Each is read alone, because each may have a rescaling of its own."""
    with itk.explained(file):
        return sitk.GetArrayFromImage(sitk.ReadImage(str(file), sitk.sitkFloat32, "GDCMImageIO"))[0].T


def _read_frames(path: Path, file: Path, header: pydicom.Dataset) -> Volume:
    """Read an enhanced CT or MR image, which has all its slices in one file."""
    import highdicom

    checked_shape((header.Columns, header.Rows, int(header.NumberOfFrames)), path)
    image = highdicom.imread(file)
    if image.get_volume_geometry() is None:
        raise FileError(path, "has frames that are not one evenly spaced stack. Export each stack as a series.")
    volume = image.get_volume(dtype=np.float32).permute_spatial_axes([2, 1, 0])
    grid = Grid(volume.spatial_shape, LPS @ volume.affine)
    positions = grid.affine[:3, 3] + np.outer(np.arange(grid.shape[2]), grid.affine[:3, 2])
    own = summary(file)
    series = Series(own.uid, own.frames_of_reference[0], (file,), positions)
    return Volume(path, volume.array[..., None], grid, header_of(grid), (), series=series)
