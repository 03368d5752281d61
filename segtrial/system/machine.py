"""The cores of this machine, and work shared among them."""

import os
import platform
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from threadpoolctl import threadpool_limits

from segtrial.errors import InputError

Item = TypeVar("Item")
Result = TypeVar("Result")
Progress = Callable[[float], None]
"""A function that is called with the fraction of the work that is done, from 0 to 1."""

MAX_SCANS_IN_MEMORY = 8


def usable_cores() -> int:
    """The number of cores to use: the lowest limit among CPU affinity, container quota, SLURM and SEGTRIAL_THREADS."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    stated = [os.environ.get(name) for name in ("SLURM_CPUS_PER_TASK", "SEGTRIAL_THREADS")]
    if bad := [text for text in stated if text and not (text.isdecimal() and int(text))]:
        raise InputError(f"SEGTRIAL_THREADS and SLURM_CPUS_PER_TASK must be 1 or more; received '{bad[0]}'.")
    return min([allowed, *(int(text) for text in stated if text), *quota_cores()])


def quota_cores(root: Path = Path("/")) -> Iterator[int]:
    """The CPU quota of this process's control group and of each above it, in cgroups v2 or v1."""
    groups = re.findall(r"^\d+:(?:|(?:.*,)?cpu(?:,.*)?):/(.*)$", _text(root / "proc/self/cgroup"), re.MULTILINE)
    for folder in {folder for group in map(Path, groups) for folder in (group, *group.parents)}:
        new, old = root / "sys/fs/cgroup" / folder, root / "sys/fs/cgroup/cpu" / folder
        limit = _text(new / "cpu.max") or f"{_text(old / 'cpu.cfs_quota_us')} {_text(old / 'cpu.cfs_period_us')}"
        if found := re.fullmatch(r"(\d+) (\d+)", limit):
            yield max(1, round(int(found[1]) / int(found[2])))


def map_scans(
    work: Callable[[Item], Result],
    items: Sequence[Item],
    progress: Progress | None = None,
    at_once: int = MAX_SCANS_IN_MEMORY,
) -> list[Result]:
    """Apply `work` to each item on a few threads, and return the results in order.

    Threads are enough, because decompression, hashing and BLAS release the GIL.
    """
    results = []
    pool = ThreadPoolExecutor(min(usable_cores(), at_once))
    try:
        with threadpool_limits(limits=1, user_api="blas"):
            for result in pool.map(work, items):
                results.append(result)
                if progress:
                    progress(len(results) / len(items))
    finally:
        pool.shutdown(cancel_futures=True)
    return results


def ahead(work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Yield `work(item)` for each item in order. A thread computes the next result while the caller uses this one."""
    with ThreadPoolExecutor(1) as thread:
        pending = [thread.submit(work, items[0])] if len(items) > 0 else []
        for index in range(len(items)):
            if index + 1 < len(items):
                pending.append(thread.submit(work, items[index + 1]))
            yield pending.pop(0).result()


def free_memory() -> int:
    """The bytes that this process can still take, within its container's limit and its own."""
    # Imported here, because an exported model may run without psutil, and Windows lacks resource.
    import resource

    import psutil

    memory, limits = psutil.Process().memory_info(), [psutil.virtual_memory().available]
    if (container := _text(Path("/sys/fs/cgroup/memory.max"))).isdecimal():
        limits.append(int(container) - memory.rss)
    if (own := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        limits.append(own - memory.vms)
    return min(limits)


def processor_name() -> str:
    return _cpu_info("model name") or platform.processor() or platform.machine()


def processor_flags() -> set[str]:
    return set(_cpu_info("flags").split())


def _cpu_info(field: str) -> str:
    found = re.search(rf"^{field}\s*: (.+)$", _text(Path("/proc/cpuinfo")), re.MULTILINE)
    return found[1] if found else ""


def _text(path: Path) -> str:
    """The file's text, or an empty string if it cannot be read."""
    with suppress(OSError):
        return path.read_text().strip()
    return ""
