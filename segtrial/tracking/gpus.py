"""Memory and utilisation of the GPUs that this process uses."""

import logging
import os
from collections.abc import Callable

from segtrial.networks.runtime import tf

logger = logging.getLogger(__name__)


def gpu_sampler() -> Callable[[], dict[str, float]]:
    count = len(tf.config.get_visible_devices("GPU"))
    busy = _utilisation(count) if count else []

    def sample() -> dict[str, float]:
        memory = [tf.config.experimental.get_memory_info(f"GPU:{index}")["current"] / 1e6 for index in range(count)]
        return {f"system/gpu_{index}_memory_mb": value for index, value in enumerate(memory)} | {
            f"system/gpu_{index}_utilisation_percent": read() for index, read in enumerate(busy)
        }

    return sample


def _utilisation(count: int) -> list[Callable[[], float]]:
    """A function for each GPU that reads its utilisation from NVIDIA's library. TensorFlow does not report it."""
    try:
        import pynvml

        pynvml.nvmlInit()
        # That library counts all the machine's GPUs, and TensorFlow only the visible ones.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")[:count]
        handles = [
            pynvml.nvmlDeviceGetHandleByIndex(int(name)) if name.isdecimal() else pynvml.nvmlDeviceGetHandleByUUID(name)
            for name in visible
        ]
        readers = [lambda handle=handle: float(pynvml.nvmlDeviceGetUtilizationRates(handle).gpu) for handle in handles]
        for read in readers:
            read()
    except Exception as error:  # A missing package, a missing driver, or a partitioned GPU that does not report it.
        logger.warning("GPU utilisation is not logged (%s). It needs the `cuda` extra and an unpartitioned GPU.", error)
        return []
    return list(readers)
