"""Read and write NRRD and MetaImage (MHA, MHD) files, with SimpleITK."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from segtrial.data.formats import MHA, format_of
from segtrial.data.formats.itk_headers import mm_per_unit, states_spacing
from segtrial.data.formats.nifti import grid_of
from segtrial.data.formats.volume import (
    AGAIN,
    LPS,
    Output,
    Signature,
    Volume,
    checked_shape,
    header_of,
    signature_in,
    signed,
    usable,
)
from segtrial.data.geometry import Grid
from segtrial.errors import FileError

_ORIGIN_KEY = "segtrial"
# ITK's warnings go straight to the terminal, and may quote a DICOM file's tags.
sitk.ProcessObject.SetGlobalWarningDisplay(False)


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, TypeError) as error:
        # ITK's messages begin with places in its own source, and end with the cause.
        cause = re.sub(r"^.*(?:ERROR: |\): |\] )", "", str(error).strip().splitlines()[-1])
        raise FileError(path, f"is truncated or corrupt ({cause[:200]}). {AGAIN}") from error


def open_header(path: Path) -> sitk.ImageFileReader:
    """Read a file's header and check it against the size limits, without reading any voxel."""
    reader = sitk.ImageFileReader()
    reader.SetImageIO("MetaImageIO" if format_of(path) is MHA else "NrrdImageIO")
    with explained(path):
        reader.SetFileName(str(path))
        reader.ReadImageInformation()
    _shape(reader, path)
    return reader


def fields(reader: sitk.ImageFileReader) -> dict[str, str]:
    return {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()}


def grids_in(reader: sitk.ImageFileReader, path: Path) -> tuple[Grid, ...]:
    """The file's grid and, if its unit is not the millimetre, where programs that are built on ITK show it."""
    stated = reader.GetDimension()
    axes, affine = min(stated, 3), np.eye(4)
    steps = np.reshape(reader.GetDirection(), (stated, stated)) * reader.GetSpacing()
    affine[:axes, :axes], affine[:axes, 3] = steps[:axes, :axes], reader.GetOrigin()[:axes]
    with explained(path):
        in_itk = Grid(_shape(reader, path)[:3], usable(LPS @ affine))
    if set(units := mm_per_unit(path)) == {1}:
        return (in_itk,)
    return Grid(in_itk.shape, np.diag([*units, 1]) @ in_itk.affine), in_itk


def read(path: Path) -> Volume:
    reader = open_header(path)
    grid, *others = grids_in(reader, path)
    with explained(path):
        voxels = sitk.GetArrayFromImage(reader.Execute())
    if voxels.dtype.kind not in "iuf":
        raise FileError(path, f"holds {voxels.dtype} voxels. Save it with real numbers, a volume for each channel.")
    if reader.GetNumberOfComponents() > 1:
        voxels = np.moveaxis(voxels, -1, 0)
    warnings = []
    if set(grid.spacing) == {1} and not states_spacing(path):
        warnings.append("states no voxel size, so 1 mm was used. Set it in the header.")
    return Volume(
        path, voxels.T.reshape(_shape(reader, path), order="F"), grid, header_of(grid), tuple(warnings), tuple(others)
    )


def write(path: Path, output: Output, more_fields: Mapping[str, str] | None = None) -> None:
    grid, is_vector = grid_of(output.header, output.voxels.shape[:3], path)[0], output.voxels.ndim == 4
    image, affine = sitk.GetImageFromArray(np.swapaxes(output.voxels, 0, 2), is_vector), LPS @ grid.affine
    image.SetSpacing(grid.spacing)
    image.SetDirection((affine[:3, :3] / grid.spacing).ravel().tolist())
    image.SetOrigin(affine[:3, 3].tolist())
    for key, text in {_ORIGIN_KEY: signed(output.voxels, output.origin, output.edited), **(more_fields or {})}.items():
        image.SetMetaData(key, text)
    # ITK knows the endings in lower case only.
    written = path.with_suffix(path.suffix.lower())
    try:
        sitk.WriteImage(image, str(written), useCompression=True)
        # ITK reports no error if the disk fills up while it closes the file.
        is_whole = np.array_equal(read(written).voxels.reshape(output.voxels.shape), output.voxels, equal_nan=True)
    except (RuntimeError, FileError):
        is_whole = False
    if not is_whole:
        _raise_cause(written, output.voxels.nbytes)
    written.replace(path)


def _raise_cause(path: Path, size: int) -> None:
    """ITK does not say why a file could not be written. Python does, when it tries."""
    try:
        with path.open("ab") as file:
            file.write(bytes(size + 2**16))
    except OSError as error:
        error.filename = str(path)
        raise
    raise FileError(path.name, "could not be written whole. Check the disk, and run the command again.")


def signature(path: Path) -> Signature | None:
    try:
        text = fields(open_header(path)).get(_ORIGIN_KEY)
        return signature_in(text, read(path).voxels) if text else None
    except FileError:
        return None


def _shape(reader: sitk.ImageFileReader, path: Path) -> tuple[int, ...]:
    size, components = reader.GetSize(), reader.GetNumberOfComponents()
    return checked_shape((*size, *[1] * (3 - len(size)), components) if components > 1 else size, path)
