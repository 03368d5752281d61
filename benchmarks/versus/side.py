"""What both sides share. It imports neither library, since each side has an environment of its own."""

import json
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

SPACING_MM = (1.5, 1.5, 2.0)
STEP_PATCH, STEP_BATCH, STEP_CLASSES = (32, 48, 32), 2, 3
STEP_LEVELS = [{"channels": count, "stride": [2] * 3, "kernel": [3] * 3} for count in (32, 64, 96)]


def median_seconds(work: Callable[[], Any], repeats: int) -> float:
    """After one call that warms caches and compiles."""
    work()
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds)


def median_step_seconds(step: Callable[[], Any], wait: Callable[[list], Any], steps: int) -> float:
    """Time runs of `steps` steps, each until `wait` has the steps' results, since a GPU works behind the host."""
    return median_seconds(lambda: wait([step() for _ in range(steps)]), 5) / steps


def peak_mb() -> float:
    # Not `getrusage`, whose peak starts at the parent's.
    (peak_kib,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(peak_kib) * 1024 / 1e6


def time_and_memory(work: Callable[[], Any]) -> dict:
    return {"seconds": median_seconds(work, 2), "peak_mb": peak_mb()}


def serve(functions: dict[str, Any]) -> None:
    """Call the function that the command line names with its JSON arguments, and print the result as JSON.

    A function may yield several results. Each is printed at once, so it is kept even if the process is killed later.
    """
    result = functions[sys.argv[1]](**json.loads(sys.argv[2]))
    for each in result if isinstance(result, Iterator) else [result]:
        print(json.dumps(each), flush=True)
