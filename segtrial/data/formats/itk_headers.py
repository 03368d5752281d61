"""What ITK does not tell of a NRRD or MetaImage header."""

import os
import re
from pathlib import Path

from segtrial.errors import FileError

_MOST_HEADER_BYTES, _MOST_DATA_FILES = 2**20, 8192
_MM_PER_UNIT = {"": 1, "mm": 1, "cm": 10, "m": 1000, "um": 1e-3, "µm": 1e-3, "μm": 1e-3, "nm": 1e-6}
_SPELLED = {"millimet": "mm", "centimet": "cm", "micro": "um", "nanomet": "nm", "met": "m"}


def data_files(path: Path) -> list[Path]:
    """The files that hold the voxels of a `.mhd` or `.nhdr` header: one, a list, or a numbered series."""
    if not (found := re.search(r"^ *(?:ElementDataFile *=|data ?file:) *(.*?) *$", _header(path), re.M | re.I)):
        return []
    names = [found[1]]
    if found[1].upper().startswith("LIST"):
        names = [line.strip() for line in found.string[found.end() :].splitlines() if line.strip()]
    elif series := re.fullmatch(r"([^%]*%0?\d?d[^%]*?) +(-?\d+) +(-?\d+) +(-?[1-9]\d*)(?: +\d)?", found[1]):
        first, last, step = map(int, series.groups()[1:])
        names = [series[1] % number for number in range(first, last + step // abs(step), step)[:_MOST_DATA_FILES]]
    return [path.parent / name for name in names if name]


def mm_per_unit(path: Path) -> list[float]:
    """For each axis of a file's space, how long its unit is. ITK takes every unit for a millimetre."""
    found = re.search(r"^(?:(?:space )?units:(?!=)|DistanceUnits *=)(.*)$", _header(path), re.M)
    units = [unit.strip(" ?").lower() for unit in re.findall(r'"([^"]*)"', found[1]) or [found[1]]] if found else []
    units = [next((short for start, short in _SPELLED.items() if unit.startswith(start)), unit) for unit in units]
    units = [unit for unit in units if unit][:3]
    if unknown := [unit for unit in units if unit not in _MM_PER_UNIT and not unit.startswith(("pixel", "voxel"))]:
        raise FileError(path, f"states lengths in '{unknown[0][:20]}'. Save it with mm, cm, m, um or nm.")
    return [_MM_PER_UNIT.get(unit, 1) for unit in (units + units[-1:] * 2 or [""] * 3)[:3]]


def states_spacing(path: Path) -> bool:
    return bool(re.search(r"^ *(Element(Spacing|Size)|space( directions)?:)", _header(path), re.M))


def _header(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(_MOST_HEADER_BYTES).replace(b"\r\n", b"\n")
    # In NRRD, an empty line parts the header from the voxels.
    return os.fsdecode(start.partition(b"\n\n")[0] if start.startswith(b"NRRD") else start)
