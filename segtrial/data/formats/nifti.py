"""Read and write NIfTI files. A file's content decides how it is read, never its name.

nibabel parses the header, but the voxels are read here and not by `nibabel.load`. That way a file is decompressed by
ISA-L, which is faster than zlib, its checksum is verified, and a name that misstates its compression does no harm.
"""

import bz2
import io
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from isal import igzip, isal_zlib
from nibabel.spatialimages import HeaderDataError

from segtrial.data.formats.volume import (
    AGAIN,
    LPS,
    SIGNATURE,
    Output,
    Signature,
    Volume,
    checked_shape,
    signature_in,
    signed,
    usable,
)
from segtrial.data.geometry import Grid
from segtrial.errors import FileError
from segtrial.storage.records import atomic_write
from segtrial.text import format_size

_MAX_EXTRA_BYTES = 2**28
_MM_PER_UNIT = {1: 1000.0, 3: 0.001}
_GEOMETRY_FIELDS = (
    *("qform_code", "sform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y"),
    *("qoffset_z", "srow_x", "srow_y", "srow_z", "xyzt_units", "dim_info"),
)
_BROKEN_STREAM: tuple[Any, ...] = (OSError, EOFError, isal_zlib.error)
_UNREADABLE: tuple[Any, ...] = (FileError, HeaderDataError, *_BROKEN_STREAM)
_SAME_SIZE = 0.01


@np.errstate(invalid="ignore", over="ignore")
def read_nifti(path: Path, content: bytes | None = None) -> Volume:
    """Read NIfTI-1, NIfTI-2 or a `.hdr`/`.img` pair.

    If `content` is given, it is read instead of the file, and `path` is only used in messages.
    """
    try:
        with ExitStack() as files:
            stream = files.enter_context(_opened(path, content))
            header = _read_header(stream, path)
            shape = _checked_shape(header, path)
            grid, others, warnings = grid_of(header, shape[:3], path)
            position, offset = stream.tell(), header.get_data_offset()
            if header["magic"] not in (b"n+1", b"n+2"):
                if content is not None:
                    raise FileError(path, "is a header without voxels. Send a .nii or .nii.gz file.")
                stream, position = files.enter_context(_opened(voxel_file(path))), 0
            elif offset == 0:
                offset = position + 4
            if not position <= offset <= _MAX_EXTRA_BYTES:
                raise FileError(path, f"has a damaged header (voxels at byte {offset}). {AGAIN}")
            stream.read(offset - position)
            voxels = _read_voxels(stream, header, shape)
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise FileError(path, f"cannot be opened ({error.strerror}). Check its path and permissions.") from error
    except _BROKEN_STREAM as error:
        raise FileError(path, f"is truncated or corrupt ({error}). {AGAIN}") from error
    except (HeaderDataError, KeyError, ValueError, OverflowError) as error:
        raise FileError(path, f"has a damaged header ({error}). {AGAIN}") from error
    return Volume(path, voxels, grid, header, tuple(warnings), others)


def write(path: Path, output: Output) -> None:
    write_nifti(path, output.voxels, output.header, output.origin, output.edited)


def voxel_file(path: Path) -> Path:
    """The `.img` beside a `.hdr`; any other file holds its own voxels."""
    stem, dot, ending = path.name.lower().rpartition(".hdr")
    if not dot or ending not in ("", ".gz"):
        return path
    beside = [path.with_name(path.name[: len(stem)] + end) for end in (".img", ".IMG", ".img.gz", ".IMG.GZ")]
    return next((file for file in beside if file.exists()), beside[2 if ending else 0])


def encode_nifti(
    voxels: np.ndarray, like: nib.Nifti1Header, compress: bool = True, origin: str = "", edited: bool = False
) -> bytes:
    """The bytes of a file with the qform, sform, codes and units of `like`. `voxels` is (i, j, k) or (i, j, k, n)."""
    kind = nib.Nifti2Image if isinstance(like, nib.Nifti2Header) else nib.Nifti1Image
    content = io.BytesIO()
    with igzip.IGzipFile(fileobj=content, mode="wb", mtime=0) if compress else nullcontext(content) as stream:
        kind(*_content(voxels, like, kind.header_class(), origin, edited)).to_stream(stream)
    return content.getvalue()


