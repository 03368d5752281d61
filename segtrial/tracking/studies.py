"""A comparison's parent run, and its record in MLflow."""

import re
import tempfile
from pathlib import Path

from segtrial.errors import InputError
from segtrial.evaluation.report import STUDY_FILE
from segtrial.evaluation.study import Study
from segtrial.text import without_passwords
from segtrial.tracking.store import Store
from segtrial.workspace import Stored


class ComparisonRecord(Stored):
    """The parent run of a comparison, so that the same command finds it again."""

    run_id: str
    started: float
    attempt: int = 0


def parent_run(store: Store, folder: Path, experiment: str, title: str, started: float) -> ComparisonRecord:
    path = folder / "comparison.json"
    known = ComparisonRecord.read(path) if path.exists() else None
    if known and store.has_run(known.run_id):
        record = known.model_copy(update={"attempt": known.attempt + 1})
    else:
        record = ComparisonRecord(run_id=store.create_run(experiment, title, started), started=started)
    record.write(path)
    return record


def fetch_study(store: Store, run_id: str) -> Study:
    if not re.fullmatch(r"\w+", run_id) or not store.has_run(run_id):
        raise InputError(f"{without_passwords(store.uri)} holds no run {run_id}. Check the id, and --workspace.")
    if STUDY_FILE not in [file.path for file in store.client.list_artifacts(run_id)]:
        parent = store.client.get_run(run_id).data.tags.get("mlflow.parentRunId")
        remedy = f"Give its comparison, {parent}." if parent else "Give the run_id that `compare` printed at its end."
        raise InputError(f"Run {run_id} is not a finished comparison. {remedy}")
    with tempfile.TemporaryDirectory() as folder:
        return Study.read(Path(store.client.download_artifacts(run_id, STUDY_FILE, folder)))
