"""Which code ran, and on what."""

import functools
import hashlib
import platform
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import psutil

from segtrial.config import Settings
from segtrial.data.splits import Split
from segtrial.inference.model import SavedModel
from segtrial.machine import processor_name, usable_cores
from segtrial.networks.runtime import tf
from segtrial.workspace import digest

PACKAGE = Path(__file__).resolve().parents[1]


@functools.cache
def source_digest() -> str:
    content = hashlib.sha256()
    for path in sorted(PACKAGE.rglob("*.py")):
        content.update(path.relative_to(PACKAGE).as_posix().encode() + path.read_bytes())
    return content.hexdigest()[:20]


def run_identity(settings: Settings, data_digest: str, split: Split, ancestor: SavedModel | None = None) -> str:
    """Runs of one identity are one run, which is resumed or reused."""
    return digest(settings, data_digest, split.digest(), source_digest(), ancestor and ancestor.digest())


def hardware() -> str:
    """What a minute of training runs on."""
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
