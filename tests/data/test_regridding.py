"""Masks and channels that have a grid of their own."""

import nibabel as nib
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from segtrial import api, library
from segtrial.data.facts import cached_mask
from segtrial.data.scans import read_image, read_mask
from segtrial.errors import FileError
from segtrial.prediction.predict import predict_files
from segtrial.prediction.saved_masks import read_by_name
from tests.formats import named_mask, save_itk, save_series, save_slicer
from tests.support import blob, for_blobs, load, messages, save, survey, thresholding

IMAGE, MASK = blob(values=(1, 2))
AFFINE = np.array([[1.5, 0, 0, 10], [0, 2, 0, -20], [0, 0, 3, 30], [0, 0, 0, 1]])
HALVED = AFFINE @ nib.affines.from_matvec(np.diag([0.5, 0.5, 1]), [-0.25, -0.25, 0])


def doubled(voxels):
    return voxels.repeat(2, 0).repeat(2, 1)


def world(shape, affine):
    return nib.affines.apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1))


@pytest.fixture
def scan(tmp_path):
    return read_image([save(tmp_path / "scan.nii", IMAGE, AFFINE)])


def test_finer_coarser_and_larger_masks_are_read_by_their_place(scan, tmp_path):
    fine = read_mask(save(tmp_path / "fine.nii", doubled(MASK), HALVED), scan)
    np.testing.assert_array_equal(fine.voxels, MASK)
    assert "resampled by its position, from 0.75x1x3 to 1.5x2x3 mm" in messages(fine.warnings)
    padded = save(tmp_path / "padded.nii", np.pad(MASK, 3), AFFINE @ nib.affines.from_matvec(np.eye(3), [-3, -3, -3]))
    np.testing.assert_array_equal(read_mask(padded, scan).voxels, MASK)
    finer_scan = read_image([save(tmp_path / "finer.nii", doubled(IMAGE), HALVED)])
    np.testing.assert_array_equal(read_mask(save(tmp_path / "m.nii", MASK, AFFINE), finer_scan).voxels, doubled(MASK))


@pytest.mark.parametrize("seed", range(5))
def test_an_oblique_mask_keeps_its_shape_and_every_speck(tmp_path, seed):
    rng, centre = np.random.default_rng(seed), AFFINE[:3, 3] + [22, 24, 21]
    scan = read_image([save(tmp_path / "scan.nii", blob(shape=(30, 24, 14))[0], AFFINE)])
    axes = Rotation.random(rng=rng).as_matrix() * 0.7
    own = nib.affines.from_matvec(axes, centre - axes @ [25, 25, 25])
    drawn = (np.linalg.norm(world((50, 50, 50), own) - centre, axis=-1) < 10).astype(np.uint8)
    drawn[25, 25, 47] = 2
    read = read_mask(save(tmp_path / "mask.nii", drawn, own), scan).voxels
    distance = np.linalg.norm(world(read.shape, AFFINE) - centre, axis=-1)
    assert (read[distance < 9.3] == 1).all()
    assert not (read[distance > 10.7] == 1).any()
    assert np.count_nonzero(read == 2) == 1


def test_only_a_drawing_beyond_the_scan_is_refused(scan, tmp_path):
    beyond, grid = np.pad(MASK, [(0, 0), (0, 0), (0, 2)]), AFFINE
    beyond[0, 0, -1] = 9
    path = save(tmp_path / "beyond.nii", beyond, grid)
    with pytest.raises(FileError, match="1 of 61 voxels lie outside"):
        read_mask(path, scan)
    np.testing.assert_array_equal(read_mask(path, scan, ignored=[9]).voxels, MASK)
    blank = save(tmp_path / "blank.nii", np.zeros((2, 2, 2), np.uint8), nib.affines.from_matvec(np.eye(3), [900] * 3))
    assert read_mask(blank, scan).voxels.shape == MASK.shape


@pytest.mark.parametrize(
    "header", [np.eye(4), np.diag([-1, -1, 1, 1]), nib.affines.from_matvec(np.eye(3), [1] * 3), None]
)
def test_a_placeholder_header_gives_way_to_that_of_the_scan(tmp_path, header):
    stored = AFFINE[:, [1, 0, 2, 3]] @ np.diag([-1, 1, 1, 1])
    scan = read_image([save(tmp_path / "scan.nii", IMAGE, stored)])
    nib.save(nib.Nifti1Image(MASK, header), tmp_path / "mask.nii")
    read = read_mask(tmp_path / "mask.nii", scan)
    np.testing.assert_array_equal(scan.as_stored(read.voxels), MASK)
    assert "states no real position" in messages(read.warnings)
    nib.save(nib.Nifti1Image(MASK[1:], header), tmp_path / "cut.nii")
    with pytest.raises(FileError, match="states no real position"):
        read_mask(tmp_path / "cut.nii", scan)


def test_segments_on_another_grid_are_resampled_unless_they_correct_a_prediction(data, workspace):
    scan = save_itk(data / "images" / "a.nrrd", IMAGE, AFFINE)
    drawn = save_slicer(data / "labels" / "a.seg.nrrd", doubled(MASK), HALVED, {1: "gland", 2: "lesion"})
    found = survey(data, workspace)
    np.testing.assert_array_equal(cached_mask(found.cases[0], workspace).values, MASK)
    assert "was resampled" in messages(found.warnings)
    with pytest.raises(FileError, match="different grid"):
        read_by_name(drawn, read_image([scan]).canvas, {1: "gland", 2: "lesion"}, ())


