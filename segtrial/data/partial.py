"""Partial masks: voxels that are unknown, and labels that nobody drew in a scan."""

import itertools
import re
from collections.abc import Mapping, Sequence

import numpy as np
from scipy import ndimage

from segtrial.data.boxes import grown
from segtrial.data.cases import Case, Dataset, name_key
from segtrial.data.components import gap_mm
from segtrial.data.findings import Finding
from segtrial.data.geometry import bounding_box, slice_areas
from segtrial.data.layers import mapped
from segtrial.data.resampling import slice_order
from segtrial.errors import FileError
from segtrial.settings import Reading
from segtrial.text import first_few

IGNORE = "ignore"
"""nnU-Net's name for the value of unknown voxels."""
_FLAT = 8
"""No structure that is this many slices wide lies in one slice."""
_FLAT_IF_REPEATED = 4
"""Nor do several that lie above each other, and are this many slices wide."""
_ABRUPT, _MOSTLY = 2, 0.8


def with_unknowns(dataset: Dataset, reading: Reading, named: Mapping[str, Sequence[int]]) -> Dataset:
    """Record in each case what its mask leaves unknown. `named` gives more label names that a case list may use."""
    declared = dataset.label_names or {}
    ignored = {value for value, name in declared.items() if name_key(name) == IGNORE}
    if reading.ignore_value is not None:
        ignored.add(reading.ignore_value)
    names = {value: name for value, name in declared.items() if value not in ignored}
    values = {name_key(name): own for name, own in named.items()} | {name_key(n): (v,) for v, n in names.items()}
    values |= {name_key(region.name): region.values for region in dataset.regions}
    unknowns = {"ignored": tuple(sorted(ignored)), "empty_slices_unknown": reading.empty_slices == "unknown"}
    cases, errors = [], list(dataset.errors)
    for case in dataset.cases:
        try:
            cases.append(case.model_copy(update=unknowns | {"drawn": _drawn(case, values, dataset)}))
        except FileError as error:
            errors.append(Finding.of(error))
    notes = [f"Voxels of the value {value} are unknown." for value in sorted(ignored)]
    changes = {"cases": tuple(cases), "errors": tuple(errors), "notes": (*dataset.notes, *notes)}
    return dataset.model_copy(update=changes | {"label_names": names or None, "empty_slices": reading.empty_slices})


def _drawn(case: Case, values: Mapping[str, Sequence[int]], dataset: Dataset) -> tuple[int, ...] | None:
    """The mask values that the case's cell in the column `drawn` names."""
    text = name_key(case.drawn_as_listed)
    if text in ("", "all") or not case.label:
        return None
    found: set[int] = set()
    for part in [text] if text in values else filter(None, map(str.strip, re.split(r"[;,|+/&]", text))):
        words = [part] if part in values else re.sub(r"\blabel\b|\.0+\b|^'", "", part).split()
        for word in words:
            if word not in values and not word.isdecimal():
                choices = (
                    f"among {first_few(list(values), 10)}, or numbers" if values else "as the numbers in the masks"
                )
                raise FileError(
                    dataset.source,
                    f"says that '{part}' is drawn in {case.name}, which is no label. Give labels {choices}, with "
                    "semicolons between them.",
                )
            found.update(values.get(word) or [int(word)])
    return tuple(sorted(found - {0}))


def drawn_slices(mask: np.ndarray, spacing: Sequence[float], stored_axis: int) -> np.ndarray:
    """Return (x, y, z) booleans that are true throughout each slice in which something is drawn.

    The slices may lie along any axis, which is recognised by the drawing being flat or having gaps along it. A solid
    block shows no axis, so the scan's own slices are assumed: its thick ones, or else those along `stored_axis`.
    """
    if (box := bounding_box(mask)) is None:
        return np.zeros(mask.shape, bool, "F")
    is_thick = max(spacing) > 1.5 * np.median(spacing)
    own = slice_order(spacing)[2] if is_thick else stored_axis
    chosen, rest = [np.zeros(size, bool) for size in mask.shape], mask[box] != 0
    if sparse := [axis for axis in range(3) if mask.shape[axis] > 3 and on_few_slices(rest, spacing, axis)]:
        own = own if own in sparse else sparse[-1]
    elif not is_thick and min(mask.shape) > 1:
        areas = [slice_areas(rest, axis) for axis in range(3)]
        sheets = [_thin_runs(areas[axis], spacing, axis) for axis in range(3)]
        order = sorted(range(3), key=lambda axis: -areas[axis][sheets[axis]].sum())
        if sum(area[own_sheets].sum() for area, own_sheets in zip(areas, sheets, strict=True)) > _MOSTLY * rest.sum():
            own = order[0]
            for axis in order:
                # A sheet that adds little to the slices found so far is only the place where those cross.
                chosen[axis][box[axis]] = needed = sheets[axis] & (2 * slice_areas(rest, axis) > areas[axis])
                np.moveaxis(rest, axis, 0)[needed] = False
    chosen[own][box[own]] |= slice_areas(rest, own) > 0
    return chosen[0][:, None, None] | chosen[1][:, None] | chosen[2]


