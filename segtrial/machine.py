"""The cores of this machine, and work shared among them."""

import os
import platform
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from threadpoolctl import threadpool_limits

Item = TypeVar("Item")
Result = TypeVar("Result")
Progress = Callable[[float], None]
"""Told the share of the work that is done, from 0 to 1."""

MAX_SCANS_IN_MEMORY = 8


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_scans(work: Callable[[Item], Result], items: Sequence[Item], progress: Progress | None = None) -> list[Result]:
    """`work` for each item, in order, on a few threads: decompression, hashing and BLAS free the GIL."""
    results = []
    pool = ThreadPoolExecutor(min(usable_cores(), MAX_SCANS_IN_MEMORY))
    try:
        with threadpool_limits(limits=1, user_api="blas"):
            for result in pool.map(work, items):
                results.append(result)
                if progress:
                    progress(len(results) / len(items))
    finally:
        pool.shutdown(cancel_futures=True)
    return results


def processor_name() -> str:
    return _cpu_info("model name") or platform.processor() or platform.machine()


def processor_flags() -> set[str]:
    return set(_cpu_info("flags").split())


def _cpu_info(field: str) -> str:
    with suppress(OSError):
        if found := re.search(rf"^{field}\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return found[1]
    return ""