def test_a_channel_is_interpolated_at_its_place_in_the_patient(tmp_path):
    axes = Rotation.from_rotvec([0.1, 0.2, 0.3]).as_matrix() * 4
    own = nib.affines.from_matvec(axes, [19, -10, 41] - axes @ [7, 7, 7])
    ramp = save(tmp_path / "pet.nii", (world((14, 14, 14), own) @ [1, 2, 3]).astype(np.float32), own)
    scan = read_image([ramp, save(tmp_path / "ct.nii", IMAGE, AFFINE)])
    np.testing.assert_allclose(scan.voxels[..., 0], world(IMAGE.shape, AFFINE) @ [1, 2, 3], atol=1e-3)
    np.testing.assert_array_equal(scan.voxels[..., 1], IMAGE)
    assert "pet.nii: has another grid" in messages(scan.warnings)


def test_channels_that_do_not_lie_together_are_refused(scan, tmp_path):
    far = save(tmp_path / "far.nii", IMAGE, AFFINE + 100 * np.eye(4, k=3))
    with pytest.raises(FileError, match="hardly overlap"):
        read_image([scan.source, far])
    for name, affine in {"a": AFFINE, "b": HALVED}.items():
        save_series(tmp_path / name, IMAGE, affine)
    with pytest.raises(FileError, match="frames of reference differ"):
        read_image([tmp_path / "a", tmp_path / "b"])


def test_a_case_keeps_the_grid_of_its_mask_and_is_predicted_on_the_finest(data, workspace, tmp_path):
    for index in range(5):
        image, mask = blob(index)
        save(data / f"c{index}" / "adc.nii", image, AFFINE)
        save(data / f"c{index}" / "flair.nii", doubled(image), HALVED)
        save(data / f"c{index}" / "mask.nii", mask, AFFINE)
    prepared = library.prepare(data, for_blobs(spacing=[1.5, 2, 3]), workspace=workspace.root)
    [case, *_] = prepared.cached(prepared.data.split.labelled)
    np.testing.assert_array_equal(case.classes(), mask)
    assert case.image().shape == (*mask.shape, 2)
    outputs = predict_files([thresholding(prepared.card, level=1.5)], data, tmp_path / "out").outputs
    assert {load(path).shape for path in outputs} == {doubled(mask).shape}
    assert api.score(outputs[0], data / "c0" / "mask.nii").metrics["dice"] > 0.9


@pytest.mark.parametrize(("unit", "mm"), [("cm", 10), ("microns", 0.001), ("m", 1000), ("mm", 1)])
def test_the_units_of_a_nrrd_file_are_converted(tmp_path, unit, mm):
    plain = save_itk(tmp_path / "a.nrrd", IMAGE, AFFINE)
    line = f'space units: "{unit}" "{unit}" "{unit}"\n'.encode()
    (path := tmp_path / "b.nrrd").write_bytes(plain.read_bytes().replace(b"space origin", line + b"space origin"))
    scan = read_image([path])
    np.testing.assert_allclose(scan.grid.affine[:3], AFFINE[:3] * mm)
    # A viewer that ignores the unit saves its mask without one.
    np.testing.assert_array_equal(read_mask(save_itk(tmp_path / "m.nrrd", MASK, AFFINE), scan).voxels, MASK)


def test_a_metaimages_unit_is_converted_too(tmp_path):
    path = save_itk(tmp_path / "a.mha", IMAGE, AFFINE)
    path.write_bytes(path.read_bytes().replace(b"DimSize", b"DistanceUnits = cm\nDimSize", 1))
    assert read_image([path]).grid.spacing == pytest.approx((15, 20, 30))


def test_a_placeholder_that_fits_by_chance_places_nothing(tmp_path):
    scan = read_image([save(tmp_path / "scan.nii", IMAGE, nib.affines.from_matvec(np.eye(3), [-2, -2, -2]))])
    drawn = save_slicer(tmp_path / "a.seg.nrrd", MASK, np.eye(4), {1: "gland", 2: "lesion"})
    np.testing.assert_array_equal(named_mask(drawn, scan)[0], MASK)
    with pytest.raises(FileError, match="states no real position"):
        read_mask(save(tmp_path / "crop.nii", MASK[:8, :7, :6]), scan)


def test_a_channel_whose_origin_was_lost_is_not_shifted(tmp_path):
    files = [
        save(tmp_path / f"{origin}.nii", IMAGE, nib.affines.from_matvec(AFFINE[:3, :3], [origin] * 3))
        for origin in (-2, 0)
    ]
    with pytest.raises(FileError, match="states no real position"):
        read_image(files)


def test_a_blank_reference_is_scored_wherever_it_lies(tmp_path):
    blank = save(tmp_path / "blank.nii", 0 * MASK, nib.affines.from_matvec(AFFINE[:3, :3], [0, 0, 0]))
    rows = api.score(save(tmp_path / "marked.nii", MASK, AFFINE), blank).cases
    np.testing.assert_allclose([row.predicted_ml for row in rows], 0.009 * np.bincount(MASK.ravel())[1:])
