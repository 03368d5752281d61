"""Record which code ran, on which data and hardware, and for whom."""

import getpass
import json
import platform
import subprocess
from contextlib import suppress
from importlib import metadata

import psutil
from mlflow.entities import Dataset, DatasetInput

from segtrial.data.survey import Survey
from segtrial.errors import InputError, is_disk_full
from segtrial.networks.runtime import tf
from segtrial.runs.identity import PACKAGE, source_digest
from segtrial.system.machine import processor_name, usable_cores
from segtrial.text import without_passwords
from segtrial.tracking.outbox import RunLog
from segtrial.tracking.store import EXTRA_REMEDY, Store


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


def log_origin(store: Store, log: RunLog, survey: Survey, command: str) -> None:
    """Fill MLflow's Dataset, Source and User columns, and prove that the store takes files before any work is done."""
    source, tags = survey.dataset.source, provenance()
    dataset = Dataset(source.name, survey.digest(), "local", json.dumps({"uri": str(source)}))
    store.client.log_inputs(log.run_id, [DatasetInput(dataset)])
    log.tags(tags | {"data.path": source, "mlflow.source.name": f"segtrial {command}", "mlflow.source.type": "LOCAL"})
    with suppress(KeyError, OSError):  # A container's user may have no name.
        log.tags({"mlflow.user": getpass.getuser()})
    try:
        store.client.log_dict(log.run_id, tags, "provenance.json")
    except Exception as error:  # Each kind of artifact store has exceptions of its own.
        if is_disk_full(error):
            raise
        place = without_passwords(store.client.get_run(log.run_id).info.artifact_uri)
        remedy = EXTRA_REMEDY if isinstance(error, ImportError) else "Check that store, and your credentials for it."
        raise InputError(
            f"MLflow's artifact store at {place} does not take files ({without_passwords(str(error))[:200]}), so "
            f"nothing was started. {remedy}"
        ) from error


def _commit() -> dict[str, str]:
    """The commit of a checkout. An installed package has only its version and source digest."""
    if (PACKAGE.parent / ".git").exists():
        with suppress(OSError, subprocess.CalledProcessError):
            found = subprocess.run(["git", "rev-parse", "HEAD"], cwd=PACKAGE, capture_output=True, check=True)
            return {"mlflow.source.git.commit": found.stdout.decode().strip()}
    return {}
