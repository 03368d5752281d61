"""Peak memory and time of `segtrial train` on 20 and on 200 distinct full-size CT scans. Linux only.

    python -m benchmarks.scale PUBLIC_DATA SCRATCH

Memory is the resident set less mapped file pages, which the system can take back at any time.
"""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.abdomens import write_abdomens

COUNTS = (20, 200)
SETTINGS = ("--fold", "all", "spacing=3,3,3", "patch=64,48,48", "--json")


def measure(data: Path, workspace: Path, *flags: str) -> tuple[float, float, float]:
    """Peak MB, seconds in all, and seconds until the first checkpoint."""
    known, started = set(workspace.glob("runs/*/checkpoint.npz")), time.perf_counter()
    command = [sys.executable, "-m", "segtrial", "train", str(data), "--workspace", str(workspace), *SETTINGS, *flags]
    process, peak, first = psutil.Popen(command, stdout=subprocess.PIPE), 0, None
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            memory = process.memory_info()
            peak = max(peak, memory.rss - memory.shared)
        if first is None and set(workspace.glob("runs/*/checkpoint.npz")) - known:
            first = time.perf_counter() - started
        time.sleep(0.05)
    if process.returncode or first is None:
        sys.exit(json.loads(process.stdout.read())["error"])
    return peak / 1e6, time.perf_counter() - started, first


def main(public: str, scratch: str) -> None:
    shapes = sorted(Path(public, "pancreas_masks", "labels").glob("*.nii.gz"))
    results = []
    for count in COUNTS:
        data = write_abdomens(Path(scratch, "scale"), shapes, first_seed=5000, train=count, test=0)
        with tempfile.TemporaryDirectory(dir=scratch) as workspace:
            results.append(measure(data, Path(workspace), "--steps", "50"))
            # With one step, the first checkpoint marks the end of the first step.
            again = measure(data, Path(workspace), "--steps", "1")[2]
        peak, seconds, _ = results[-1]
        print(f"{count} scans: peak {peak:.0f} MB, {seconds:.0f} s; second start to first step {again:.1f} s")
    (small_mb, small_seconds, _), (large_mb, large_seconds, _) = results
    print(f"10x the scans: memory {large_mb / small_mb - 1:+.1%}, time {large_seconds / small_seconds:.1f}x")


if __name__ == "__main__":
    main(*sys.argv[1:])
