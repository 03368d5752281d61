import gzip
import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest

from segtrial.data.formats.nifti import read_nifti, write_nifti
from segtrial.data.intensity import describe
from segtrial.data.scans import read_image, read_mask
from segtrial.errors import FileError
from tests.support import blob, load, messages, save, survey, write_cases

IMAGE, MASK = blob()
AFFINE = np.array([[1.5, 0, 0, 10], [0, 2, 0, -20], [0, 0, 3, 30], [0, 0, 0, 1]])


def edited(path, **fields):
    """Change header fields of an uncompressed file, with none of nibabel's repairs."""
    content = path.read_bytes()
    header = nib.Nifti1Header(content[:348], check=False)
    for name, value in fields.items():
        header[name] = value
    path.write_bytes(header.binaryblock + content[348:])
    return path


def big_endian(folder):
    image = nib.Nifti1Image(IMAGE, AFFINE, nib.Nifti1Header(endianness=">"), dtype=">i2")
    nib.save(image, folder / "a.nii")
    assert nib.load(folder / "a.nii").header.endianness == ">"
    return folder / "a.nii"


def rewritten(path, change):
    path.write_bytes(change(path.read_bytes()))
    return path


FORMS = {
    "nii": lambda folder: save(folder / "a.nii", IMAGE, AFFINE),
    "nifti-2": lambda folder: save(folder / "a.nii.gz", IMAGE, AFFINE, nib.Nifti2Image),
    "pair": lambda folder: save(folder / "a.hdr", IMAGE, AFFINE, nib.Nifti1Pair),
    "gzipped pair": lambda folder: save(folder / "a.hdr.gz", IMAGE, AFFINE, nib.Nifti1Pair),
    "big-endian": big_endian,
    **{
        kind: lambda folder, kind=kind: save(folder / "a.nii", IMAGE.astype(kind), AFFINE)
        for kind in ("uint8", "uint16", "int32", "int64", "float32", "float64")
    },
    "scaled": lambda folder: edited(save(folder / "a.nii", 2 * IMAGE + 8, AFFINE), scl_slope=0.5, scl_inter=-4),
    "zero slope": lambda folder: edited(save(folder / "a.nii", IMAGE, AFFINE), scl_slope=0, scl_inter=0),
    "metres": lambda folder: edited(save(folder / "a.nii", IMAGE, np.diag([1e-3] * 3 + [1]) @ AFFINE), xyzt_units=9),
    "microns": lambda folder: edited(save(folder / "a.nii", IMAGE, np.diag([1e3] * 3 + [1]) @ AFFINE), xyzt_units=3),
    "gzip named nii": lambda folder: rewritten(save(folder / "a.nii", IMAGE, AFFINE), gzip.compress),
    "plain named gz": lambda folder: rewritten(save(folder / "a.nii.gz", IMAGE, AFFINE), gzip.decompress),
    "gzipped twice": lambda folder: rewritten(save(folder / "a.nii.gz", IMAGE, AFFINE), gzip.compress),
    "trailing axis": lambda folder: save(folder / "a.nii", IMAGE[..., None], AFFINE),
    "qform only": lambda folder: edited(save(folder / "a.nii", IMAGE, AFFINE), qform_code=1, sform_code=0),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_the_same_and_is_written_back_on_its_grid(tmp_path, form):
    scan = read_image([path := FORMS[form](tmp_path)])
    np.testing.assert_array_equal(scan.voxels[..., 0], IMAGE)
    np.testing.assert_allclose(scan.grid.affine, AFFINE, rtol=1e-5)
    assert not scan.warnings
    write_nifti(written := tmp_path / "out" / path.name, MASK, scan.header)
    np.testing.assert_array_equal(load(written), MASK)
    np.testing.assert_array_equal(read_mask(written, like=scan).voxels, MASK)


def test_missing_or_disagreeing_forms_warn_which_was_used(tmp_path):
    scan = read_image([edited(save(tmp_path / "a.nii", IMAGE, AFFINE), qform_code=0, sform_code=0)])
    assert "neither qform nor sform; its voxel sizes were used" in messages(scan.warnings)
    assert scan.grid.spacing == (1.5, 2, 3)
    scan = read_image([edited(save(tmp_path / "a.nii", IMAGE, AFFINE), qform_code=1, qoffset_x=50)])
    assert "40 mm apart; the sform was used" in messages(scan.warnings)
    np.testing.assert_array_equal(scan.grid.affine, AFFINE)


@pytest.mark.parametrize(
    ("stored", "read"),
    [((6, 5, 4, 3), (6, 5, 4, 3)), ((6, 5, 4, 1, 2), (6, 5, 4, 2)), ((6, 5), (6, 5, 1, 1)), ((6, 5, 1), (6, 5, 1, 1))],
)
def test_channels_and_single_slices(tmp_path, stored, read):
    voxels = np.random.default_rng(0).random(stored).astype(np.float32)
    np.testing.assert_array_equal(read_image([save(tmp_path / "a.nii", voxels)]).voxels, voxels.reshape(read))


def test_a_different_channel_count_gives_both_counts(data, workspace):
    save(write_cases(data) / "images" / "case0.nii.gz", np.stack([IMAGE] * 3, axis=-1))
    assert "case0.nii.gz: has 3 channel(s), but most cases have 1" in messages(survey(data, workspace).errors)


def test_voxels_that_are_not_finite_are_counted_and_filled(tmp_path):
    voxels = IMAGE.astype(np.float32) + 5
    voxels[0, 0, :3] = np.nan, np.inf, -np.inf
    scan = read_image([save(tmp_path / "a.nii", voxels)])
    assert "3 NaN or infinite voxels" in messages(scan.warnings)
    assert (scan.voxels[0, 0, :3] == 5).all()


def test_a_constant_channel_warns_and_an_image_with_nothing_left_is_refused(tmp_path):
    scan = read_image([save(tmp_path / "a.nii", np.stack([IMAGE, 0 * IMAGE], axis=-1))])
    assert "channel 1 is constant" in messages(scan.warnings)
    for value, message in ((7, "one value throughout"), (np.nan, "only NaN")):
        with pytest.raises(FileError, match=message):
            read_image([save(tmp_path / "a.nii", np.full((4, 4, 4), value, np.float32))])


@pytest.mark.parametrize("noise", [1e-8, 1e-6, 1e-4])
def test_affines_that_differ_by_rounding_are_one_grid(tmp_path, noise):
    image, mask = blob(shape=(512, 512, 4))
    affine = np.diag([0.7, 0.7, 5, 1])
    scan = read_image([save(tmp_path / "a.nii", image, affine)])
    affine[:3] += noise
    np.testing.assert_array_equal(read_mask(save(tmp_path / "b.nii", mask, affine), like=scan).voxels, mask)


def test_a_mask_in_another_axis_order_is_on_the_same_grid(tmp_path):
    scan = read_image([save(tmp_path / "a.nii", IMAGE, AFFINE)])
    nib.save(nib.Nifti1Image(MASK, AFFINE).as_reoriented([[2, -1], [0, 1], [1, -1]]), tmp_path / "b.nii")
    np.testing.assert_array_equal(read_mask(tmp_path / "b.nii", like=scan).voxels, MASK)


@pytest.mark.parametrize(
    ("mask", "affine", "offset"),
    [
        (MASK, AFFINE + 0.75 * np.eye(4, k=3), "0.75 mm"),
        (MASK, AFFINE @ np.diag([-1, 1, 1, 1]), "16.5 mm"),
    ],
)
def test_a_mask_of_the_same_size_in_another_place_is_refused_with_the_offset(tmp_path, mask, affine, offset):
    scan = read_image([save(tmp_path / "a.nii", IMAGE, AFFINE)])
    with pytest.raises(FileError, match=rf"b\.nii: is on a different grid from .*a\.nii.* {offset} apart"):
        read_mask(save(tmp_path / "b.nii", mask, affine), like=scan)


def test_all_bad_files_are_listed_in_one_go(data, workspace):
    damages = {
        "truncated or corrupt": lambda content: content[: len(content) // 2],
        "is empty": lambda content: b"",
        "not a NIfTI file": lambda content: b"hello, this is text\n" * 40,
        "CRC": lambda content: content[:-8] + bytes(4) + content[-4:],
        "bytes of voxels": lambda content: gzip.decompress(content)[:-10],
    }
    write_cases(data, 6)
    for index, damage in enumerate(damages.values()):
        rewritten(data / "images" / f"case{index}.nii.gz", damage)
    rewritten(data / "labels" / "case0.nii.gz", lambda content: b"")
    found = survey(data, workspace)
    errors = {error.file: error.message for error in found.errors}
    for index, message in enumerate(damages):
        assert message in errors[str(data / "images" / f"case{index}.nii.gz")]
    assert (len(errors), [case.name for case in found.cases]) == (6, ["case5"])


def test_a_damaged_header_is_read_or_refused_but_never_crashes(tmp_path):
    clean, rng, refused = save(tmp_path / "a.nii", IMAGE, AFFINE).read_bytes(), np.random.default_rng(0), 0
    for _ in range(1500):
        content = np.frombuffer(clean, np.uint8).copy()
        content[rng.integers(0, 348, 6)] = rng.choice([0, 127, 128, 255, rng.integers(256)], 6)
        try:
            assert read_nifti(tmp_path / "a.nii", content.tobytes()).voxels.ndim == 4
        except FileError:
            refused += 1
    assert 100 < refused < 1400


@pytest.mark.skipif(sys.platform != "linux", reason="needs an enforced address-space limit")
def test_a_giant_header_is_refused_under_a_memory_cap(data, workspace):
    edited(save(data / "images" / "giant.nii", IMAGE), dim=[3, 30000, 30000, 30000, 1, 1, 1, 1])
    command = [
        "sh",
        "-c",
        'ulimit -v 2000000; OPENBLAS_NUM_THREADS=1 exec "$@"',
        "sh",
        sys.executable,
        "-m",
        "segtrial",
    ]
    done = subprocess.run([*command, "check", data, "--workspace", workspace.root], capture_output=True, text=True)
    assert done.returncode == 2
    assert "giant.nii: claims 30000x30000x30000 voxels; the limits are" in done.stderr


def test_ct_is_told_from_mri_without_a_name():
    rng = np.random.default_rng(0)
    ct = rng.choice([-1000, -100, 50, 400], (20, 20, 20, 1), p=[0.5, 0.15, 0.3, 0.05]) + rng.normal(
        0, 9, (20, 20, 20, 1)
    )
    padded, mri = np.where(rng.random(ct.shape) < 0.2, -3024, ct), (ct + 1050) * 1000
    volumes = [ct, ct.clip(-125, 275), padded, mri, (mri - mri.mean()) / mri.std()]
    assert [describe(volume)[0].ct for volume in volumes] == [True, True, True, False, False]


def test_every_odd_public_file_is_read_as_nibabel_reads_it(real_data):
    files = sorted((real_data / "odd_nifti").glob("*/*.nii*"))
    assert len(files) == 10
    for file in files:
        scan, expected = read_image([file]), nib.as_closest_canonical(nib.load(file))
        voxels = expected.get_fdata().reshape(scan.voxels.shape)
        finite = np.isfinite(voxels)
        np.testing.assert_allclose(scan.voxels[finite], voxels[finite], rtol=1e-5)
        np.testing.assert_allclose(scan.grid.affine, expected.affine, atol=1e-4)
        assert ("NaN" in messages(scan.warnings)) == (not finite.all())
