"""Classic and enhanced DICOM images, as scanners and anonymisers really write them."""

import copy

import highdicom
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

from segtrial import api
from segtrial.data.facts import image_facts
from segtrial.data.formats.volume import NotOneVolume
from segtrial.data.layers import holds
from segtrial.data.layouts.scans_only import find_scans
from segtrial.data.scans import read_image, read_mask
from segtrial.errors import FileError
from segtrial.prediction.predict import predict_files
from tests.formats import named_mask, save_seg, save_series
from tests.support import blob, for_blobs, messages, save, set_up, thresholding, write_cases

IMAGE, MASK = blob()
AFFINE = np.array([[1.5, 0, 0, 10], [0, 2, 0, -20], [0, 0, 3, 30], [0, 0, 0, 1]])
TILTED = AFFINE + np.outer([0, 0.8, 0, 0], [0, 0, 1, 0])
CT = np.where(np.pad(np.ones((10, 8, 8), bool), [(1, 1), (1, 1), (0, 0)]), IMAGE - 60, -1000).astype(np.int16)


@pytest.fixture
def model(tmp_path, workspace):
    settings = for_blobs(spacing=[1.5, 2, 3])
    return thresholding(set_up(write_cases(tmp_path / "taught"), workspace, settings)[2], level=1.5)


def change_each(folder, change):
    for index, path in enumerate(sorted(folder.iterdir())):
        change(image := pydicom.dcmread(path), index)
        image.save_as(path)
    return folder


def enhanced(tmp_path, affine=AFFINE):
    series = save_series(tmp_path / "classic", IMAGE, affine, RescaleType="HU", Manufacturer="", SeriesNumber=1)
    for number, each in enumerate(series):
        each.InstanceNumber, each.ContentDate, each.ContentTime = number, "20200101", "120000"
    image = highdicom.legacy.LegacyConvertedEnhancedCTImage(series, highdicom.UID(), 2, highdicom.UID(), 1)
    image.save_as(tmp_path / "whole.dcm")
    return pydicom.dcmread(tmp_path / "whole.dcm")


def save_in_parts(folder, image, size, is_concatenation=False):
    folder.mkdir()
    for number, first in enumerate(starts := range(0, image.NumberOfFrames, size), start=1):
        part = copy.deepcopy(image)
        part.PerFrameFunctionalGroupsSequence = part.PerFrameFunctionalGroupsSequence[first : first + size]
        part.NumberOfFrames, part.SOPInstanceUID = len(part.PerFrameFunctionalGroupsSequence), highdicom.UID()
        part.PixelData = image.pixel_array[first : first + size].tobytes()
        if is_concatenation:
            part.ConcatenationUID, part.InConcatenationNumber = image.SOPInstanceUID, number
            part.InConcatenationTotalNumber = len(starts)
        part.save_as(folder / f"{number}.dcm")
    return folder


def compressed(image, compressor, scratch):
    """ITK's encoders write one slice at a time."""
    frames, writer = [], sitk.ImageFileWriter()
    writer.SetImageIO("GDCMImageIO")
    writer.SetCompressor(compressor)
    for pixels in image.pixel_array.reshape(-1, image.Rows, image.Columns):
        writer.Execute(sitk.GetImageFromArray(pixels), str(scratch / "one.dcm"), True, -1)
        one = pydicom.dcmread(scratch / "one.dcm")
        frames += pydicom.encaps.generate_frames(one.PixelData, number_of_frames=1)
    image.file_meta.TransferSyntaxUID = one.file_meta.TransferSyntaxUID
    image.add_new("PixelData", "OB", pydicom.encaps.encapsulate(frames))
    return image


def assert_reads(path, affine=AFFINE, atol=1e-5):
    scan = read_image([path])
    np.testing.assert_array_equal(scan.voxels[..., 0], IMAGE)
    np.testing.assert_allclose(scan.grid.affine, affine, atol=atol)
    assert scan.warnings == ()


@pytest.mark.parametrize(
    ("size", "is_concatenation"), [(1, False), (4, False), (7, False), (3, True), (7, True), (8, False)]
)
def test_every_slice_of_an_enhanced_image_is_read_and_referred_to(tmp_path, model, size, is_concatenation):
    folder = save_in_parts(tmp_path / "parts", enhanced(tmp_path, TILTED), size, is_concatenation)
    assert_reads(folder, TILTED)
    for wanted in ("dicom-seg", "rtstruct"):
        [written] = predict_files([model], folder, tmp_path / "out", format=wanted).outputs
        np.testing.assert_array_equal(named_mask(written, read_image([folder]))[0], MASK)
        real = {pydicom.dcmread(path).SOPInstanceUID for path in folder.iterdir()}
        file = pydicom.dcmread(written)
        referred = {each.value for each in file.iterall() if each.keyword == "ReferencedSOPInstanceUID"}
        assert referred - {file.StudyInstanceUID} == real


