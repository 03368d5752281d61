"""SEG and RTSTRUCT files, as planning systems and archives really write them."""

import highdicom
import matplotlib.path
import nibabel as nib
import numpy as np
import pydicom
import pytest
from scipy.spatial.transform import Rotation

from segtrial import api
from segtrial.data.facts import cached_mask
from segtrial.data.formats.outlines import filled
from segtrial.data.layouts import find_cases
from segtrial.data.scans import read_image
from segtrial.errors import FileError
from segtrial.settings import Reading
from tests.formats import TISSUE, box_outlines, named_mask, save_rtstruct, save_seg, save_series, save_slicer
from tests.support import blob, messages, save, survey

IMAGE, MASK = blob(values=(1, 2))
AFFINE = np.array([[1.5, 0, 0, 10], [0, 2, 0, -20], [0, 0, 3, 30], [0, 0, 0, 1]])
GLAND, LESION = MASK == 1, MASK == 2


@pytest.fixture
def series(data):
    return save_series(data / "ct", IMAGE, AFFINE)


@pytest.fixture
def scan(series, data):
    return read_image([data / "ct"])


def edited(path, change):
    change(file := pydicom.dcmread(path))
    file.save_as(path)
    return path


def square(first, last):
    return np.array([(first, first), (last, first), (last, last), (first, last)], float)


@pytest.mark.parametrize("seed", range(10))
def test_filling_agrees_with_matplotlib(seed):
    outline = np.random.default_rng(seed).uniform(-3, 23, (9, 2))
    centres = np.indices((20, 17)).reshape(2, -1).T
    theirs = matplotlib.path.Path(np.vstack([outline, outline[:1]]), closed=True).contains_points(centres)
    ours = filled([outline], np.array([20, 17])).ravel()
    # Ours also has the few centres that lie on an edge.
    assert ours[theirs].all()
    assert 0 < theirs.sum() <= ours.sum() <= theirs.sum() + 8


def test_a_keyhole_through_centres_leaves_no_slit():
    outer, inner, expected = square(0.5, 8.5), square(3.5, 5.5)[::-1], np.zeros((10, 10), bool)
    keyhole = np.array([(0.5, 4), *outer, (0.5, 4), (3.5, 4), *inner, (3.5, 4)])
    expected[1:9, 1:9], expected[4:6, 4:6] = True, False
    np.testing.assert_array_equal(filled([keyhole], np.array([10, 10])), expected)


def test_exclusive_contours_cancel_where_they_overlap(series, scan, data):
    one, other = np.zeros((2, *MASK.shape), bool)
    one[1:6, 1:6, 2], other[4:9, 3:8, 2] = True, True
    path = save_rtstruct(data / "rs.dcm", series, AFFINE, {"a": box_outlines(one) + box_outlines(other)})
    np.testing.assert_array_equal(named_mask(path, scan)[0], one | other)

    def exclusive(file):
        for contour in file.ROIContourSequence[0].ContourSequence:
            contour.ContourGeometricType = "CLOSEDPLANAR_XOR"

    np.testing.assert_array_equal(named_mask(edited(path, exclusive), scan)[0], one ^ other)


def test_a_contour_of_over_64_kb_is_read(series, scan, data):
    angles = np.linspace(0, 2 * np.pi, 4000, endpoint=False)
    circle = np.column_stack([5 + 3.3 * np.cos(angles), 5 + 3.3 * np.sin(angles), np.full(4000, 2)])
    path = save_rtstruct(data / "rs.dcm", series, AFFINE, {"a": [circle]})
    assert pydicom.dcmread(path).ROIContourSequence[0].ContourSequence[0]["ContourData"].VR == "UN"
    expected = np.hypot(*(np.indices(MASK.shape[:2]) - 5)) < 3.3
    np.testing.assert_array_equal(named_mask(path, scan)[0][..., 2], expected)


def test_what_is_not_asked_for_cannot_refuse_a_case(series, scan, data):
    couch = [np.column_stack([square(0, 3), [height] * 4]) for height in range(-3, 12)]
    path = save_rtstruct(data / "rs.dcm", series, AFFINE, {"gland": box_outlines(GLAND), "Couch": couch})
    np.testing.assert_array_equal(named_mask(path, scan, "gland")[0], GLAND)
    with pytest.raises(FileError, match="has 'Couch', which is drawn on a slice"):
        named_mask(path, scan)


