"""What tracking and orchestration cost during a two-minute training, and before it. Linux only.

    python -m benchmarks.overhead DATA

Two runs differ by more than this cost, so it is counted instead: the CPU seconds of the Prefect server and of every
Python thread but the training one, plus the seconds that this one spends on checkpoints and logs. All of it is
counted as if it held training up.
"""

import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

from segtrial import api
from segtrial.storage.workspace import Workspace


def helpers_seconds() -> float:
    process = psutil.Process()
    others = set(threading.enumerate()) - {threading.main_thread(), threading.current_thread()}
    # TensorFlow's own threads show up as dummies when they call into Python.
    ids = {thread.native_id for thread in others if not thread.name.startswith("Dummy")}
    threads = sum(thread.user_time + thread.system_time for thread in process.threads() if thread.id in ids)
    return threads + sum(sum(child.cpu_times()[:2]) for child in process.children(recursive=True))


def main(data: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        marks, done, started = {}, threading.Event(), time.time()

        def watch() -> None:
            """Marks each checkpoint."""
            while not done.wait(0.2):
                for path in Path(folder).glob("runs/*/checkpoint.npz"):
                    if (written := path.stat().st_mtime) not in marks:
                        marks[written] = helpers_seconds()

        threading.Thread(target=watch, daemon=True).start()
        result = api.train(data, api.Settings(minutes=2), workspace=folder)
        done.set()
        from segtrial.runs.folder import RunFolder
        from segtrial.training.checkpoint import read_checkpoint
        from segtrial.training.records import spent_seconds

        first, *epochs = read_checkpoint(RunFolder.find(Workspace(Path(folder)), result.run_id).checkpoint)[0].epochs
    (begin, before), *_, (end, after) = marks.items()
    saving = sum(epoch.metrics["epoch/logging_seconds"] for epoch in epochs)
    print(f"Dice {result.metrics['dice']:.4f} after {result.steps} steps")
    print(f"Tracking and orchestration: {(after - before + saving) / (end - begin):.1%} of {end - begin:.0f} s")
    print(f"  of which the training thread's checkpoints and logs are {saving / (end - begin):.1%}")
    start_up = first.ended - spent_seconds(first.metrics) - first.metrics.get("validation/seconds", 0) - started
    print(f"Start-up in a new workspace: {start_up:.0f} s, of which {result.seconds['reading']:.0f} s reading the data")


if __name__ == "__main__":
    main(*sys.argv[1:])
