"""The memory of `segtrial up` when idle, before and after twenty queued trainings. Linux only.

    python -m benchmarks.service

Memory is the proportional set size summed over its processes, so shared libraries count once.
"""

import os
import tempfile
import time
from collections import Counter

import psutil

from segtrial.data.phantoms import write_phantoms
from segtrial.workspace import Workspace
from tests.processes import up
from tests.support import TINY

RUNS = 20


def idle_mb(process: psutil.Process) -> float:
    time.sleep(10)
    return sum(each.memory_full_info().pss for each in (process, *process.children(recursive=True))) / 1e6


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, up(Workspace.open(folder), dict(os.environ)) as service:
        data = write_phantoms(service.workspace.root / "phantoms", labelled=10)
        print(f"idle at the start: {idle_mb(service.process):.0f} MB")
        for seeds in (range(1), range(1, RUNS + 1)):
            runs = [service.prefect.start("train", data=str(data), settings=TINY | {"seed": seed}) for seed in seeds]
            states = Counter(service.prefect.ended(run)["type"] for run in runs)
            print(f"after {len(runs)} more run(s), {dict(states)}: {idle_mb(service.process):.0f} MB")


if __name__ == "__main__":
    main()
