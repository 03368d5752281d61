"""Slices of a scan, with the reference and predicted outlines."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.typing import LineStyleType

from segtrial.data.geometry import bounding_box

# Okabe-Ito colours, with line styles that also tell them apart in print.
_STYLES: dict[str, tuple[str, LineStyleType]] = {"reference": ("#56B4E9", "solid"), "prediction": ("#E69F00", "dashed")}
_PLANES = {"sagittal": 0, "coronal": 1, "axial": 2}


@dataclass(frozen=True)
class Section:
    """One slice. The two masks are on the same grid. `grey` covers the same area, but may have another resolution."""

    grey: np.ndarray
    reference: np.ndarray
    prediction: np.ndarray
    spacing_mm: np.ndarray


@dataclass(frozen=True)
class Outlined:
    """An image with its reference and predicted masks, as (x, y, z) volumes."""

    image: np.ndarray
    reference: np.ndarray
    prediction: np.ndarray
    spacing_mm: Sequence[float]

    def section(self, axis: int | None = None) -> Section:
        """The slice along `axis` with the most reference voxels. By default, the axis that shows the largest area."""
        shown = self.reference if self.reference.any() else self.prediction
        if axis is None:
            axis = max(range(3), key=lambda axis: _fullest_slice(shown, axis)[1] / self.spacing_mm[axis])
        index, _ = _fullest_slice(shown, axis)
        grey = np.take(self.image, int((index + 0.5) * self.image.shape[axis] / shown.shape[axis]), axis)
        reference, prediction = (np.take(mask, index, axis) for mask in (self.reference, self.prediction))
        return Section(grey, reference, prediction, np.delete(self.spacing_mm, axis))


def draw_case(title: str, case: Outlined) -> bytes:
    """A PNG of the case's sagittal, coronal and axial slices."""
    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for axes, (plane, axis) in zip(figure.subplots(1, 3), _PLANES.items(), strict=True):
        _draw(axes, plane, case.section(axis))
    return _png(figure)


def draw_side_by_side(rows: Mapping[str, Mapping[str, Section]]) -> bytes:
    """A PNG with one row of slices for each case. `rows` maps each case's name to its slices by title."""
    columns = max(map(len, rows.values()))
    figure = Figure(figsize=(2.7 * columns, 2.3 * len(rows) + 0.4), layout="constrained")
    for row, (case, sections) in zip(figure.subplots(len(rows), columns, squeeze=False), rows.items(), strict=True):
        for axes, (title, section) in zip(row, sections.items(), strict=False):
            _draw(axes, title, section)
        row[0].set_ylabel(case if len(case) <= 26 else f"...{case[-23:]}", parse_math=False, fontsize=9)
    return _png(figure)


def _draw(axes: Axes, title: str, section: Section) -> None:
    width, height = section.reference.shape * section.spacing_mm
    brightest = np.percentile(section.grey, 99.5)
    axes.imshow(section.grey.T, "gray", origin="lower", extent=(0, width, 0, height), vmax=brightest)
    for name, (colour, style) in _STYLES.items():
        mask = np.pad(getattr(section, name), 1)
        x, y = ((np.arange(side) - 0.5) * size for side, size in zip(mask.shape, section.spacing_mm, strict=True))
        for value in np.unique(mask)[1:]:
            axes.contour(x, y, (mask == value).T, [0.5], colors=colour, linestyles=style, linewidths=1.4)
    axes.set(xlim=(0, width), ylim=(0, height), xticks=[], yticks=[])
    axes.set_title(title, fontsize=10, parse_math=False)


def _png(figure: Figure) -> bytes:
    lines = [Line2D([], [], color=colour, linestyle=style) for colour, style in _STYLES.values()]
    figure.legend(lines, list(_STYLES), loc="outside lower center", ncols=2, frameon=False)
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=90)
    return png.getvalue()


def _fullest_slice(mask: np.ndarray, axis: int) -> tuple[int, int]:
    """The index of the slice with the most foreground, and its number of foreground voxels."""
    if (box := bounding_box(mask)) is None:
        return mask.shape[axis] // 2, 0
    areas = np.count_nonzero(mask[box], axis=tuple(other for other in range(3) if other != axis))
    return box[axis].start + int(areas.argmax()), int(areas.max())
