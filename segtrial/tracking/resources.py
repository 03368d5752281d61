"""This process's CPU, memory and GPUs, sampled on a thread. MLflow's own system metrics cover only the whole host."""

import threading
import time
from collections import deque
from typing import Self

import psutil

from segtrial.tracking.gpus import gpu_sampler
from segtrial.tracking.outbox import Point

_INTERVAL_SECONDS = 1.0


class Meter:
    """Samples resource use inside a `with` block, and keeps the samples until `take` is called."""

    def __init__(self) -> None:
        self.started = time.time()
        self._samples: deque[tuple[float, dict[str, float]]] = deque()
        self._cpu_seconds, self.peak_mb = time.process_time(), psutil.Process().memory_info().rss / 1e6
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._sample, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()

    def take(self, since: float) -> list[Point]:
        """The new samples as metrics. Their step is the whole seconds since the Unix time `since`."""
        points = []
        while self._samples:
            when, values = self._samples.popleft()
            points += [(key, value, int(1000 * when), int(when - since)) for key, value in values.items()]
        return points

    def cpu_percent(self) -> float:
        """The mean CPU use so far, where 100 is one core."""
        return 100 * (time.process_time() - self._cpu_seconds) / (time.time() - self.started)

    def _sample(self) -> None:
        process, gpus = psutil.Process(), gpu_sampler()
        process.cpu_percent()
        while not self._stop.wait(_INTERVAL_SECONDS):
            memory = process.memory_info().rss / 1e6
            self.peak_mb = max(self.peak_mb, memory)
            values = {"system/process_cpu_percent": process.cpu_percent(), "system/process_memory_mb": memory}
            self._samples.append((time.time(), values | gpus()))
