"""Partial masks: voxels that are unknown, and labels that nobody drew in a scan."""

import itertools
import re
from collections.abc import Mapping, Sequence

import numpy as np

from segtrial.config import Reading
from segtrial.data.boxes import grown
from segtrial.data.cases import Case, Dataset, name_key
from segtrial.data.components import GAP_MM
from segtrial.data.findings import Finding
from segtrial.data.geometry import bounding_box
from segtrial.data.resampling import slice_order
from segtrial.errors import FileError
from segtrial.text import some

IGNORE = "ignore"
"""nnU-Net's name for the value of unknown voxels."""
_FLAT = 8
"""No structure that is this many slices wide lies in one slice."""
_SHEET = 2
"""A drawn slice holds over this many times the foreground of its neighbours, which other drawn slices only cross."""


def with_unknowns(dataset: Dataset, reading: Reading, named: Mapping[str, Sequence[int]]) -> Dataset:
    """Tell each case what its mask leaves unknown. `named` gives more names that a case list may use for values."""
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
    return dataset.model_copy(update=changes | {"label_names": names or None})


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
                choices = f"among {some(list(values), 10)}, or numbers" if values else "as the numbers in the masks"
                raise FileError(
                    dataset.source,
                    f"says that '{part}' is drawn in {case.name}, which is no label. Give labels {choices}, with "
                    "semicolons between them.",
                )
            found.update(values.get(word) or [int(word)])
    return tuple(sorted(found - {0}))


def drawn_slices(mask: np.ndarray, spacing: Sequence[float], stored_axis: int) -> np.ndarray:
    """Boolean (x, y, z): the slices in which something is drawn.

    Their direction is the one in which the drawing has gaps. If it has none, slices may cross each other, and
    otherwise they are the scan's own: its thick ones, or those along `stored_axis`.
    """
    if (box := bounding_box(mask)) is None:
        return np.zeros(mask.shape, bool, "F")
    own = slice_order(spacing)[2] if max(spacing) > 1.5 * np.median(spacing) else stored_axis
    areas = [np.count_nonzero(mask, axis=tuple({0, 1, 2} - {axis})) for axis in range(3)]
    sparse = [axis for axis in range(3) if mask.shape[axis] > 3 and on_few_slices(mask[box], spacing, axis)]
    if not sparse and mask.shape[own] > 1:
        sheets = [area > _SHEET * np.maximum(np.roll(area, 1), np.roll(area, -1)) for area in areas]
        crossing = sheets[0][:, None, None] | sheets[1][:, None] | sheets[2]
        if not mask[box][~crossing[box]].any():
            return crossing
    axis = own if own in sparse or not sparse else sparse[-1]
    return np.broadcast_to((areas[axis] > 0).reshape([-1 if each == axis else 1 for each in range(3)]), mask.shape)


def on_few_slices(drawn: np.ndarray, spacing: Sequence[float], axis: int) -> bool:
    """Whether a mask, cut to its foreground, is a flat sheet, or one structure in slices that do not touch."""
    slices = np.moveaxis(drawn != 0, axis, 0)
    used = np.flatnonzero(slices.any(axis=(1, 2)))
    if len(used) == 1:
        return bool(np.delete(np.multiply(drawn.shape, spacing), axis).min() > _FLAT * spacing[axis])
    if not len(used) or np.mean(np.diff(used) > 1) < 0.7:
        return False
    return bool(np.mean([(slices[one] & slices[other]).any() for one, other in itertools.pairwise(used)]) > 0.7)


def completed(mask: np.ndarray, known: np.ndarray | None, spacing: Sequence[float]) -> np.ndarray:
    """An (x, y, z) mask in which each unknown slice near the foreground repeats the nearest known one.

    It estimates the structures' sizes and pieces, which drawn slices alone would misstate. It is never learned.
    """
    if known is None or (box := bounding_box(mask)) is None:
        return mask
    reach = GAP_MM / np.asarray(spacing)
    box = grown(box, reach, reach, mask.shape)
    part, seen = mask[box], known[box]
    for axis in range(3):
        shown = np.flatnonzero(seen.any(axis=tuple({0, 1, 2} - {axis})))
        if len(shown) < seen.shape[axis]:
            nearest = shown[np.abs(np.arange(seen.shape[axis])[:, None] - shown).argmin(axis=1)]
            part, seen = part.take(nearest, axis), seen.take(nearest, axis)
    whole = np.zeros_like(mask)
    whole[box] = part
    return whole
