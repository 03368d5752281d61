"""Slices of a scan round its structures, with the reference and predicted outlines in a colour for each label."""

import io
import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.typing import LineStyleType

from segtrial.data.labels import hex_colour
from segtrial.evaluation.slices import CaseVolumes, Slice, crop_mm

_LINES: dict[str, LineStyleType] = {"reference": "solid", "prediction": (0, (2, 1.2))}
_PLANES = {"sagittal": 0, "coronal": 1, "axial": 2}
_PANEL_INCHES, _COLUMNS = 2.2, 2
"""Two such panels side by side keep the text legible on a phone."""
_MOST_IN_LEGEND = 10
_LONGEST_NAME = 26


def draw_case(title: str, case: CaseVolumes) -> bytes:
    """A PNG of the case's sagittal, coronal and axial slices."""
    views = {plane: case.best_slice(axis) for plane, axis in _PLANES.items()}
    return _png(title, [(plane, view, crop_mm([view])) for plane, view in views.items()])


def draw_side_by_side(rows: Mapping[str, Mapping[str, Slice]]) -> bytes:
    """A PNG of several predictions for the same slices. `rows` maps each case's name to its slices by title."""
    panels = [(title, view, crop_mm(list(views.values()))) for views in rows.values() for title, view in views.items()]
    return _png(", ".join(map(_shortened, rows)), panels)


def colour_of(index: int) -> str:
    """The colour of a class from 1 on. It is that of the review page and of the masks' files."""
    return hex_colour(index - 1)


def _png(title: str, panels: Sequence[tuple[str, Slice, np.ndarray]]) -> bytes:
    names = panels[0][1].names
    present = {int(index) for _, each, _ in panels for index in np.union1d(each.reference, each.prediction) if index}
    keys = [(name, Line2D([], [], color="black", linestyle=line)) for name, line in _LINES.items()]
    for index in sorted(present)[:_MOST_IN_LEGEND] if names else ():
        keys.append((_shortened(names[index - 1]), Line2D([], [], color=colour_of(index), linewidth=4)))
    rows = math.ceil(len(panels) / _COLUMNS)
    size = (_COLUMNS * _PANEL_INCHES, rows * (_PANEL_INCHES + 0.2) + 0.12 * len(keys) + 0.5)
    figure = Figure(figsize=size, layout="constrained")
    figure.suptitle(title, fontsize=11, parse_math=False)
    for position, panel in enumerate(panels, start=1):
        _draw(figure.add_subplot(rows, _COLUMNS, position), *panel)
    texts, lines = zip(*keys, strict=True)
    for text in figure.legend(lines, texts, loc="outside lower center", ncols=2, frameon=False).get_texts():
        text.set_parse_math(False)
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=130)
    return png.getvalue()


def _draw(axes: Axes, title: str, view: Slice, crop: np.ndarray) -> None:
    width, height = view.reference.shape * view.spacing_mm
    brightest = np.percentile(view.grey, 99.5)
    axes.imshow(view.grey.T, "gray", origin="lower", extent=(0, width, 0, height), vmax=brightest)
    for name, line in _LINES.items():
        mask = np.pad(getattr(view, name), 1)
        x, y = ((np.arange(side) - 0.5) * size for side, size in zip(mask.shape, view.spacing_mm, strict=True))
        for index in np.unique(mask)[1:]:
            axes.contour(
                x, y, (mask == index).T, [0.5], colors=colour_of(int(index)), linestyles=[line], linewidths=1.3
            )
    axes.set(xlim=crop[:, 0], ylim=crop[:, 1], xticks=[], yticks=[])
    axes.set_title(title, fontsize=10, parse_math=False)


def _shortened(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"...{name[3 - _LONGEST_NAME :]}"
