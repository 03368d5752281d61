"""DICOM, NRRD and MHA, for scans and for masks."""

import itertools
import json
import shutil

import highdicom
import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from segtrial import api, library
from segtrial.data.facts import cached_mask
from segtrial.data.layers import holds
from segtrial.data.layouts import find_cases
from segtrial.data.scans import read_image, read_mask
from segtrial.errors import FileError
from segtrial.prediction.predict import predict_files
from tests.formats import LPS, box_outlines, named_mask, save_itk, save_rtstruct, save_seg, save_series, save_slicer
from tests.support import assert_same_arrays, blob, for_blobs, messages, save, set_up, survey, thresholding, write_cases

IMAGE, MASK = blob(values=(1, 2))
AFFINE = np.array([[1.5, 0, 0, 10], [0, 2, 0, -20], [0, 0, 3, 30], [0, 0, 0, 1]])
NAMES = {1: "gland", 2: "lésion"}


def randomly_stored(rng, affine):
    orientation = np.column_stack([rng.permutation(3), rng.choice([-1, 1], 3)])
    image, mask = (nib.Nifti1Image(voxels, affine).as_reoriented(orientation) for voxels in (IMAGE, MASK))
    return np.asarray(image.dataobj), np.asarray(mask.dataobj), image.affine


def write_in(kind, root, rng, world):
    """One case. Where the format allows it, the mask is stored in another order than the scan."""
    (image, mask, affine), (_, other, other_affine) = randomly_stored(rng, world), randomly_stored(rng, world)
    if kind in ("seg", "rtstruct"):
        series = save_series(root / "images" / "a", image, affine)
        segments = {name: mask == value for value, name in NAMES.items()}
        if kind == "seg":
            return save_seg(root / "masks" / "b.dcm", series, segments)
        outlines = {name: box_outlines(inside) for name, inside in segments.items()}
        return save_rtstruct(root / "masks" / "b.dcm", series, affine, outlines)
    save_itk(root / "images" / f"a.{kind.removeprefix('seg.')}", image, affine)
    if kind == "seg.nrrd":
        return save_slicer(root / "masks" / "a.seg.nrrd", other, other_affine, NAMES)
    return save_itk(root / "masks" / f"a.{kind}", other, other_affine)


def as_itk_sees(path, like):
    return sitk.GetArrayFromImage(sitk.Resample(sitk.ReadImage(str(path)), like, interpolator=sitk.sitkNearestNeighbor))


@pytest.mark.parametrize("seed", range(4))
def test_every_format_gives_the_same_arrays_and_a_mask_on_the_scans_own_voxels(tmp_path, workspace, seed):
    rng, world, arrays = np.random.default_rng(seed), np.eye(4), []
    world[:3, :3], world[:3, 3] = Rotation.from_rotvec(rng.uniform(-0.2, 0.2, 3)).as_matrix(), rng.uniform(-99, 99, 3)
    world = world @ np.diag([1.5, 2, 3, 1])
    settings = for_blobs(fold="all", spacing=[1.5, 2, 3])
    for kind in ("nii.gz", "nrrd", "nhdr", "seg.nrrd", "mha", "mhd", "seg", "rtstruct"):
        write_in(kind, root := tmp_path / kind, rng, world)
        prepared = library.prepare(root, settings, workspace=tmp_path / f"workspace {kind}")
        [case] = prepared.cached(prepared.data.split.labelled)
        arrays.append((np.array(case.image()), np.array(case.classes())))
        np.testing.assert_equal(arrays[-1], (IMAGE[..., None], MASK), kind)

        [scan_path] = case.facts.case.images
        source = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(scan_path)) if scan_path.is_dir() else str(scan_path)
        scan, model = sitk.ReadImage(source, sitk.sitkFloat32), thresholding(prepared.card, level=1.5)
        bright = sitk.GetArrayFromImage(scan) >= 100
        for wanted in ("same", "seg.nrrd"):
            [written] = predict_files([model], root / "images", tmp_path / "out" / kind, format=wanted).outputs
            assert written.name == (
                "a.seg.nrrd" if wanted != "same" else "a.nii.gz" if scan_path.is_dir() else scan_path.name
            )
            np.testing.assert_array_equal(as_itk_sees(written, scan) == 2, bright, kind)


