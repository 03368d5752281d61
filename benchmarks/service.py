"""The memory of `segtrial up` when idle, before and after twenty queued trainings. Linux only.

    python -m benchmarks.service

Memory is the resident set less mapped file pages, which other programs share and the system can take back.
"""

import os
import tempfile
import time
from collections import Counter

import psutil

from segtrial.data.phantoms import write_phantoms
from segtrial.storage.workspace import Workspace
from tests.processes import up
from tests.support import TINY

RUNS = 20


def idle_memory(process: psutil.Process) -> str:
    time.sleep(10)
    family = {each: each.memory_info() for each in (process, *process.children(recursive=True))}
    sizes = {f"{p.pid} {' '.join(p.cmdline()[1:5])}": (used.rss - used.shared) / 1e6 for p, used in family.items()}
    return "\n  ".join([f"{sum(sizes.values()):.0f} MB", *(f"{size:4.0f} {name}" for name, size in sizes.items())])


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, up(Workspace.open(folder), dict(os.environ)) as service:
        data = write_phantoms(service.workspace.root / "phantoms", labelled=10)
        print(f"idle at the start: {idle_memory(service.process)}")
        for seeds in (range(1), range(1, RUNS + 1)):
            runs = [service.prefect.start("train", data=str(data), settings=TINY | {"seed": seed}) for seed in seeds]
            states = Counter(service.prefect.ended(run)["type"] for run in runs)
            print(f"after {len(runs)} more run(s), {dict(states)}: {idle_memory(service.process)}")


if __name__ == "__main__":
    main()
