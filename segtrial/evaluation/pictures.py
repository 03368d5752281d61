"""Slices of a scan round its structures, with the reference and predicted outlines in a colour for each label."""

import io
import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.typing import LineStyleType

from segtrial.evaluation.sections import Outlined, Section, crop_mm

# Okabe and Ito's colours that show on grey, then a few more.
_COLOURS = (
    "#56B4E9",
    "#E69F00",
    "#009E73",
    "#F0E442",
    "#CC79A7",
    "#D55E00",
    "#0072B2",
    "#A6F26B",
    "#9F7BFF",
    "#FF5C7A",
)
_LINES: dict[str, LineStyleType] = {"reference": "solid", "prediction": (0, (2, 1.2))}
_PLANES = {"sagittal": 0, "coronal": 1, "axial": 2}
_PANEL_INCHES, _COLUMNS = 2.2, 2
"""Two such panels side by side keep the text legible on a phone."""
_MOST_NAME = 26


def draw_case(title: str, case: Outlined) -> bytes:
    """A PNG of the case's sagittal, coronal and axial slices."""
    sections = {plane: case.section(axis) for plane, axis in _PLANES.items()}
    return _png(title, [(plane, section, crop_mm([section])) for plane, section in sections.items()])


def draw_side_by_side(rows: Mapping[str, Mapping[str, Section]]) -> bytes:
    """A PNG of several predictions for the same slices. `rows` maps each case's name to its slices by title."""
    panels = [
        (title, section, crop_mm(list(sections.values())))
        for sections in rows.values()
        for title, section in sections.items()
    ]
    return _png(", ".join(map(_shortened, rows)), panels)


def colour_of(index: int) -> str:
    """For a class from 1 on."""
    return _COLOURS[(index - 1) % len(_COLOURS)]


def _png(title: str, panels: Sequence[tuple[str, Section, np.ndarray]]) -> bytes:
    names = panels[0][1].names
    present = {int(index) for _, each, _ in panels for index in np.union1d(each.reference, each.prediction) if index}
    keys = [(name, Line2D([], [], color="black", linestyle=line)) for name, line in _LINES.items()]
    for index in sorted(present)[: len(_COLOURS)] if names else ():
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


def _draw(axes: Axes, title: str, section: Section, crop: np.ndarray) -> None:
    width, height = section.reference.shape * section.spacing_mm
    brightest = np.percentile(section.grey, 99.5)
    axes.imshow(section.grey.T, "gray", origin="lower", extent=(0, width, 0, height), vmax=brightest)
    for name, line in _LINES.items():
        mask = np.pad(getattr(section, name), 1)
        x, y = ((np.arange(side) - 0.5) * size for side, size in zip(mask.shape, section.spacing_mm, strict=True))
        for index in np.unique(mask)[1:]:
            axes.contour(
                x, y, (mask == index).T, [0.5], colors=colour_of(int(index)), linestyles=[line], linewidths=1.3
            )
    axes.set(xlim=crop[:, 0], ylim=crop[:, 1], xticks=[], yticks=[])
    axes.set_title(title, fontsize=10, parse_math=False)


def _shortened(name: str) -> str:
    return name if len(name) <= _MOST_NAME else f"...{name[3 - _MOST_NAME :]}"