def test_points_lines_other_frames_and_twice_used_names_are_said(series, data, workspace):
    names = ["gland", "twin", "Iso", "Tandem", "on the MR"]
    path = save_rtstruct(
        data / "rs.dcm", series, AFFINE, dict.fromkeys(names, box_outlines(LESION)) | {"gland": box_outlines(GLAND)}
    )

    def change(file):
        file.StructureSetROISequence[1].ROIName = "gland"
        file.StructureSetROISequence[4].ReferencedFrameOfReferenceUID = highdicom.UID()
        for index, kind in {2: "POINT", 3: "OPEN_NONPLANAR"}.items():
            for contour in file.ROIContourSequence[index].ContourSequence:
                contour.ContourGeometricType = kind

    edited(path, change)
    found = survey(data, workspace)
    assert list(found.label_names().values()) == ["gland"]
    np.testing.assert_array_equal(cached_mask(found.cases[0], workspace).values > 0, MASK > 0)
    for said in ("lines for 'Iso', 'Tandem'", "'on the MR' in another frame", "several segments named 'gland'"):
        assert said in messages(found.warnings)


@pytest.mark.parametrize("kind", ["seg", "rtstruct"])
@pytest.mark.parametrize("slices_for_one", [1, 3])
def test_a_mask_is_read_onto_a_sister_series(series, data, kind, slices_for_one):
    if kind == "seg":
        path = save_seg(data / "drawn.dcm", series, {"gland": GLAND})
    else:
        path = save_rtstruct(data / "drawn.dcm", series, AFFINE, {"gland": box_outlines(GLAND)})
    step = 1 / slices_for_one
    thinner = AFFINE @ nib.affines.from_matvec(np.diag([1, 1, step]), [0, 0, (step - 1) / 2])
    save_series(
        data / "plain", IMAGE.repeat(slices_for_one, 2), thinner, FrameOfReferenceUID=series[0].FrameOfReferenceUID
    )
    np.testing.assert_array_equal(named_mask(path, read_image([data / "plain"]))[0], GLAND.repeat(slices_for_one, 2))


def test_contours_are_read_onto_an_oblique_sister_series(series, data):
    path = save_rtstruct(data / "rs.dcm", series, AFFINE, {"gland": box_outlines(MASK > 0)})
    axes, centre = Rotation.from_rotvec([0.4, 0.2, 0]).as_matrix() * 0.7, nib.affines.apply_affine(AFFINE, [3.5, 4, 3])
    oblique = nib.affines.from_matvec(axes, centre - axes @ [15, 15, 15])
    save_series(data / "mr", blob(shape=(30, 30, 30))[0], oblique, FrameOfReferenceUID=series[0].FrameOfReferenceUID)
    read = named_mask(path, scan := read_image([data / "mr"]))[0]
    assert read.sum() * 0.7**3 == pytest.approx((MASK > 0).sum() * 9, rel=0.06)
    np.testing.assert_allclose(
        nib.affines.apply_affine(scan.grid.affine, np.argwhere(read)).mean(axis=0), centre, atol=0.2
    )


def test_a_file_for_each_lesion_is_united_but_two_readers_are_not(series, data, workspace, tmp_path):
    for index, inside in enumerate([GLAND, LESION]):
        save_seg(data / f"nodule {index}" / "1.dcm", series, {"Nodule": inside})
    api.check(data, case_list=tmp_path / "cases.csv", workspace=workspace.root)
    for source in (data, tmp_path / "cases.csv"):
        np.testing.assert_array_equal(cached_mask(survey(source, workspace).cases[0], workspace).values, MASK > 0)
    save_seg(data / "second reader.dcm", series, {"Nodule": np.roll(GLAND, 1, 1)})
    assert "draws 'Nodule' in the same place" in messages(survey(data, workspace).errors)


def test_a_pattern_unites_segments_and_a_name_keeps_its_own(data):
    save(data / "images" / "a.nii", IMAGE, AFFINE)
    names = {1: "GTV-1", 2: "gtv_2", 3: "GTVn", 4: "CTV"}
    save_slicer(data / "labels" / "a.seg.nrrd", blob(values=(1, 2, 3, 4))[1], AFFINE, names)
    found = find_cases(data, Reading(segments=["GTV*", "GTVn"]))
    assert found.label_names == {1: "GTV", 2: "GTVn"}
    assert {each.name: each.value for each in found.cases[0].segments} == {"GTV-1": 1, "gtv_2": 1, "GTVn": 2}
    with pytest.raises(api.InputError, match=r"names 'PTV\*'"):
        find_cases(data, Reading(segments=["PTV*"]))


