"""Trace the borders of a slice's pixels, for a format that stores contours."""

import numpy as np
from scipy import ndimage

_REACH = 0.48
"""How far an outline runs from its pixels' centres. At a half, programs would round it to different pixels."""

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
