"""Slices of a scan round its structures, with the predicted labels in colour and the reference as an outline."""

import io
import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from matplotlib.lines import Line2D
from matplotlib.patheffects import AbstractPathEffect, withStroke

from segtrial.data.labels import hex_colour
from segtrial.evaluation.slices import CaseVolumes, Slice, crop_mm

_OPACITY = 0.6
_SHADOW: list[AbstractPathEffect] = [withStroke(linewidth=1.9, foreground="black")]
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


def draw_slice(axes: Axes, title: str, view: Slice, crop: np.ndarray) -> None:
    """Fill the prediction in its labels' colours and outline the reference in white, in radiological convention."""
    width, height = view.reference.shape * view.spacing_mm
    darkest, brightest = np.percentile(view.grey, [0, 99.5])
    axes.imshow(view.grey.T, "gray", origin="lower", extent=(0, width, 0, height), vmin=darkest, vmax=brightest)
    predicted, drawn = np.pad(view.prediction, 1), np.pad(view.reference, 1)
    x, y = ((np.arange(side) - 0.5) * size for side, size in zip(drawn.shape, view.spacing_mm, strict=True))
    for index in np.unique(predicted)[1:]:
        axes.contourf(x, y, (predicted == index).T, [0.5, 1.5], colors=colour_of(int(index)), alpha=_OPACITY)
    for index in np.unique(drawn)[1:]:
        lines = axes.contour(x, y, (drawn == index).T, [0.5], colors="white", linewidths=0.9)
        lines.set_path_effects(_SHADOW)
    axes.set(xlim=crop[::-1, 0], ylim=crop[:, 1], xticks=[], yticks=[])
    for place, letter in zip((0.05, 0.95), "RL" if view.axis else "AP", strict=True):
        axes.text(place, 0.5, letter, color="yellow", ha="center", transform=axes.transAxes, path_effects=_SHADOW)
    axes.set_title(title, fontsize=10, parse_math=False)


def add_legend(figure: FigureBase, views: Sequence[Slice], columns: int = 2) -> None:
    keys = [("reference outline", Line2D([], [], color="white", path_effects=_SHADOW))]
    for index in _labels_in(views)[:_MOST_IN_LEGEND] if views[0].names else ():
        keys.append((_shortened(views[0].names[index - 1]), Line2D([], [], color=colour_of(index), linewidth=6)))
    texts, lines = zip(*keys, strict=True)
    for text in figure.legend(lines, texts, loc="outside lower center", ncols=columns, frameon=False).get_texts():
        text.set_parse_math(False)


def _png(title: str, panels: Sequence[tuple[str, Slice, np.ndarray]]) -> bytes:
    views, rows = [view for _, view, _ in panels], math.ceil(len(panels) / _COLUMNS)
    legend_inches = 0.12 * min(len(_labels_in(views)), _MOST_IN_LEGEND)
    figure = Figure(
        (_COLUMNS * _PANEL_INCHES, rows * (_PANEL_INCHES + 0.2) + legend_inches + 0.7), layout="constrained"
    )
    figure.suptitle(title, fontsize=11, parse_math=False)
    for position, panel in enumerate(panels, start=1):
        draw_slice(figure.add_subplot(rows, _COLUMNS, position), *panel)
    add_legend(figure, views)
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=130)
    return png.getvalue()


def _labels_in(views: Sequence[Slice]) -> list[int]:
    return sorted({int(index) for each in views for index in np.union1d(each.reference, each.prediction) if index})


def _shortened(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"...{name[3 - _LONGEST_NAME :]}"