def write_nifti(path: Path, voxels: np.ndarray, like: nib.Nifti1Header, origin: str = "", edited: bool = False) -> None:
    """Write in the form that the name asks for: `.nii`, `.nii.gz` or a `.hdr`/`.img` pair.

    `origin` and `edited` are as in `Output`.
    """
    if voxel_file(path) == path:
        with atomic_write(path) as file:
            file.write(encode_nifti(voxels, like, path.suffix.lower() == ".gz", origin, edited))
        return
    kind = nib.Nifti2Pair if isinstance(like, nib.Nifti2Header) else nib.Nifti1Pair
    header, image = io.BytesIO(), io.BytesIO()
    pair = kind(*_content(voxels, like, kind.header_class(), origin, edited))
    pair.to_file_map(kind.make_file_map({"header": header, "image": image}))
    for target, content in ((voxel_file(path), image.getvalue()), (path, header.getvalue())):
        with atomic_write(target) as file:
            file.write(igzip.compress(content, mtime=0) if target.suffix.lower() == ".gz" else content)


def signature(path: Path) -> Signature | None:
    try:
        with _opened(path) as stream:
            if SIGNATURE.encode() not in _read_header(stream, path)["descrip"].item():
                return None
        file = read_nifti(path)
    except _UNREADABLE:
        return None
    return signature_in(file.header["descrip"].item().decode("latin-1"), file.voxels)


read = read_nifti


def _content(
    voxels: np.ndarray, like: nib.Nifti1Header, header: Any, origin: str, edited: bool
) -> tuple[np.ndarray, None, Any]:
    if like["dim"][0] == 2 and voxels.ndim == 3:
        voxels = voxels[:, :, 0]
    voxels = np.asfortranarray(voxels)
    header["descrip"] = signed(voxels, origin, edited).encode()
    header.set_data_dtype(voxels.dtype)
    header.set_data_shape(voxels.shape)
    header["pixdim"][:4] = like["pixdim"][:4]
    for field in _GEOMETRY_FIELDS:
        header[field] = like[field]
    # With no affine of its own, nibabel leaves the header's geometry exactly as it is.
    return voxels, None, header


@contextmanager
def _opened(path: Path, content: bytes | None = None) -> Iterator[Any]:
    with ExitStack() as files:
        stream: Any = files.enter_context(path.open("rb") if content is None else io.BytesIO(content))
        # Decompress up to twice, because running `gzip *` on a folder of .nii.gz files is a common mistake.
        for _ in range(2):
            magic = stream.read(3)
            stream.seek(0)
            if magic == b"\x1f\x8b\x08":
                stream = files.enter_context(igzip.IGzipFile(fileobj=stream, mode="rb"))
            elif magic == b"BZh":
                stream = files.enter_context(bz2.BZ2File(stream))
        yield stream


def _read_header(stream: Any, path: Path) -> nib.Nifti1Header:
    block = stream.read(348)
    if not block:
        raise FileError(path, f"is empty. {AGAIN}")
    sizes = {int.from_bytes(block[:4], "little"), int.from_bytes(block[:4], "big")}
    if not sizes & {348, 540}:
        raise FileError(path, _what_else(block))
    kind, size = (nib.Nifti1Header, 348) if 348 in sizes else (nib.Nifti2Header, 540)
    block += stream.read(size - 348)
    if len(block) < size:
        raise EOFError("it ends inside the header")
    header = kind(block, check=False)
    if header["magic"] not in (b"n+1", b"n+2", b"ni1", b"ni2"):
        # Analyze 7.5 has the same layout, but other content where NIfTI keeps its geometry.
        header["qform_code"] = header["sform_code"] = header["xyzt_units"] = 0
        if voxel_file(path) == path:
            raise HeaderDataError("no NIfTI signature")
    header["pixdim"][0] = -1 if header["pixdim"][0] < 0 else 1
    header["pixdim"][1:4] = np.abs(header["pixdim"][1:4])
    return header


