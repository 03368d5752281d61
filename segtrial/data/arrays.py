"""Read NumPy's files safely from any thread.

NumPy parses their headers with `ast`, which in Python 3.11 and 3.12 now and then raises `SystemError` if another
thread uses it too. So a header is parsed as seldom as possible, and parsing is retried after that error.
"""

import functools
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")
_RETRIES = 3


def map_array(path: Path) -> np.ndarray:
    """Memory-map a .npy file for reading. The file stays open only as long as the array exists."""
    status = path.stat()
    return np.memmap(path, mode="r", **_layout(path, status.st_size, status.st_mtime_ns))


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Read every array of a .npz file."""

    def read() -> dict[str, np.ndarray]:
        with np.load(path) as stored:
            return dict(stored)

    return _with_retries(read)


@functools.lru_cache(maxsize=2**16)
def _layout(path: Path, *version: int) -> dict[str, Any]:
    """How the array is laid out in its file. `version` is only a cache key, so that a changed file is parsed again."""
    array = _with_retries(lambda: np.load(path, mmap_mode="r"))
    order = "C" if array.flags.c_contiguous else "F"
    return {"dtype": array.dtype, "shape": array.shape, "offset": array.offset, "order": order}


def _with_retries(read: Callable[[], T]) -> T:
    for _ in range(_RETRIES):
        with suppress(SystemError):
            return read()
    return read()
