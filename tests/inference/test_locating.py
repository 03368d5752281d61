import numpy as np
import pytest

from segtrial.data.boxes import centre_of_most, corners
from segtrial.data.resampling import Resampling
from segtrial.inference import locating
from segtrial.inference.locating import (
    BoxVerdict,
    Locator,
    Search,
    choose_box,
    on_whole_grid,
    outline,
    with_distant_lesions,
)

SHAPE, SPACING = (60, 50, 40), (2.0, 2.0, 2.0)


def scores_of(foreground):
    return np.stack([1 - foreground, foreground], axis=-1).astype(np.float32)


def segmenting(scores):
    return lambda box: (scores[box].argmax(-1).astype(np.uint8), scores[box])


def find(voxels, box_mm=(40, 40, 40), organs=True):
    locator = Locator(lambda coarse, window: coarse[..., 0], Resampling(spacing=(4, 4, 4)), box_mm)
    return locator.find(voxels[..., None], SPACING, (8, 8, 8), organs)


def place(voxels, box_mm=(40, 40, 40)):
    """With a second stage that finds nothing anywhere, so that the locator's own choice stands."""
    return Search(choose_box(finds := find(voxels, box_mm), lambda box: BoxVerdict(0.0), None).box, finds.note)


def volume(*boxes, value=1.0):
    voxels = np.zeros(SHAPE, np.float32)
    for box in boxes:
        voxels[box] = value
    return voxels


def test_the_box_is_centred_on_the_main_find_whatever_lies_elsewhere():
    placed = place(volume(np.s_[30:42, 10:18, 20:28], np.s_[2:6, 40:44, 2:6]))
    assert placed == Search(np.s_[26:46, 4:24, 14:34])


def test_a_box_stays_inside_the_scan_and_holds_a_window():
    assert place(volume(np.s_[0:4, 46:50, 18:22]), (40, 4, 400)).box == np.s_[0:20, 42:50, 0:40]


@pytest.mark.parametrize(("value", "note"), [(0.3, locating.FAINT_FIND), (0.05, locating.NOTHING_FOUND)])
def test_the_search_is_widened_before_it_is_given_up(value, note):
    placed = place(volume(np.s_[30:42, 10:18, 20:28], value=value))
    assert (placed.note, placed.box is None) == (note, note == locating.NOTHING_FOUND)


@pytest.mark.parametrize(
    ("organ", "x", "note"),
    [
        (np.s_[24:36, 24:30, 14:20], (20, 40), None),
        (np.s_[24:43, 24:30, 14:20], (20, 45), locating.WIDENED),
        (np.s_[12:30, 24:30, 14:20], (8, 40), locating.WIDENED),
        (np.s_[24:59, 24:30, 14:20], (20, 52), locating.CUT_OFF),
        (np.s_[24:36, 24:30, 0:20], (20, 40), None),
        (np.s_[0:5, 0:5, 0:5], (20, 40), locating.NOTHING_IN_BOX),
    ],
)
def test_a_side_that_a_structure_touches_is_widened(organ, x, note):
    scores = scores_of(volume(organ))
    search, found = outline(segmenting(scores), Search(np.s_[20:40, 15:35, 0:25]), SHAPE, SPACING, [1])
    assert search == Search(np.s_[x[0] : x[1], 15:35, 0:25], note)
    expected = scores_of(volume(organ) * volume(search.box))
    np.testing.assert_array_equal(np.concatenate(list(on_whole_grid(search.box, found, SHAPE, 2)), axis=2), expected)


def test_a_speck_at_the_edge_widens_nothing():
    scores = scores_of(volume(np.s_[14:20, 24:30, 14:20], np.s_[49:51, 20:22, 14:16]))
    placed = Search(np.s_[10:50, 15:35, 0:25])
    assert outline(segmenting(scores), placed, SHAPE, SPACING, [1])[0] == placed
    # Unless it may be a lesion.
    assert outline(segmenting(scores), placed, SHAPE, SPACING, [])[0].box[0] == slice(10, 60)


ORGAN, LOOK_ALIKE = np.s_[6:14, 6:14, 6:14], np.s_[40:52, 30:42, 22:34]