def _thin_runs(areas: np.ndarray, spacing: Sequence[float], axis: int) -> np.ndarray:
    """Find the thin runs of slices whose foreground begins and ends abruptly. `areas` is each slice's voxel count."""
    padded, sheets = np.pad(areas, 1), np.zeros(len(areas), bool)
    rises, falls = np.flatnonzero(areas > _ABRUPT * padded[:-2]), np.flatnonzero(areas > _ABRUPT * padded[2:])
    for first in rises:
        last = falls[falls >= first][0]
        width_mm = np.sqrt(areas[[first, last]].min() * np.delete(spacing, axis).prod())
        sheets[first : last + 1] |= 2 * (last + 1 - first) * spacing[axis] < width_mm
    return sheets


def on_few_slices(drawn: np.ndarray, spacing: Sequence[float], axis: int) -> bool:
    """Whether a mask, cut to its foreground, is a flat sheet, or one structure in slices that do not touch."""
    slices = np.moveaxis(drawn != 0, axis, 0)
    used = np.flatnonzero(slices.any(axis=(1, 2)))
    if len(used) == 1:
        return bool(np.delete(np.multiply(drawn.shape, spacing), axis).min() > _FLAT * spacing[axis])
    if not len(used) or np.mean(np.diff(used) > 1) < 0.7:
        return False
    return bool(np.mean([(slices[one] & slices[other]).any() for one, other in itertools.pairwise(used)]) > 0.7)


def sparsely_drawn(drawn: np.ndarray, spacing: Sequence[float], axis: int) -> bool:
    """Whether a mask, cut to its foreground, is on a few slices, in pieces too wide to be small lesions."""
    if not on_few_slices(drawn, spacing, axis):
        return False
    slices = [each for each in np.moveaxis(drawn != 0, axis, 0) if each.any()]
    largest = [np.bincount(ndimage.label(each, np.ones((3, 3)))[0][each]).max() for each in slices]
    width_mm = np.sqrt(np.median(largest) * np.delete(spacing, axis).prod())
    return bool(width_mm > (_FLAT_IF_REPEATED if slices[1:] else _FLAT) * spacing[axis])


def completed(mask: np.ndarray, known: np.ndarray | None, spacing: Sequence[float]) -> np.ndarray:
    """Fill the unknown voxels near the foreground of a mask with the nearest known values.

    This estimates the structures' sizes and components, which the drawn slices alone would misstate. No model is
    trained on it.
    """
    if known is not None and mask.ndim == 4:
        return mapped(lambda layer: completed(layer, known, spacing), mask)
    if known is None or (box := bounding_box(mask)) is None:
        return mask
    reach = gap_mm(spacing) / np.asarray(spacing)
    box = grown(box, reach, reach, mask.shape)
    part, seen = mask[box], known[box]
    for axis in range(3):
        shown = np.flatnonzero(seen.any(axis=tuple({0, 1, 2} - {axis})))
        if len(shown) < seen.shape[axis]:
            nearest = shown[np.abs(np.arange(seen.shape[axis])[:, None] - shown).argmin(axis=1)]
            part, seen = part.take(nearest, axis), seen.take(nearest, axis)
    # Whole slices were copied first, since that takes a fraction of the time and is usually enough.
    if not seen.all():
        part = part[tuple(ndimage.distance_transform_edt(~seen, spacing, return_distances=False, return_indices=True))]
    whole = np.zeros_like(mask)
    whole[box] = part
    return whole
