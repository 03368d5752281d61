"""Three small views of a predicted mask. They are drawn without Matplotlib, which would take longer than the mask."""

import io
from dataclasses import replace

import numpy as np
from PIL import Image, ImageDraw, ImageOps
from scipy import ndimage

from segtrial.data.geometry import bounding_box
from segtrial.data.labels import colour
from segtrial.evaluation.slices import CaseVolumes, Slice, crop_mm

SIDE = 224
"""The side of each view, in pixels."""
_TINT = 0.2
_LEAST_MM = 140.0
"""A view this wide shows enough anatomy to tell a mask in the wrong place."""


def draw_views(case: CaseVolumes) -> bytes:
    """A WebP picture of the axial, coronal and sagittal slices, side by side, in radiological convention.

    Labels that none of them shows get up to three more axial slices, in a second row.
    """
    views = [(axis, case.best_slice(axis)) for axis in (2, 1, 0)]
    box = bounding_box(case.prediction) or (slice(0, 0),) * 3
    present = set(np.unique(case.prediction[box]).tolist()) - {0}
    while len(views) < 6 and (unseen := present.difference(*(np.unique(view.prediction) for _, view in views))):
        wanted = np.zeros_like(case.prediction)
        wanted[box] = case.prediction[box] * np.isin(case.prediction[box], list(unseen))
        views.append((2, replace(case, reference=wanted).best_slice(2)))
    return _arranged([(axis, _draw(view)) for axis, view in views])


def in_radiological_convention(content: bytes) -> bytes:
    """Convert a picture of version 0.2.0, whose three views had the patient's right and front on the right."""
    old = Image.open(io.BytesIO(content))
    return _arranged([(2 - place, old.crop((place * SIDE, 0, (place + 1) * SIDE, SIDE))) for place in range(3)])


def _arranged(views: list[tuple[int, Image.Image]]) -> bytes:
    """Mirror each view of an axis, mark its sides, and lay them out in rows of three."""
    picture = Image.new("RGB", (3 * SIDE, -(-len(views) // 3) * SIDE))
    pen = ImageDraw.Draw(picture)
    for position, (axis, view) in enumerate(views):
        left, top = position % 3 * SIDE, position // 3 * SIDE
        picture.paste(ImageOps.mirror(view), (left + (SIDE - view.width) // 2, top + (SIDE - view.height) // 2))
        for x, letter in zip((left + 12, left + SIDE - 12), "RL" if axis else "AP", strict=True):
            pen.text(
                (x, top + SIDE // 2), letter, "yellow", anchor="mm", font_size=15, stroke_width=2, stroke_fill="black"
            )
    content = io.BytesIO()
    picture.save(content, "WEBP", quality=70, method=0)
    return content.getvalue()


def _draw(view: Slice) -> Image.Image:
    crop = crop_mm([view], _LEAST_MM)
    sides = crop[1] - crop[0]
    size = np.maximum(1, (SIDE - 4) * sides / sides.max()).astype(int).tolist()
    fractions = (crop / (view.prediction.shape * view.spacing_mm)).clip(0, 1)

    def enlarged(plane: np.ndarray, method: Image.Resampling) -> np.ndarray:
        box = tuple((fractions * plane.shape).ravel().tolist())
        return np.asarray(Image.fromarray(np.ascontiguousarray(plane.T)).resize(size, method, box))[::-1]

    grey = enlarged(view.grey.astype(np.float32), Image.Resampling.BILINEAR)
    classes = enlarged(view.prediction.astype(np.uint8), Image.Resampling.NEAREST)
    low, high = np.percentile(grey[::4, ::4], [0.5, 99.5])
    grey = ((grey - low) / (high - low or 1)).clip(0, 1)
    is_border = ndimage.maximum_filter(classes, 3) != ndimage.minimum_filter(classes, 3)
    # A border takes the colour of its label on both sides, so that it is thick enough to survive compression.
    shown = np.where(classes > 0, classes, ndimage.maximum_filter(classes, 3))
    palette = np.array([(0, 0, 0), *map(colour, range(shown.max()))], np.float32)
    opacity = np.where(is_border, np.float32(1), np.float32(_TINT) * (classes > 0))[..., None]
    return Image.fromarray((255 * ((1 - opacity) * grey[..., None] + opacity * palette[shown])).astype(np.uint8))
