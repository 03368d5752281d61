"""A scan in three planes, with the reference and predicted outlines."""

import io
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.typing import LineStyleType

from segtrial.data.geometry import bounding_box

# Okabe-Ito colours, with line styles that also tell them apart in print.
_STYLES: dict[str, tuple[str, LineStyleType]] = {"reference": ("#56B4E9", "solid"), "prediction": ("#E69F00", "dashed")}
_PLANES = {"sagittal": 0, "coronal": 1, "axial": 2}


def draw_case(
    title: str, image: np.ndarray, reference: np.ndarray, predicted: np.ndarray, spacing_mm: Sequence[float]
) -> bytes:
    """A PNG. The masks are (x, y, z) on one grid; `image` may sample the same extent on another."""
    masks = {"reference": reference, "prediction": predicted}
    shown = reference if reference.any() else predicted
    extent_mm = np.array(reference.shape) * spacing_mm
    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for axes, (plane, axis) in zip(figure.subplots(1, 3), _PLANES.items(), strict=True):
        across = [other for other in range(3) if other != axis]
        index = _fullest_slice(shown, axis)
        grey = np.take(image, int((index + 0.5) * image.shape[axis] / shown.shape[axis]), axis)
        width, height = extent_mm[across]
        axes.imshow(grey.T, "gray", origin="lower", extent=(0, width, 0, height), vmax=np.percentile(grey, 99.5))
        for name, mask in masks.items():
            colour, style = _STYLES[name]
            section = np.pad(np.take(mask, index, axis), 1)
            x, y = ((np.arange(shown.shape[other] + 2) - 0.5) * spacing_mm[other] for other in across)
            for value in np.unique(section)[1:]:
                axes.contour(x, y, (section == value).T, [0.5], colors=colour, linestyles=style, linewidths=1.4)
        axes.set(title=plane, xlim=(0, width), ylim=(0, height), xticks=[], yticks=[])
    lines = [Line2D([], [], color=colour, linestyle=style) for colour, style in _STYLES.values()]
    figure.legend(lines, list(_STYLES), loc="outside lower center", ncols=2, frameon=False)
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=90)
    return png.getvalue()


def _fullest_slice(mask: np.ndarray, axis: int) -> int:
    if (box := bounding_box(mask)) is None:
        return mask.shape[axis] // 2
    areas = np.count_nonzero(mask[box], axis=tuple(other for other in range(3) if other != axis))
    return box[axis].start + int(areas.argmax())
