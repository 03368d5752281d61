"""Memory and utilisation of the GPUs that this process uses."""

import logging
from collections.abc import Callable

from segtrial.networks.runtime import tf
from segtrial.system.nvidia import utilisation_readers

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
    try:
        return utilisation_readers(count)
    except Exception as error:  # A missing package, a missing driver, or a partitioned GPU that does not report it.
        logger.warning("GPU utilisation is not logged (%s). It needs the `cuda` extra and an unpartitioned GPU.", error)
        return []
