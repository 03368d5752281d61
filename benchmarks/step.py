"""The training step beside the same U-Net in stock Keras layers, and the share of time spent waiting for input.

    python -m benchmarks.step DATA

Each variant runs in a process of its own, because TensorFlow reads the oneDNN switch once.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PATCH, BATCH, CHANNELS, CLASSES = (32, 48, 32), 2, (32, 64, 96), 3
LIMIT_SECONDS = 150
VARIANTS = {
    "segtrial": ("tuned", {}),
    "stock Keras, TensorFlow's defaults": ("stock", {}),
    "stock Keras, oneDNN off": ("stock", {"TF_ENABLE_ONEDNN_OPTS": "0"}),
}


def tuned(data: Path) -> dict[str, float]:
    """The real loop on real patches. The first epoch, which traces the step, is left out."""
    from benchmarks.training import train_directly
    from segtrial.settings import Settings

    levels = [{"channels": count} for count in CHANNELS]
    settings = Settings(steps=300, epoch_steps=50, patch=PATCH, batch=BATCH, network={"levels": levels})
    with tempfile.TemporaryDirectory() as folder:
        epochs = [epoch.metrics for epoch in train_directly(data, settings, Path(folder)).epochs[1:]]
    seconds = [epoch["epoch/seconds"] for epoch in epochs]
    waiting = sum(epoch["epoch/input_wait_seconds"] for epoch in epochs) / sum(seconds)
    return {"seconds": statistics.median(seconds) / settings.epoch_steps, "waiting": waiting}


def stock(data: Path) -> dict[str, float]:
    """`train_on_batch` on one batch that is already in memory, so input costs it nothing."""
    import numpy as np

    from benchmarks.stock import stock_unet
    from segtrial.settings import Level

    model = stock_unet(PATCH, [Level(channels=count) for count in CHANNELS], CLASSES)
    rng, seconds = np.random.default_rng(0), []
    batch = rng.normal(size=(BATCH, *PATCH, 1)).astype(np.float32), rng.integers(CLASSES, size=(BATCH, *PATCH))
    for _ in range(12):
        started = time.perf_counter()
        model.train_on_batch(*batch)
        seconds.append(time.perf_counter() - started)
    return {"seconds": statistics.median(seconds[2:])}


def main(data: str) -> None:
    results = {}
    for name, (function, variables) in VARIANTS.items():
        command = [sys.executable, "-m", "benchmarks.step", data, function]
        try:
            done = subprocess.run(command, env=os.environ | variables, capture_output=True, timeout=LIMIT_SECONDS)
        except subprocess.TimeoutExpired:
            print(f"{name:36} did not finish in {LIMIT_SECONDS} s")
            continue
        if done.returncode:
            sys.exit(done.stderr.decode())
        results[name] = found = json.loads(done.stdout)
        ratio = found["seconds"] / results["segtrial"]["seconds"]
        remark = f"waits for input {found['waiting']:.1%} of the time" if "waiting" in found else f"{ratio:.1f}x slower"
        print(f"{name:36} {found['seconds']:.3f} s a step, {remark}")


if __name__ == "__main__":
    if sys.argv[2:]:
        print(json.dumps({"tuned": tuned, "stock": stock}[sys.argv[2]](Path(sys.argv[1]))))
    else:
        main(sys.argv[1])