def test_whole_images_of_one_series_stay_apart(tmp_path):
    folder = save_in_parts(tmp_path / "parts", image := enhanced(tmp_path), 8)
    image.save_as(folder / "again.dcm")
    assert len(find_scans(folder, 1)[0]) == 2


def save_more(folder, first, *arguments, **tags):
    same = {tag: first[tag].value for tag in ("SeriesInstanceUID", "FrameOfReferenceUID")}
    save_series(folder, *arguments, **same, **tags)


@pytest.mark.parametrize(("offset_mm", "number"), [(1.5, 2), (1, 2), (0.05, 1)])
def test_two_phases_in_one_series_are_not_interleaved(tmp_path, offset_mm, number):
    first = save_series(tmp_path, IMAGE, AFFINE, AcquisitionNumber=1)[0]
    save_more(
        tmp_path, first, IMAGE + 100, AFFINE + offset_mm * np.eye(4, k=1) * [0, 0, 0, 1], AcquisitionNumber=number
    )
    with pytest.raises(NotOneVolume, match="several slices at one position"):
        read_image([tmp_path])


@pytest.mark.parametrize("parts", [([0, 2, 4, 6], [1, 3, 5, 7]), ([0, 1, 2, 3], [4, 5, 6, 7])])
def test_acquisitions_that_complete_each_other_are_one_scan(tmp_path, parts):
    first = save_series(tmp_path, IMAGE, AFFINE, parts[0], AcquisitionNumber=1)[0]
    save_more(tmp_path, first, IMAGE, AFFINE, parts[1], AcquisitionNumber=2)
    assert_reads(tmp_path)


def test_a_series_that_goes_on_with_other_pixels_is_not_cut(tmp_path):
    first = save_series(tmp_path, IMAGE, AFFINE, range(5))[0]
    save_more(tmp_path, first, IMAGE, AFFINE @ np.diag([1.1, 1.1, 1, 1]), range(5, 8))
    with pytest.raises(NotOneVolume, match="changes the size"):
        read_image([tmp_path])


def test_a_directory_of_any_name_is_ignored_and_an_empty_slice_of_a_random_name_is_not(tmp_path):
    save_series(tmp_path, IMAGE, AFFINE)
    for path, name in zip(sorted(tmp_path.iterdir()), "KQZXWRTY", strict=True):
        path.rename(path.with_name(f"{name}3XQ{name}2PM"))
    directory = pydicom.Dataset()
    directory.file_meta, directory.FileSetID = pydicom.dataset.FileMetaDataset(), "scans"
    directory.file_meta.MediaStorageSOPClassUID = pydicom.uid.MediaStorageDirectoryStorage
    directory.file_meta.MediaStorageSOPInstanceUID = highdicom.UID()
    directory.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
    directory.save_as(tmp_path / "DIRFILE", enforce_file_format=True)
    assert_reads(tmp_path)
    (tmp_path / "ZZ7Y1MNO").touch()
    with pytest.raises(FileError, match="1 file"):
        read_image([tmp_path])


@pytest.mark.parametrize("tag", ["FrameOfReferenceUID", "StudyInstanceUID", "SOPClassUID"])
def test_a_series_that_cannot_be_referred_to_is_named(tmp_path, model, tag):
    save_series(folder := tmp_path / "in" / "a", IMAGE, AFFINE)
    change_each(folder, lambda image, _: image.pop(tag))
    assert f"has no {tag}" in messages(predict_files([model], folder, tmp_path / "out", format="dicom-seg").errors)


def test_an_image_whose_slices_cannot_all_be_placed_is_refused(tmp_path):
    folder = save_in_parts(tmp_path / "parts", image := enhanced(tmp_path), 3, is_concatenation=True)
    (folder / "3.dcm").unlink()
    with pytest.raises(FileError, match="only 2 of the 3 files"):
        read_image([folder])
    first = pydicom.dcmread(next((tmp_path / "classic").iterdir()))
    first.NumberOfFrames, first.PixelData = image.NumberOfFrames, image.PixelData
    first.save_as(tmp_path / "plain.dcm")
    with pytest.raises(FileError, match="frames whose positions it does not state"):
        read_image([tmp_path / "plain.dcm"])


