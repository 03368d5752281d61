"""The ways in which data sets are laid out. Each is a module that lists the cases, and a line in `LAYOUTS`."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from segtrial.data.cases import MAX_CASES, Dataset, case_name
from segtrial.data.layouts.case_list import read_case_list
from segtrial.data.layouts.folders import read_folder
from segtrial.errors import FileError


class Layout(NamedTuple):
    fits: Callable[[Path], bool]
    read: Callable[[Path], Dataset]


LAYOUTS = (
    Layout(Path.is_dir, read_folder),
    Layout(Path.exists, read_case_list),
)
"""The data is read by the first layout that fits it."""


def find_cases(data: Path) -> Dataset:
    """List a data folder or a CSV case list. Reads no voxels; problems with single files become findings."""
    data = data.expanduser().resolve()
    if not data.exists():
        raise FileError(data, "does not exist. Give a data folder or a CSV case list.")
    if data.is_file() and case_name(data):
        raise FileError(data, "is a single scan. Give the folder that holds images/ and labels/.")
    if data.name.lower() == "dataset.json":
        data = data.parent
    dataset = next(layout for layout in LAYOUTS if layout.fits(data)).read(data)
    if len(dataset.cases) > MAX_CASES:
        raise FileError(data, f"has {len(dataset.cases):,} cases; the limit is {MAX_CASES:,}. Use fewer cases.")
    return dataset
