"""Log a run's model to MLflow, and add it to the registry."""

import re
import tempfile
from pathlib import Path

from segtrial.config import Settings
from segtrial.tasks.stage import stage, uncached_task
from segtrial.tracking.outbox import deliver
from segtrial.tracking.pyfunc import save_pyfunc
from segtrial.tracking.registry import find_version
from segtrial.tracking.store import Store
from segtrial.training.run import Run


@uncached_task
def register(folder: Path) -> str:
    """Returns the model's URI. While MLflow is away it has no version yet, so the URI names the run."""
    run = Run(folder)
    with stage(run, "register") as (record, log):
        name = model_name(record.requested, record.data)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            save_pyfunc(run.model, Path(scratch) / "model")
            log.model(Path(scratch) / "model", name)
        store = Store.open(run.workspace)
        version = None if deliver(store, record.run_id) else find_version(store, name, record.run_id)
    return f"models:/{name}/{version}" if version else f"runs:/{record.run_id}/model"


def model_name(settings: Settings, data: Path) -> str:
    data = data.parent if data.name.lower() == "dataset.json" else data
    return settings.name or re.sub(r"[^\w-]", "-", data.name if data.is_dir() else data.stem)