@pytest.fixture
def model(tmp_path, workspace):
    settings = for_blobs(spacing=[1.5, 2, 3], labels={"<b>Drüse\\": [255]})
    found = thresholding(set_up(write_cases(tmp_path / "taught", values=(255,)), workspace, settings)[2], level=1.5)
    found.content = "weights"
    return found


@pytest.mark.parametrize("slices", [range(8), [0, 1, 2, 4, 5, 6, 7]])
def test_a_written_seg_refers_to_its_series_and_reads_back_equal(model, tmp_path, slices):
    series = save_series(tmp_path / "in" / "a", IMAGE, AFFINE @ np.diag([1, -1, 1, 1]), slices, PatientName="Doe")
    [plain], [seg] = (
        predict_files([model], tmp_path / "in", tmp_path / "out", format=each).outputs for each in ("same", "dicom-seg")
    )
    scan = read_image([tmp_path / "in" / "a"])
    mask, names = named_mask(seg, scan)
    np.testing.assert_array_equal(mask, read_mask(plain, scan).voxels)
    assert (mask.max(), names) == (255, {255: "<b>Drüse/"})
    assert highdicom.seg.segread(seg).ReferencedSeriesSequence[0].SeriesInstanceUID == series[0].SeriesInstanceUID
    assert predict_files([model], tmp_path / "in", tmp_path / "out", format="dicom-seg").reused == 1
    if len(slices) == 8:
        assert [api.score(*pair).metrics["dice"] for pair in itertools.product((seg, plain), repeat=2)] == [1] * 4


def test_outputs_have_names_and_an_edited_one_is_kept(model, tmp_path):
    scan = read_image([save_itk(tmp_path / "in" / "a.nrrd", IMAGE, AFFINE)])
    [written] = predict_files([model], tmp_path / "in", tmp_path / "out", format="seg.nrrd").outputs
    edited = sitk.ReadImage(str(written))
    assert (named_mask(written, scan)[1], len(edited.GetMetaData("Segment0_Color").split())) == ({255: "<b>Drüse\\"}, 3)
    edited[0, 0, 0] = 255
    sitk.WriteImage(edited, str(written))
    saved = written.read_bytes()
    predict_files([model], tmp_path / "in", tmp_path / "out", format="seg.nrrd")
    assert written.read_bytes() == saved
    refused = predict_files([model], tmp_path / "in", tmp_path / "out", format="dicom-seg")
    assert "is no DICOM series" in messages(refused.errors)


