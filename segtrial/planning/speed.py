"""How fast this machine computes."""

import logging
import math
import time

from segtrial.networks.devices import warn_of_idle_gpu
from segtrial.networks.precision import fastest_precision
from segtrial.networks.runtime import has_gpu, tf
from segtrial.storage.records import Stored, digest
from segtrial.storage.workspace import Workspace
from segtrial.system.machine import processor_name, usable_cores

logger = logging.getLogger(__name__)
_PROBE_SECONDS = 0.7


class Speed(Stored):
    VERSION = 1

    flops: float
    """Operations a second in a large matrix product: in float32 on a CPU, and in its training type on a GPU."""


def device() -> str:
    warn_of_idle_gpu()
    return "gpu" if has_gpu() else "cpu"


def measured_speed(workspace: Workspace) -> float:
    """Return this machine's operations per second. They are measured once, so that all runs are planned alike."""
    gpus = [tf.config.experimental.get_device_details(gpu) for gpu in tf.config.get_visible_devices("GPU")]
    side, precision = (8192, fastest_precision()) if gpus else (1024, "float32")
    path = workspace.root / "machines" / f"{digest(processor_name(), usable_cores(), gpus and [gpus, precision])}.json"
    with workspace.lock("speed"):
        if not path.exists():
            worked = time.process_time()
            Speed(flops=_probe(side, precision)).write(path)
            if not gpus and time.process_time() - worked < 0.5 * _PROBE_SECONDS * min(usable_cores(), 4):
                logger.warning("The machine was busy while its speed was measured. Delete %s to measure again.", path)
        return Speed.read(path).flops


def _probe(side: int, precision: str) -> float:
    matrix, fastest = tf.ones([side, side], precision), math.inf
    tf.matmul(matrix, matrix)
    end = time.perf_counter() + _PROBE_SECONDS
    # The fastest of many short tries is the one that other programs disturbed least.
    while (started := time.perf_counter()) < end:
        tf.matmul(matrix, matrix)[0, 0].numpy()
        fastest = min(fastest, time.perf_counter() - started)
    return 2 * side**3 / fastest