@pytest.mark.parametrize(("compressor", "syntax"), [("JPEG", "JPEG Lossless"), ("JPEG2000", "JPEG 2000")])
def test_compressed_images_of_both_kinds_give_their_stored_values(tmp_path, compressor, syntax):
    (scratch := tmp_path / "scratch").mkdir()
    image = compressed(enhanced(tmp_path), compressor, scratch)
    assert image.file_meta.TransferSyntaxUID.name.startswith(syntax)
    image.save_as(tmp_path / "whole.dcm")
    assert_reads(tmp_path / "whole.dcm")

    def inverted(image, _):
        compressed(image, compressor, scratch).PhotometricInterpretation = "MONOCHROME1"

    assert_reads(change_each(tmp_path / "classic", inverted))


def test_monochrome_1_and_last_digits_change_nothing(tmp_path):
    def change(image, index):
        image.PhotometricInterpretation = "MONOCHROME1"
        image.PixelSpacing = ["0.62500006" if index % 3 else "0.625"] * 2

    save_series(tmp_path, IMAGE, affine := np.diag([0.625, 0.625, 3, 1]))
    assert_reads(change_each(tmp_path, change), affine)


def test_positions_may_be_rounded_to_a_tenth_of_a_millimetre(tmp_path):
    image = enhanced(tmp_path, affine := np.diag([0.5, 0.5, 0.44, 1]))
    for frame in image.PerFrameFunctionalGroupsSequence:
        plane = frame.PlanePositionSequence[0]
        plane.ImagePositionPatient = [f"{each:.1f}" for each in plane.ImagePositionPatient]
    image.save_as(tmp_path / "whole.dcm")
    assert_reads(tmp_path / "whole.dcm", affine, atol=0.01)


@pytest.mark.parametrize("left", [lambda _: b"", lambda whole: bytes(len(whole)), lambda whole: whole[:620]])
def test_a_series_that_is_still_being_copied_gets_no_mask(tmp_path, model, left):
    save_series(folder := tmp_path / "in" / "a", IMAGE, AFFINE)
    last = sorted(folder.iterdir(), key=lambda path: pydicom.dcmread(path).ImagePositionPatient[2])[4:]
    whole = {path: path.read_bytes() for path in last}
    for path in last:
        path.write_bytes(left(whole[path]))
    done = predict_files([model], tmp_path / "in", tmp_path / "out")
    assert done.outputs == ()
    assert "lies with 4 file(s) that cannot be read" in messages(done.errors)
    for path in last:
        path.write_bytes(whole[path])
    assert_reads(folder)


@pytest.mark.parametrize("padding", [-8192, -32768])
def test_padding_far_below_air_leaves_a_scan_ct(tmp_path, padding):
    padded = np.pad(CT, [(4, 4), (0, 0), (0, 0)], constant_values=padding)
    [found] = image_facts(read_image([save(tmp_path / "a.nii", padded)])).channels
    assert (found.ct, found.low, found.deviation < 600) == (True, -1024, True)
    signed_mri = np.where(padded == padding, padding, np.abs(padded) + 300).astype(np.int16)
    assert not image_facts(read_image([save(tmp_path / "b.nii", signed_mri)])).channels[0].ct


def test_the_modality_and_a_declared_padding_count(tmp_path):
    def is_ct(name, voxels, change=lambda *_: None, **tags):
        save_series(tmp_path / name, voxels, AFFINE, **tags)
        return image_facts(read_image([change_each(tmp_path / name, change)])).channels[0].ct

    def pad(image, _):
        pixels = image.pixel_array.copy()
        pixels[:3] = 2**16 - 2000
        image.PixelData = pixels.tobytes()
        image.add_new("PixelPaddingValue", "SS", -2000)

    assert is_ct("metal", np.where(MASK, 9000, CT))
    assert not is_ct("phase", CT, Modality="MR")
    assert is_ct("padded", CT, pad)
    assert read_image([tmp_path / "padded"]).voxels.max() == CT[:, 3:].max()


def test_unlabelled_series_that_are_no_cases_are_left_out_by_name(data, workspace):
    for index in range(3):
        image, mask = blob(index)
        study = {"PatientID": f"id{index}", "FrameOfReferenceUID": highdicom.UID(), "Modality": "MR"}
        series = save_series(data / f"p{index}" / "4", image, AFFINE, **study)
        save_seg(data / f"p{index}" / "seg.dcm", series, {"gland": mask > 0})
        save_series(data / f"p{index}" / "5", 200 - image, AFFINE, **study)
        save_series(data / f"p{index}" / "7", image[::2], AFFINE @ np.diag([2, 1, 1, 1]), **study)
        save_series(data / f"p{index}" / "8", image, AFFINE, [0, 1, 2, 7], **study)
        save_series(data / f"p{index}" / "6", image, AFFINE, [0, 0, 1, 1], **study)
    save_series(data / "p9" / "4", blob(9)[0], AFFINE, PatientID="id9")
    result = api.check(data, workspace=workspace.root)
    assert (result.errors, result.labelled, result.unlabelled) == ((), 3, 1)
    assert "p0/6: has several slices at one position" in messages(result.warnings)
    assert "p0/5: is a further image" in messages(result.warnings)


