"""File formats. Each is a module with a reader and a writer, and a line in `FORMATS`."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from segtrial.data.formats.nifti import Nifti, nifti_origin, read_nifti, write_nifti


class Format(NamedTuple):
    file_name: re.Pattern[str]
    """Matches the names of its files. The first group is the name without the extension."""
    read: Callable[[Path], Nifti]
    """Returns the voxels, their grid, and the file's own header."""
    write: Callable[[Path, np.ndarray, Any, str], None]
    """Takes the voxels, the header of the scan whose grid they lie on, and a short text that says what made them."""
    origin: Callable[[Path], str | None]
    """Returns that text, or None for a file that segtrial did not write or that was edited since."""


FORMATS = {
    "NIfTI": Format(
        re.compile(r"(.+?)\.(nii|hdr)(\.gz){0,2}", re.IGNORECASE | re.DOTALL), read_nifti, write_nifti, nifti_origin
    ),
}


def format_of(path: Path) -> Format:
    """The format that the file's name suggests.

    A file with an unknown extension goes to the NIfTI reader, which looks at the content and says what it found.
    """
    return next((each for each in FORMATS.values() if each.file_name.fullmatch(path.name)), FORMATS["NIfTI"])
