"""This process's CPU and memory, sampled on a thread. MLflow's own system metrics cover only the whole host."""

import threading
import time
from collections import deque
from typing import Self

import psutil

from segtrial.tracking.outbox import Point

_INTERVAL_SECONDS = 1.0


class Meter:
    """Samples from `with Meter()` on, and keeps them until they are taken."""

    def __init__(self) -> None:
        self.started = time.time()
        self._samples: deque[tuple[float, float, float]] = deque()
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
            when, cpu, memory = self._samples.popleft()
            values = {"system/process_cpu_percent": cpu, "system/process_memory_mb": memory}
            points += [(key, value, int(1000 * when), int(when - since)) for key, value in values.items()]
        return points

    def _sample(self) -> None:
        process = psutil.Process()
        process.cpu_percent()
        while not self._stop.wait(_INTERVAL_SECONDS):
            self._samples.append((time.time(), process.cpu_percent(), process.memory_info().rss / 1e6))
