"""From a slice's pixels to outlines and back, for a format that stores contours."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

_REACH = 0.48
"""How far an outline runs from its pixels' centres. At a half, programs would round it to different pixels."""
_ON_THE_LINE_PIXELS = 0.02

Pixel = tuple[int, int]


def outlines(plane: np.ndarray) -> list[np.ndarray]:
    """A closed (points, 2) outline for each 4-connected piece of a boolean plane, in its indices.

    Each hole is joined to its piece's outline by a narrow channel between two rows of pixels, which is DICOM's
    keyhole technique. So a pixel's centre lies inside an outline exactly if the pixel is set.
    """
    padded = np.pad(plane, 1)
    walls, pieces = _channels(padded), ndimage.label(padded)[0]
    firsts = np.unique(pieces, return_index=True)[1][1:]
    return [_traced(padded, walls, divmod(int(first), padded.shape[1])) - 1 for first in firsts]


def _channels(plane: np.ndarray) -> set[frozenset[Pixel]]:
    """The pairs of pixels between which a channel runs, from each hole's first corner to the next gap before it."""
    gaps, walls = ndimage.label(~plane, np.ones((3, 3)))[0], set()
    # The first gap is the outside.
    for first in np.unique(gaps, return_index=True)[1][-(gaps.max() - 1) :] if gaps.max() > 1 else ():
        row, column = divmod(int(first), plane.shape[1])
        while plane[row - 1, column - 1] and plane[row - 1, column]:
            row -= 1
            walls.add(frozenset([(row, column - 1), (row, column)]))
    return walls


def _traced(plane: np.ndarray, walls: set[frozenset[Pixel]], start: Pixel) -> np.ndarray:
    """Walk round a piece from its first pixel, with the border on the left, and note each corner."""

    def step(pixel: Pixel, heading: Pixel) -> Pixel | None:
        reached = (pixel[0] + heading[0], pixel[1] + heading[1])
        return reached if plane[reached] and frozenset([pixel, reached]) not in walls else None

    corners: list = []
    pixel, heading = start, (0, 1)
    while not corners or (pixel, heading) != (start, (0, 1)):
        left = (-heading[1], heading[0])
        if (ahead := step(pixel, heading)) is None:
            corners.append(np.add(pixel, _REACH * np.add(left, heading)))
            heading = (heading[1], -heading[0])
        elif beside := step(ahead, left):
            corners.append(np.add(ahead, _REACH * np.subtract(left, heading)))
            pixel, heading = beside, left
        else:
            pixel = ahead
    return np.array(corners)


def filled(outlines: Sequence[np.ndarray], shape: np.ndarray, is_exclusive: bool = False) -> np.ndarray:
    """A boolean plane with the (points, 2) outlines filled. A pixel is set if its centre is inside or on one.

    An outline within another is a hole. With `is_exclusive`, so is whatever an even number of them enclose.
    """
    plane, lines = np.zeros((2, *shape), bool)
    distinct = outlines if is_exclusive else {outline.round(3).tobytes(): outline for outline in outlines}.values()
    for outline in sorted(distinct, key=lambda outline: -np.ptp(outline, axis=0).prod()):
        first = np.clip(np.floor(outline.min(axis=0)), 0, shape).astype(int)
        last = np.clip(np.ceil(outline.max(axis=0)) + 1, 0, shape).astype(int)
        box, size = tuple(map(slice, first, last)), last - first
        inside = _enclosed(outline - first, size)
        on_line = _passed(outline - first, size) | _passed((outline - first)[:, ::-1], size[::-1]).T
        if is_exclusive:
            plane[box] ^= inside
            lines[box] |= on_line
        elif plane[box][inside | on_line].all():
            plane[box][inside & ~on_line] = False
        else:
            plane[box][inside | on_line] = True
    return plane | lines


def _enclosed(outline: np.ndarray, shape: np.ndarray) -> np.ndarray:
    """The pixels before which their row crosses the outline an odd number of times."""
    ends = np.sort([outline[:, 0], np.roll(outline[:, 0], -1)], axis=0)
    rows, columns = _crossings(outline, *np.ceil(ends).clip(0, shape[0]).astype(int))
    counts = np.zeros((shape[0], shape[1] + 1), int)
    np.add.at(counts, (rows, np.ceil(columns).clip(0, shape[1]).astype(int)), 1)
    return counts.cumsum(axis=1)[:, :-1] % 2 == 1


def _passed(outline: np.ndarray, shape: np.ndarray) -> np.ndarray:
    """The pixels through whose centres an edge passes that runs more across the rows than along them."""
    steps, ends = (
        np.abs(np.roll(outline, -1, axis=0) - outline),
        np.sort([outline[:, 0], np.roll(outline[:, 0], -1)], axis=0),
    )
    first = np.ceil(ends[0] - _ON_THE_LINE_PIXELS).clip(0, shape[0]).astype(int)
    stop = (np.floor(ends[1] + _ON_THE_LINE_PIXELS) + 1).clip(0, shape[0]).astype(int)
    is_steep = (steps[:, 0] >= steps[:, 1]) & (steps[:, 0] > 0)
    rows, columns = _crossings(outline, first, np.where(is_steep, stop, first))
    near = np.rint(columns).astype(int)
    hit = (np.abs(columns - near) <= _ON_THE_LINE_PIXELS) & (near >= 0) & (near < shape[1])
    passed = np.zeros(shape, bool)
    passed[rows[hit], near[hit]] = True
    return passed


def _crossings(outline: np.ndarray, first: np.ndarray, stop: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows from `first` to before `stop` of each edge, and the columns at which the edge meets them."""
    edges = np.repeat(np.arange(len(outline)), counts := stop - first)
    rows = first[edges] + np.arange(len(edges)) - (counts.cumsum() - counts)[edges]
    start, step = outline[edges], (np.roll(outline, -1, axis=0) - outline)[edges]
    return rows, start[:, 1] + (rows - start[:, 0]) / step[:, 0] * step[:, 1]