def holding(part):
    return lambda box: float(volume(part)[box].sum() / volume(part).sum())


def test_the_second_stage_picks_the_organ_though_the_locator_prefers_a_look_alike():
    finds = find(volume(LOOK_ALIKE) + volume(ORGAN, value=0.3))
    assert [holding(ORGAN)(box) for box in finds.boxes] == [0, 1]
    assert finds.in_doubt
    assert choose_box(finds, lambda box: BoxVerdict(holding(ORGAN)(box)), None) == Search(finds.boxes[1])


def test_of_two_equal_finds_the_one_in_the_usual_place_is_kept_with_a_warning():
    finds = find(volume(LOOK_ALIKE, ORGAN))
    assert choose_box(finds, lambda box: BoxVerdict(0.9), np.array([12, 12, 12])) == Search(
        finds.boxes[1], locating.RIVAL_FIND
    )


def test_a_lesion_far_from_the_organ_is_not_boxed_away():
    lesion = LOOK_ALIKE
    chosen = choose_box(
        find(volume(lesion, ORGAN)),
        lambda box: BoxVerdict(holding(ORGAN)(box), np.argwhere(volume(lesion)[box]) + corners(box)[0]),
        None,
    )
    assert chosen.note == locating.DISTANT_LESION
    expected = (volume(ORGAN) + 2 * volume(lesion)).astype(int)
    # The second stage also sees the organ between the boxes, and beside the lesion.
    seen = expected + volume(np.s_[26:32, 22:25, 2:38], np.s_[37:39, 30:42, 22:34]).astype(int)
    segment = segmenting(np.eye(3, dtype=np.float32)[seen])
    search, scores = outline(segment, chosen, SHAPE, SPACING, [1])
    slabs = on_whole_grid(*with_distant_lesions(search, scores, segment, SHAPE, SPACING, [1]), SHAPE, 3)
    np.testing.assert_array_equal(np.concatenate(list(slabs), axis=2).argmax(-1), expected)


def test_the_locator_confirms_only_a_lesion_that_it_marks_itself():
    locator = Locator(None, Resampling(spacing=(4, 4, 4)), (40, 40, 40), lambda coarse: coarse[..., 0] > 0.5)
    voxels = volume(LOOK_ALIKE)[..., None]
    points = np.array([[10, 10, 10], [51, 30, 33], [52, 30, 33]])
    assert locator.confirmed_lesions(points, voxels, SPACING).tolist() == [[51, 30, 33]]


def test_a_lesion_that_the_chosen_box_holds_too_is_not_distant():
    chosen = choose_box(
        find(volume(LOOK_ALIKE, ORGAN)), lambda box: BoxVerdict(holding(ORGAN)(box), np.array([[10, 10, 10]])), None
    )
    assert (chosen.note, chosen.lesion_boxes) == (None, ())


def test_a_lone_find_is_not_judged_and_not_in_doubt():
    finds = find(volume(LOOK_ALIKE))
    assert not finds.in_doubt
    assert choose_box(finds, None, None) == Search(finds.boxes[0])


def test_a_find_larger_than_the_box_gets_one_box():
    assert len(find(volume(np.s_[4:56, 4:46, 4:36])).boxes) == 1


def test_without_an_organ_the_box_holds_every_find():
    [box] = find(volume(LOOK_ALIKE, ORGAN), organs=False).boxes
    assert holding(ORGAN)(box) == holding(LOOK_ALIKE)(box) == 1


@pytest.mark.parametrize("seed", range(20))
def test_any_find_that_fits_the_box_lies_inside_it(seed):
    rng = np.random.default_rng(seed)
    size = rng.integers(4, 12, 3)
    low = rng.integers(0, np.subtract(SHAPE, size), endpoint=True)
    voxels = volume(tuple(map(slice, low, low + size)))
    np.testing.assert_allclose(centre_of_most(voxels > 0, size + 3), low + size / 2, atol=0.5)
    first, end = corners(place(voxels).box)
    assert (first <= low).all()
    assert (end >= low + size).all()
