"""The devices that training uses."""

import functools
import logging
import math

import psutil

from segtrial.networks.runtime import has_gpu, tf
from segtrial.system.nvidia import gpu_offered

logger = logging.getLogger(__name__)

_RESIDENT_FRACTION = 0.2


def training_devices() -> list[str]:
    """All GPUs, or else the processor, which a test may have split into several logical devices."""
    return [device.name for device in tf.config.list_logical_devices("GPU" if has_gpu() else "CPU")]


def resident_scan_bytes() -> float:
    """The bytes that the training scans may take on each GPU. They are first put together in the host's memory."""
    return min(_RESIDENT_FRACTION * _gpu_memory(), psutil.virtual_memory().available / 2)


def step_memory_bytes() -> float:
    """The bytes that are left for a training step."""
    return (1 - _RESIDENT_FRACTION) * _gpu_memory()


@functools.cache
def _gpu_memory() -> float:
    """The bytes that TensorFlow may use on the smallest GPU, and infinity without one.

    It is rounded down to whole GiB, so that the little that other programs hold does not change a plan.
    """
    if not has_gpu():
        return math.inf
    # TensorFlow has no public call for this.
    from tensorflow.python.client.device_lib import list_local_devices
    from tensorflow.python.eager.context import context

    # With this process's own configuration, it opens only the GPUs that are visible.
    least = min(each.memory_limit for each in list_local_devices(context().config) if each.device_type == "GPU")
    return max(1, least // 2**30) * 2**30


@functools.cache
def warn_of_idle_gpu() -> None:
    if gpu_offered() and not has_gpu():
        logger.warning(
            "THIS MACHINE HAS AN NVIDIA GPU THAT TENSORFLOW CANNOT USE, so this run is on the CPU and far slower. "
            "Install segtrial with its `cuda` extra; `segtrial doctor` says what else is missing. "
            "To use the CPU without this warning, set CUDA_VISIBLE_DEVICES=-1."
        )
