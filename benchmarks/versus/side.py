"""What both sides share. It imports neither library, since each side has an environment of its own."""

import json
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

SPACING_MM = (1.5, 1.5, 2.0)
STEP_PATCH, STEP_BATCH, STEP_CHANNELS, STEP_CLASSES = (32, 48, 32), 2, (32, 64, 96), 3


def median_seconds(work: Callable[[], Any], repeats: int) -> float:
    """After one call that warms caches and compiles."""
    work()
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds)


def peak_mb() -> float:
    # Not `getrusage`, whose peak starts at the parent's.
    (peak_kib,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(peak_kib) * 1024 / 1e6


def time_and_memory(work: Callable[[], Any]) -> dict:
    return {"seconds": median_seconds(work, 2), "peak_mb": peak_mb()}


def serve(functions: dict[str, Any]) -> None:
    """Call the function that the command line names with its JSON arguments, and print the result as JSON."""
    result = functions[sys.argv[1]](**json.loads(sys.argv[2]))
    print(json.dumps(result))
