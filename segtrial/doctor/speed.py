"""The step rate of a training, and how busy it kept the device."""

import statistics
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

import psutil

from segtrial.library import Epoch, Listener
from segtrial.system.machine import usable_cores
from segtrial.system.nvidia import utilisation_readers

_SAMPLE_SECONDS = 0.1


def steps_per_second(epochs: Sequence[Epoch]) -> float:
    """The first epoch is left out, because the step is compiled in it."""
    return (epochs[-1].step - epochs[0].step) / sum(epoch.metrics["epoch/seconds"] for epoch in epochs[1:])


class BusyMeter(Listener):
    """Measures how busy the GPUs are, or the usable cores if `gpus` is 0, in the second half of a run.

    By then every method has compiled its step. A thread takes the samples, so that they also fall between epochs.
    """

    def __init__(self, gpus: int) -> None:
        self._thread, self._ended = threading.Thread(target=self._sample, daemon=True), threading.Event()
        self._samples: list[float] = []
        process = psutil.Process()
        self._readers: list[Callable[[], float]] = [] if gpus else [lambda: process.cpu_percent() / usable_cores()]
        if gpus:
            # Without NVML, or on a partitioned GPU, the utilisation stays unknown.
            with suppress(Exception):
                self._readers = utilisation_readers(gpus)

    def on_step(self, progress: float) -> None:
        if progress >= 0.5 and self._thread.ident is None:
            self._thread.start()
        if progress >= 1:
            self._ended.set()

    def percent(self) -> float | None:
        if self._ended.is_set():
            self._thread.join()
        return statistics.fmean(self._samples) if self._samples else None

    def _sample(self) -> None:
        # A reading covers the time before it, so the first is of the first half.
        for read in self._readers:
            read()
        ended = False
        while not ended:
            ended = self._ended.wait(_SAMPLE_SECONDS)
            self._samples += [read() for read in self._readers]
