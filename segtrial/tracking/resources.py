"""This process's CPU, memory and GPUs, sampled on a thread. MLflow's own system metrics cover only the whole host."""

import threading
import time
from collections import deque
from typing import Self

import psutil

from segtrial.networks.runtime import release_free_memory
from segtrial.tracking.gpus import gpu_sampler
from segtrial.tracking.outbox import Point

_INTERVAL_SECONDS, _PEAK_INTERVAL_SECONDS = 1.0, 0.1


class Meter:
    """Samples resource use inside a `with` block, and keeps the samples until `take` is called."""

    def __init__(self) -> None:
        self.started = time.time()
        self._samples: deque[tuple[float, dict[str, float]]] = deque()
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

    def _sample(self) -> None:
        process, gpus = psutil.Process(), gpu_sampler()
        process.cpu_percent()
        while not self._stop.wait(_INTERVAL_SECONDS):
            memory = process.memory_info().rss / 1e6
            values = {"system/process_cpu_percent": process.cpu_percent(), "system/process_memory_mb": memory}
            self._samples.append((time.time(), values | gpus()))


class Usage:
    """What the work in a `with` block costs, whatever this process has imported or done before."""

    def __init__(self) -> None:
        self.cpu_percent = 0.0
        """The mean, where 100 is one core."""
        self.peak_mb = 0.0
        """The most memory that the work added to the process."""
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> Self:
        release_free_memory()
        self._before = _own_mb(), time.process_time(), time.perf_counter()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()
        self.cpu_percent = 100 * (time.process_time() - self._before[1]) / (time.perf_counter() - self._before[2])

    def _watch(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._stop.wait(_PEAK_INTERVAL_SECONDS)
            self.peak_mb = max(self.peak_mb, _own_mb() - self._before[0])


def _own_mb() -> float:
    """Memory without mapped files, such as libraries. Of those, a forked process counts only what it uses again."""
    found = psutil.Process().memory_info()
    return (found.rss - getattr(found, "shared", 0)) / 1e6
