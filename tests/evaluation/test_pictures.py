import io

import matplotlib.image
import numpy as np
from matplotlib.colors import to_rgb

from segtrial.evaluation.pictures import CaseVolumes, colour_of, crop_mm, draw_case
from segtrial.reporting.plots import keep_ties_small, new_axes


def pair(left=1, right=2):
    mask = np.zeros((200, 200, 20), np.uint8)
    mask[90:96, 90:100, 8:12], mask[104:110, 90:100, 8:12] = left, right
    return mask


def test_a_picture_is_cropped_to_the_structures_and_shows_a_swap():
    def pixels(prediction):
        case = CaseVolumes(np.zeros((200, 200, 20)), pair(), prediction, (1, 1, 1), ["left", "right"])
        assert crop_mm([case.best_slice(2)]).tolist() == [[80, 75], [120, 115]]
        return matplotlib.image.imread(io.BytesIO(draw_case("case", case)))[..., :3]

    right, swapped = pixels(pair()), pixels(pair(2, 1))
    assert np.any(right != swapped, axis=-1).sum() > 500
    assert all(np.isclose(right, to_rgb(colour_of(index)), atol=0.01).all(axis=-1).sum() > 100 for index in (1, 2))


def test_a_tie_does_not_fill_the_plot():
    (axes := new_axes("", "Dice")).plot([0.9790, 0.9794])
    keep_ties_small(axes)
    np.testing.assert_allclose(axes.get_ylim(), (0.9, 1.0))
