"""Read and write NRRD and MetaImage (MHA, MHD) files, with SimpleITK."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from segtrial.data.formats import MHA, format_of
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


def grid_in(reader: sitk.ImageFileReader, path: Path) -> Grid:
    stated = reader.GetDimension()
    axes, affine = min(stated, 3), np.eye(4)
    steps = np.reshape(reader.GetDirection(), (stated, stated)) * reader.GetSpacing()
    affine[:axes, :axes], affine[:axes, 3] = steps[:axes, :axes], reader.GetOrigin()[:axes]
    with explained(path):
        return Grid(_shape(reader, path)[:3], usable(LPS @ affine))


def read(path: Path) -> Volume:
    reader = open_header(path)
    grid = grid_in(reader, path)
    with explained(path):
        voxels = sitk.GetArrayFromImage(reader.Execute())
    if voxels.dtype.kind not in "iuf":
        raise FileError(path, f"holds {voxels.dtype} voxels. Save it with real numbers, a volume for each channel.")
    if reader.GetNumberOfComponents() > 1:
        voxels = np.moveaxis(voxels, -1, 0)
    warnings = []
    if set(grid.spacing) == {1} and not _states_spacing(reader, path):
        warnings.append("states no voxel size, so 1 mm was used. Set it in the header.")
    return Volume(path, voxels.T.reshape(_shape(reader, path), order="F"), grid, header_of(grid), tuple(warnings))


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
    sitk.WriteImage(image, str(written), useCompression=True)
    written.replace(path)


def signature(path: Path) -> Signature | None:
    try:
        text = fields(open_header(path)).get(_ORIGIN_KEY)
        return signature_in(text, read(path).voxels) if text else None
    except FileError:
        return None


def _shape(reader: sitk.ImageFileReader, path: Path) -> tuple[int, ...]:
    size, components = reader.GetSize(), reader.GetNumberOfComponents()
    return checked_shape((*size, *[1] * (3 - len(size)), components) if components > 1 else size, path)


def _states_spacing(reader: sitk.ImageFileReader, path: Path) -> bool:
    if format_of(path) is not MHA:
        return reader.HasMetaDataKey("NRRD_space")
    # ITK does not tell.
    with path.open("rb") as file:
        return bool(re.search(rb"Element(Spacing|Size)", file.read(2**16)))
