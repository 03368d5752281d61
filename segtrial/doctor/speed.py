"""The step rate of a training, and how busy it kept the device."""

import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from segtrial.library import Epoch, Listener
from segtrial.system.machine import usable_cores
from segtrial.system.nvidia import utilisation_readers

_SAMPLE_SECONDS = 0.1


def steps_per_second(epochs: Sequence[Epoch]) -> float:
    """The first epoch is left out, because the step is compiled in it."""
    return (epochs[-1].step - epochs[0].step) / sum(epoch.metrics["epoch/seconds"] for epoch in epochs[1:])


class BusyMeter(Listener):
    """Measures how busy the GPUs are, or the usable cores if `gpus` is 0, from the end of the first epoch."""

    def __init__(self, gpus: int) -> None:
        self._gpus, self._due = gpus, 0.0
        self._clocks: list[tuple[float, float]] = []
        self._samples: list[float] = []
        self._readers: list[Callable[[], float]] = []
        if gpus:
            # Without NVML, or on a partitioned GPU, the utilisation stays unknown.
            with suppress(Exception):
                self._readers = utilisation_readers(gpus)

    def on_step(self, progress: float) -> None:
        if self._clocks and time.perf_counter() >= self._due:
            self._samples += [read() for read in self._readers]
            self._due = time.perf_counter() + _SAMPLE_SECONDS

    def on_epoch(self, epoch: Epoch) -> None:
        self._clocks.append((time.perf_counter(), time.process_time()))

    def percent(self) -> float | None:
        if self._gpus:
            return statistics.fmean(self._samples) if self._samples else None
        (started, cpu_before), (ended, cpu_after) = self._clocks[0], self._clocks[-1]
        return 100 * (cpu_after - cpu_before) / (ended - started) / usable_cores()