def test_itk_places_the_mask_of_a_tilted_series_rightly(tmp_path, model):
    save_series(tmp_path / "in" / "a", IMAGE, TILTED)
    [written] = predict_files([model], tmp_path / "in", tmp_path / "out").outputs
    mask = sitk.ReadImage(str(written))
    places = [
        mask.TransformIndexToPhysicalPoint(index.tolist()) for index in np.argwhere(sitk.GetArrayFromImage(mask).T)
    ]
    np.testing.assert_allclose(
        np.multiply(places, [-1, -1, 1]), np.argwhere(MASK) @ TILTED[:3, :3].T + TILTED[:3, 3], atol=1e-3
    )
    asked = predict_files([model], tmp_path / "in", tmp_path / "out", format="nifti")
    assert "tilted gantry" in messages(asked.warnings)
    np.testing.assert_array_equal(read_mask(asked.outputs[0], read_image([tmp_path / "in" / "a"])).voxels, MASK)


def sloppy_directions(image, index):
    image.ImageOrientationPatient = [f"{each + 1e-6 * (index % 2):.6f}" for each in image.ImageOrientationPatient]


@pytest.mark.parametrize(
    "change",
    [
        sloppy_directions,
        lambda image, _: setattr(image, "PatientSex", "U"),
        lambda image, _: setattr(image, "PatientBirthDate", "00000000"),
        lambda image, _: image.pop("SliceThickness"),
        lambda image, _: setattr(image, "StudyDate", "anonymous"[:8]),
    ],
)
def test_a_seg_is_written_for_a_series_with_sloppy_tags(tmp_path, model, change):
    save_series(folder := tmp_path / "in" / "a", IMAGE, AFFINE)
    done = predict_files([model], change_each(folder, change), tmp_path / "out", format="dicom-seg")
    assert done.errors == ()
    np.testing.assert_array_equal(holds(named_mask(done.outputs[0], read_image([folder]))[0], [1]), MASK > 0)


def test_a_seg_is_written_for_frames_with_measures_of_their_own(tmp_path, model):
    image = enhanced(tmp_path)
    measures = image.SharedFunctionalGroupsSequence[0].pop("PixelMeasuresSequence")
    for frame in image.PerFrameFunctionalGroupsSequence:
        frame.add(measures)
    image.save_as(path := tmp_path / "whole.dcm")
    [written] = predict_files([model], path, tmp_path / "out", format="dicom-seg").outputs
    np.testing.assert_array_equal(named_mask(written, read_image([path]))[0], MASK)


RAMP_IN_HTJ2K = bytes.fromhex(
    "ff4fff5100294000000000080000000600000000000000000000000800000006000000000000000000010f0101ff500008000200000009"
    "ff52000c00020001000104044001ff5c00072088888888ff64001700014f70656e4a50482056657220302e32362e332eff90000a000000"
    "00004b0001ff93c0002de0ff7f5ffb6bff4bf5d7fe1b7d8c3f32bf627f591fa877d13f73420031b700c0002a600015600882fca0223082"
    "76004e3ae9a493c04201beb600ffd9"
)
"""6 rows of 8 pixels that count up in steps of 37, as OpenJPH encodes them. No dependency can write HTJ2K."""


@pytest.mark.parametrize("syntax", [pydicom.uid.HTJ2KLossless, pydicom.uid.HTJ2KLosslessRPCL, pydicom.uid.HTJ2K])
def test_an_enhanced_image_in_htj2k_is_read(tmp_path, syntax):
    ramp = 37 * np.arange(48, dtype=np.uint16).reshape(6, 8)
    image = enhanced(tmp_path)
    image.Rows, image.Columns, image.PixelRepresentation = *ramp.shape, 0
    image.PixelData = ramp.tobytes() * image.NumberOfFrames
    image.save_as(plain := tmp_path / "plain.dcm")
    image.file_meta.TransferSyntaxUID = syntax
    image.add_new("PixelData", "OB", pydicom.encaps.encapsulate([RAMP_IN_HTJ2K] * image.NumberOfFrames))
    image.save_as(packed := tmp_path / "packed.dcm")
    voxels = read_image([packed]).voxels
    np.testing.assert_array_equal(voxels, read_image([plain]).voxels)
    assert len(np.unique(voxels[:, :, 0])) == ramp.size