def _what_else(start: bytes) -> str:
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the scan. Run `git lfs pull`."
    return f"is not a NIfTI file, whatever its name. {AGAIN}"


def _checked_shape(header: nib.Nifti1Header, path: Path) -> tuple[int, ...]:
    shape = checked_shape([int(size) for size in header.get_data_shape()], path)
    if header.get_data_dtype().kind not in "iuf":
        kind = header.get_value_label("datatype")
        raise FileError(path, f"holds {kind} voxels. Save it with real numbers, a volume for each channel.")
    return shape


def _read_voxels(stream: Any, header: nib.Nifti1Header, shape: tuple[int, ...]) -> np.ndarray:
    voxels = np.empty(math.prod(shape), header.get_data_dtype())
    buffer, filled = voxels.view(np.uint8).data, 0
    while filled < len(buffer):
        count = stream.readinto(buffer[filled : filled + 2**22])
        if not count:
            raise EOFError(f"{filled:,} of {len(buffer):,} bytes of voxels")
        filled += count
    # gzip checks its checksum only when it is read to the end.
    stream.read(2**20)
    slope, intercept = header.get_slope_inter()
    if slope is not None and (slope, intercept) != (1, 0):
        voxels = voxels.astype(np.float32 if voxels.itemsize <= 2 else np.float64)
        voxels *= slope
        voxels += intercept
    return voxels.reshape(shape, order="F")


def grid_of(header: nib.Nifti1Header, shape: tuple[int, ...], path: Path) -> tuple[Grid, tuple[Grid, ...], list[str]]:
    """The grid that a header states, those that other programs may read from it, and warnings."""
    to_mm = np.diag([_MM_PER_UNIT.get(int(header["xyzt_units"]) % 8, 1.0)] * 3 + [1.0])
    sized = header.copy()
    for axis, size in enumerate(shape):
        if size == 1 and not header["pixdim"][axis + 1] > 0:
            sized["pixdim"][axis + 1] = 1
    forms, warnings = {}, []
    for name, read in (("sform", sized.get_sform), ("qform", sized.get_qform)):
        if header[f"{name}_code"] > 0:
            try:
                forms[name] = Grid(shape, to_mm @ usable(read()))
            except (ValueError, HeaderDataError):
                warnings.append(f"has an unusable {name}, which was ignored. Check the scan's orientation.")
    if not forms:
        try:
            grid = Grid(shape, to_mm @ usable(sized.get_base_affine()))
        except ValueError:
            raise FileError(path, "states no voxel size. Set pixdim, qform or sform in its header.") from None
        used = "its voxel sizes were used, with axes taken as left, front, head"
        as_in_itk = Grid(shape, LPS @ np.diag([*grid.spacing, 1]))
        return grid, (as_in_itk,), [*warnings, f"has neither qform nor sform; {used}. Set one if that is wrong."]
    grid, *others = forms.values()
    sizes = sized["pixdim"][1:4] * to_mm[0, 0]
    stated = np.isfinite(sizes).all() and sizes.min() > 0
    if "sform" in forms and stated and not np.allclose(sizes, grid.spacing, rtol=_SAME_SIZE):
        # ITK takes the voxel size from pixdim, and so does segtrial where the sform has none of its own.
        resized = Grid(shape, grid.affine @ np.diag([*(sizes / grid.spacing), 1]))
        found = (
            f"has a pixdim of {format_size(sizes)} mm and an sform of {format_size(grid.spacing)} mm, which disagree"
        )
        if np.allclose(grid.spacing, to_mm[0, 0], rtol=1e-4):
            best = forms.get("qform", resized)
            return best, (resized, grid), [*warnings, f"{found}; the pixdim was used, as in ITK."]
        if not others:
            return grid, (resized,), [*warnings, f"{found}; the sform was used. Correct the one that is wrong."]
    if others and grid.offset(others[0])[1] > 0.5:
        warnings.append(f"has a qform and an sform up to {grid.offset(others[0])[0]:.3g} mm apart; the sform was used.")
    return grid, tuple(others), warnings
