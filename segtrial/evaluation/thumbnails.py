"""Three small views of a predicted mask. They are drawn without Matplotlib, which would take longer than the mask."""

import io

import numpy as np
from PIL import Image
from scipy import ndimage

from segtrial.data.labels import colour
from segtrial.evaluation.slices import CaseVolumes, Slice, crop_mm

SIDE = 224
"""The side of each view, in pixels."""
_TINT = 0.2
_LEAST_MM = 140.0
"""A view this wide shows enough anatomy to tell a mask in the wrong place."""


def draw_views(case: CaseVolumes) -> bytes:
    """A WebP picture of the axial, coronal and sagittal slices, side by side."""
    picture = Image.new("RGB", (3 * SIDE, SIDE))
    for position, axis in enumerate((2, 1, 0)):
        view = _draw(case.best_slice(axis))
        picture.paste(view, (position * SIDE + (SIDE - view.width) // 2, (SIDE - view.height) // 2))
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