def test_series_that_share_a_folder_are_told_apart_and_grouped_by_patient(data, workspace):
    for index in range(4):
        image, mask = blob(index)
        series = save_series(data, image, AFFINE, PatientID=f"ID-{index // 2}")
        save_seg(data / f"{9 - index}.dcm", series, {"gland": mask > 0})
    save_series(data, IMAGE, AFFINE, [0], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    result = api.check(data, workspace=workspace.root)
    assert (result.labelled, result.unlabelled, result.subjects, result.errors) == (4, 0, 2, ())
    assert "is a localiser" in messages(result.warnings)
    assert "ID-" not in result.model_dump_json()


def test_gaps_are_named_and_every_slice_keeps_its_position(tmp_path):
    series = save_series(tmp_path / "a", IMAGE, AFFINE, kept := [0, 1, 2, 4, 5, 6, 7])
    scan = read_image([tmp_path / "a"])
    assert "gaps or uneven spacing: its slices are 3 to 6 mm apart" in messages(scan.warnings)
    np.testing.assert_allclose(scan.grid.affine, AFFINE)
    np.testing.assert_array_equal(scan.voxels[:, :, kept, 0], IMAGE[:, :, kept])
    np.testing.assert_array_equal(scan.voxels[:, :, 3, 0], IMAGE[:, :, [2, 4]].mean(axis=2))
    drawn = save_seg(tmp_path / "b.dcm", series, {"gland": MASK[:, :, kept] == 1})
    np.testing.assert_array_equal(named_mask(drawn, scan)[0], MASK == 1)


def test_a_copied_slice_a_scout_and_a_tilted_gantry(tmp_path):
    tilted = AFFINE + np.outer([0, 1, 0, 0], [0, 0, 1, 0])
    uid = save_series(tmp_path, IMAGE, tilted)[0].SeriesInstanceUID
    shutil.copy(next(tmp_path.iterdir()), tmp_path / "copy.dcm")
    save_series(tmp_path, IMAGE, AFFINE[:, [0, 2, 1, 3]], [0], SeriesInstanceUID=uid)
    scan = read_image([tmp_path])
    np.testing.assert_array_equal(scan.voxels[..., 0], IMAGE)
    np.testing.assert_allclose(scan.grid.affine, tilted, atol=1e-5)
    assert "like localisers, which were left out" in messages(scan.warnings)


def test_an_enhanced_image_is_read_from_its_one_file(tmp_path):
    series = save_series(tmp_path / "slices", IMAGE, AFFINE, RescaleType="HU", Manufacturer="", SeriesNumber=1)
    for number, each in enumerate(series):
        each.InstanceNumber, each.ContentDate, each.ContentTime = number, "20200101", "120000"
    enhanced = highdicom.legacy.LegacyConvertedEnhancedCTImage(series, highdicom.UID(), 2, highdicom.UID(), 1)
    enhanced.save_as(tmp_path / "all.dcm")
    scan = read_image([tmp_path / "all.dcm"])
    np.testing.assert_array_equal(scan.voxels[..., 0], IMAGE)
    np.testing.assert_allclose(scan.grid.affine, AFFINE, atol=1e-5)


def test_series_that_are_no_one_volume_are_refused(tmp_path):
    save_series(tmp_path / "gap", IMAGE, AFFINE, [0, 1, 2, 7])
    save_series(tmp_path / "echoes", IMAGE, AFFINE, [0, 0, 1, 1])
    for _ in range(2):
        save_series(tmp_path / "two", IMAGE, AFFINE)
    for name, message in (
        ("gap", "too far to fill in"),
        ("echoes", "several slices at one"),
        ("two", "2 DICOM series"),
    ):
        with pytest.raises(FileError, match=message):
            read_image([tmp_path / name])


def test_a_mask_of_another_series_is_an_error(data, workspace, tmp_path):
    save_series(data / "images" / "a", IMAGE, AFFINE)
    other = save_series(tmp_path / "other", IMAGE, AFFINE)
    for name in ("a", "b"):
        save_seg(data / "labels" / f"{name}.dcm", other, {"gland": MASK > 0})
    text = messages(survey(data, workspace).errors)
    assert "a.dcm: refers to another series" in text
    assert "b.dcm: refers to a series that is not in" in text


def test_contours_may_have_holes_and_may_overlap(tmp_path):
    series, body, hole = save_series(tmp_path / "a", IMAGE, AFFINE), *np.zeros((2, *MASK.shape), bool)
    body[1:11, 1:9, 1:7], hole[8:10, 3:5, 2:4] = True, True
    outlines = {"gland": box_outlines(MASK == 1), "BODY": box_outlines(hole) + box_outlines(body)}
    drawn, scan = save_rtstruct(tmp_path / "b.dcm", series, AFFINE, outlines), read_image([tmp_path / "a"])
    for order in ((), ("body", "gland"), ("*", "gland"), ("gland", "body")):
        mask, names = named_mask(drawn, scan, *order)
        whole = {name.lower(): holds(mask, [value]) for value, name in names.items()}
        assert_same_arrays(whole, {"body": body & ~hole, "gland": MASK == 1})
    assert named_mask(drawn, scan, "gland")[1] == {1: "gland"}


@pytest.mark.parametrize("declared", [None, {"1": "Lésion", "4": "GLAND"}])
def test_segments_are_matched_by_name_whatever_their_numbers(data, workspace, declared):
    moved = AFFINE @ nib.affines.from_matvec(np.eye(3), [2, 2, 2])
    for index, (gland, lesion) in enumerate([(1, 2), (2, 1), (7, 3)]):
        save_itk(data / f"p{index}" / "ct.nrrd", blob(index)[0], AFFINE)
        cropped = np.array([0, gland, lesion], np.uint8)[MASK[2:6, 2:7, 2:5]]
        save_slicer(data / f"p{index}" / "Segmentation.seg.nrrd", cropped, moved, {gland: "gland", lesion: "lésion"})
    if declared:
        (data / "dataset.json").write_text(json.dumps({"labels": declared}))
    found = survey(data, workspace)
    assert (found.errors, found.label_names()) == ((), {1: "Lésion", 4: "GLAND"} if declared else NAMES)
    for case in found.cases:
        np.testing.assert_array_equal(
            cached_mask(case, workspace).values, np.array([0, 4, 1])[MASK] if declared else MASK
        )


@pytest.mark.parametrize("ending", ["nrrd", "mha"])
def test_damaged_and_giant_files_are_refused_and_content_beats_the_name(tmp_path, ending):
    content = save_itk(tmp_path / f"a.{ending}", IMAGE, AFFINE).read_bytes()
    for name in ("b.nii.gz", f"c.{ending.upper()}"):
        (tmp_path / name).write_bytes(content)
        np.testing.assert_array_equal(read_image([tmp_path / name]).voxels[..., 0], IMAGE)
    giant = content.replace(b"12 10 8", b"8000 8000 8000")
    for changed, message in ((giant, "claims 8000x8000x8000"), (content[:-200], "truncated"), (b"", "truncated")):
        (tmp_path / f"d.{ending}").write_bytes(changed)
        with pytest.raises(FileError, match=message):
            read_image([tmp_path / f"d.{ending}"])


def test_damaged_and_giant_dicom_is_refused(data, workspace):
    for name in ("giant", "cut"):
        save_series(data / name, IMAGE, AFFINE, [0, 1])
    for path in (data / "giant").iterdir():
        image = pydicom.dcmread(path)
        image.Rows = image.Columns = 60000
        image.save_as(path)
    (cut := next((data / "cut").iterdir())).write_bytes(cut.read_bytes()[:-100])
    (data / "empty.dcm").touch()
    text = messages(survey(data, workspace).errors)
    assert all(part in text for part in ("claims 60000x60000x2", f"{cut.name}: is damaged", "empty.dcm: is damaged"))


def test_a_converted_copy_is_used_in_place_of_its_original(data):
    save_series(write_cases(data) / "images" / "case0", IMAGE, AFFINE)
    found = find_cases(data)
    assert len(found.cases) == 5
    assert found.errors == ()
    assert "a NIfTI file has its name" in messages(found.warnings)


def test_the_public_seg_equals_its_twin(real_data):
    folder = real_data / "formats" / "dcmqi_seg"
    scan = read_image([folder / "ct-3slice"])
    twins = {path.stem: read_mask(path, scan).voxels for path in folder.glob("*.nrrd")}
    assert (len(twins), all(twin.any() for twin in twins.values())) == (5, True)
    np.testing.assert_array_equal(named_mask(folder / "liver.dcm", scan)[0], twins["liver_seg"])
    together, names = named_mask(folder / "partial_overlaps.dcm", scan)
    parts = [twins[f"partial_overlaps-{number}"] for number in (1, 2, 3)]
    for value, name in enumerate(("GREEN", "ORANGE", "PURPLE", "LIGHT_BLUE", "DARK_BLUE"), start=1):
        alone = named_mask(folder / "partial_overlaps.dcm", scan, name)[0]
        np.testing.assert_array_equal(alone, np.any([part == value for part in parts], axis=0))
        np.testing.assert_array_equal(holds(together, [key for key in names if names[key] == name]), alone)


def test_the_other_public_files_are_read_or_refused_for_a_reason(real_data):
    folder = real_data / "formats" / "rtutils_rtstruct"
    scan = read_image([folder])
    assert named_mask(folder / "rt.dcm", scan)[0].any()
    for name in ("invalid_reference_rt.dcm", "non_existent_reference_rt.dcm"):
        with pytest.raises(FileError, match=r"drawn on a slice that .* lacks"):
            named_mask(folder / name, scan)

    folder = real_data / "formats" / "slicer_nrrd"
    mask, names = named_mask(folder / "Segmentation.seg.nrrd", scan := read_image([folder / "CTChest4.nrrd"]))
    assert (names[1], len(names), scan.voxels[mask == 1].mean() > 100) == ("ribs", 7, True)
    layered, more = named_mask(folder / "SegmentationOverlapping.seg.nrrd", scan)
    assert (layered.ndim, len(more)) == (4, 8)
    np.testing.assert_array_equal(holds(layered, [key for key in more if more[key] == "ribs"]), mask == 1)

    folder = real_data / "formats" / "totalseg_ct_dicom"
    scan = read_image([folder / "example_ct_dicom"])
    liver = read_mask(folder / "example_seg_dicom.nii.gz", scan).voxels == 5
    assert (scan.voxels.shape, 40 < np.median(scan.voxels[liver]) < 150) == ((512, 512, 20, 1), True)


def test_a_nifti_mask_may_follow_itks_reading_of_its_scan(tmp_path):
    tilted, formless = (
        nib.Nifti1Image(IMAGE, AFFINE + np.outer([0, 1, 0, 0], [0, 0, 1, 0])),
        nib.Nifti1Image(IMAGE, None),
    )
    tilted.set_qform(AFFINE, "scanner")
    formless.header.set_zooms((1.5, 2, 3))
    for name, image, seen in (("tilted", tilted, AFFINE), ("formless", formless, LPS @ np.diag([1.5, 2, 3, 1]))):
        nib.save(image, path := tmp_path / f"{name}.nii")
        assert sitk.ReadImage(str(path)).GetOrigin() == tuple((LPS @ seen)[:3, 3])
        scan = read_image([path])
        np.testing.assert_array_equal(
            scan.as_stored(read_mask(save(tmp_path / "m.nii", MASK, seen), scan).voxels), MASK
        )


def test_a_cropped_mask_is_padded(tmp_path):
    scan, moved = read_image([save(tmp_path / "a.nii", IMAGE, AFFINE)]), nib.Nifti1Image(MASK, AFFINE).slicer[2:7, 1:8]
    nib.save(moved.as_reoriented([[1, -1], [2, 1], [0, -1]]), tmp_path / "b.nii")
    np.testing.assert_array_equal(read_mask(tmp_path / "b.nii", scan).voxels, MASK)
    whole = save(tmp_path / "c.nii", MASK, AFFINE)
    assert (
        api.score(whole, tmp_path / "b.nii").metrics["dice"]
        == api.score(tmp_path / "b.nii", whole).metrics["dice"]
        == 1
    )


def test_score_numbers_segments_as_training_does_and_a_plain_mask_among_them_is_refused(data, tmp_path):
    for index, (gland, lesion) in enumerate([(1, 2), (2, 1)]):
        save_itk(data / "images" / f"c{index}.nrrd", blob(index)[0], AFFINE)
        drawn = np.array([0, gland, lesion], np.uint8)[MASK]
        save_slicer(data / "labels" / f"c{index}.seg.nrrd", drawn, AFFINE, {gland: "gland", lesion: "lésion"})
    save(tmp_path / "out" / "c1.nii.gz", MASK, AFFINE)
    for references in (data, data / "labels", shutil.copytree(data / "labels", tmp_path / "copy")):
        assert api.score(tmp_path / "out", references).metrics["dice"] == 1
    for folder, voxels in (("images", IMAGE), ("labels", MASK)):
        save_itk(data / folder / "plain.nrrd", voxels, AFFINE)
    assert "plain.nrrd: has plain numbers" in messages(find_cases(data).errors)


def test_a_series_in_two_folders_is_an_error_and_an_archives_masks_find_their_patients(data):
    for number in range(2):
        uid = save_series(data / f"PANCREAS_000{number}" / "study 1" / "3.0-x", IMAGE, AFFINE)[0].SeriesInstanceUID
        save(data / "labels-02-05-2017" / f"label000{number}.nii.gz", MASK, AFFINE)
    assert [case.label.name for case in find_cases(data).cases] == ["label0000.nii.gz", "label0001.nii.gz"]
    save_series(data / "rest", IMAGE, AFFINE, [0], SeriesInstanceUID=uid)
    assert "holds a series that is also in" in messages(find_cases(data).errors)