def test_a_label_maps_padding_value_is_background(series, scan, data):
    described = [
        highdicom.seg.SegmentDescription(n, name, TISSUE, TISSUE, "MANUAL") for n, name in ((1, "gland"), (255, "air"))
    ]
    uids = highdicom.UID(), 2, highdicom.UID(), 1, "test", "test", "1", "1"
    seg = highdicom.seg.Segmentation(series, np.where(GLAND, 1, 255).astype(np.uint8).T, "LABELMAP", described, *uids)
    seg.add_new("PixelPaddingValue", "US", 255)
    seg.save_as(data / "seg.dcm")
    mask, names = named_mask(data / "seg.dcm", scan)
    np.testing.assert_array_equal(mask, GLAND)
    assert names == {1: "gland"}


def test_a_seg_is_scored_against_contours_that_reach_beyond_it(series, tmp_path):
    longer = GLAND | np.roll(GLAND, 3, 2)
    seg = save_seg(tmp_path / "a.dcm", series, {"gland": GLAND})
    contours = save_rtstruct(tmp_path / "b.dcm", series, AFFINE, {"gland": box_outlines(longer)})
    assert api.score(seg, contours).metrics["dice"] == api.score(contours, seg).metrics["dice"] == pytest.approx(2 / 3)


@pytest.mark.parametrize(
    ("scanned", "drawn", "expected"),
    [
        (range(30), [8, 20], [8, 20]),
        (range(30), [8], [8]),
        (range(30), [3, 4, 7, 8], [3, 4, 7, 8]),
        ([*range(7), 9, 12, 15], [4, 5, 6, 9, 12], range(4, 13)),
    ],
)
def test_contours_on_a_sister_series_fill_only_their_own_slices(data, scanned, drawn, expected):
    image, inside, affine = blob(shape=(12, 10, 30))[0], np.zeros((12, 10, 30), bool), np.diag([1, 1, 2, 1])
    inside[3:7, 3:7, drawn] = True
    series = save_series(data / "own", image, affine, scanned)
    path = save_rtstruct(data / "rs.dcm", series, affine, {"met": box_outlines(inside)})
    save_series(data / "sister", image, affine, FrameOfReferenceUID=series[0].FrameOfReferenceUID)
    read = named_mask(path, read_image([data / "sister"]))[0]
    assert np.flatnonzero(read.any(axis=(0, 1))).tolist() == list(expected)


@pytest.mark.parametrize(("kind", "step"), [("seg", 1 / 3), ("seg", 0.4), ("rtstruct", 0.4)])
def test_a_mask_is_read_onto_a_nifti_scan_with_thinner_slices(series, data, kind, step):
    if kind == "seg":
        path = save_seg(data / "drawn.dcm", series, {"gland": GLAND})
    else:
        path = save_rtstruct(data / "drawn.dcm", series, AFFINE, {"gland": box_outlines(GLAND)})
    nearest = np.rint(np.arange(0, 7, step)).astype(int)
    scan = read_image([save(data / "thin.nii", IMAGE[..., nearest], AFFINE @ np.diag([1, 1, step, 1]))])
    np.testing.assert_array_equal(named_mask(path, scan)[0], GLAND[..., nearest])


def test_contours_beside_a_seg_give_the_labels_that_it_lacks(data, workspace):
    for index in range(2):
        series = save_series(data / f"p{index}" / "ct", blob(index)[0], AFFINE)
        drawn = {"GTV": box_outlines(LESION), "gland": box_outlines(np.roll(GLAND, 1, 1))}
        save_rtstruct(data / f"p{index}" / "rs.dcm", series, AFFINE, drawn)
    save_seg(data / "p1" / "seg.dcm", series, {"gland": GLAND})
    found = survey(data, workspace)
    assert (found.errors, found.label_names()) == ((), {1: "gland", 2: "GTV"})
    np.testing.assert_array_equal(cached_mask(found.cases[1], workspace).values, MASK)


@pytest.mark.parametrize("is_healthy", [False, True])
def test_an_isocentre_refuses_no_case(series, data, workspace, is_healthy):
    def as_point(file):
        file.ROIContourSequence[-1].ContourSequence[0].ContourGeometricType = "POINT"

    if not is_healthy:
        save_rtstruct(data / "target.dcm", series, AFFINE, {"GTV": box_outlines(LESION)})
    drawn = ({"GTV": []} if is_healthy else {}) | {"iso": [np.array([[4.0, 4, 4]])]}
    edited(save_rtstruct(data / "plan.dcm", series, AFFINE, drawn), as_point)
    found = find_cases(data)
    assert (found.errors, found.label_names) == ((), {1: "GTV"})
