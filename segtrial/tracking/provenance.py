"""Record which version of the code ran, and on which hardware."""

import platform
import subprocess
from contextlib import suppress
from importlib import metadata

import psutil

from segtrial.experiments.identity import PACKAGE, source_digest
from segtrial.machine import processor_name, usable_cores
from segtrial.networks.runtime import tf


def hardware() -> str:
    """Describe the cores and GPUs that training uses. Budgets in minutes are comparable only on the same hardware."""
    return ", ".join([f"{usable_cores()} core(s) of {processor_name()}", *_gpu_names()])


def _gpu_names() -> list[str]:
    gpus = tf.config.get_visible_devices("GPU")
    return [tf.config.experimental.get_device_details(gpu).get("device_name", "GPU") for gpu in gpus]


def provenance() -> dict[str, object]:
    """Tags for the code's version and the hardware."""
    versions = {name: metadata.version(name) for name in ("segtrial", "keras", "mlflow")}
    return {
        **{f"version.{name}": version for name, version in versions.items()},
        "version.tensorflow": tf.__version__,
        "version.python": platform.python_version(),
        "version.source_digest": source_digest(),
        **_commit(),
        "hardware.processor": processor_name(),
        "hardware.cores": usable_cores(),
        "hardware.memory_gb": round(psutil.virtual_memory().total / 1e9, 1),
        "hardware.gpus": ", ".join(_gpu_names()) or "none",
        "hardware.system": platform.platform(),
    }


def _commit() -> dict[str, str]:
    """The commit of a checkout. An installed package has only its version and source digest."""
    if (PACKAGE.parent / ".git").exists():
        with suppress(OSError, subprocess.CalledProcessError):
            found = subprocess.run(["git", "rev-parse", "HEAD"], cwd=PACKAGE, capture_output=True, check=True)
            return {"mlflow.source.git.commit": found.stdout.decode().strip()}
    return {}
