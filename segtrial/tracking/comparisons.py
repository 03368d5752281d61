"""A comparison's parent run, and its record in MLflow."""

import re
import tempfile
from collections.abc import Mapping
from pathlib import Path

from segtrial.comparison.summary import SUMMARY_FILE, ComparisonSummary
from segtrial.errors import InputError
from segtrial.evaluation.lesions import LESION_METRICS
from segtrial.reporting.report import by_heading
from segtrial.runs.results import Arm
from segtrial.storage.records import Stored
from segtrial.text import without_passwords
from segtrial.tracking.outbox import RunLog
from segtrial.tracking.scores import log_warnings
from segtrial.tracking.store import Store, safe_key

RECORD_FILE, PARENT_TAG = "comparison.json", "mlflow.parentRunId"


class ComparisonRecord(Stored):
    """The parent run of a comparison or a cross-validation, so that the same command finds it again."""

    VERSION = 1

    run_id: str
    started: float
    attempt: int = 0


def parent_run(store: Store, folder: Path, experiment: str, title: str, started: float) -> ComparisonRecord:
    path = folder / RECORD_FILE
    known = ComparisonRecord.read(path) if path.exists() else None
    if known and store.has_run(known.run_id):
        record = known.model_copy(update={"attempt": known.attempt + 1})
    else:
        record = ComparisonRecord(run_id=store.create_run(experiment, title, started), started=started)
    record.write(path)
    return record


def fetch_summary(store: Store, run_id: str) -> ComparisonSummary:
    if not re.fullmatch(r"\w+", run_id) or not store.has_run(run_id):
        raise InputError(f"{without_passwords(store.uri)} holds no run {run_id}. Check the id, and --workspace.")
    if SUMMARY_FILE not in [file.path for file in store.client.list_artifacts(run_id)]:
        parent = store.client.get_run(run_id).data.tags.get(PARENT_TAG)
        remedy = f"Give its comparison, {parent}." if parent else "Give the run_id that `compare` printed at its end."
        raise InputError(f"Run {run_id} is not a finished comparison. {remedy}")
    with tempfile.TemporaryDirectory() as folder:
        return ComparisonSummary.read(Path(store.client.download_artifacts(run_id, SUMMARY_FILE, folder)))


def log_comparison(log: RunLog, summary: ComparisonSummary, files: Mapping[str, str | bytes]) -> None:
    """Log the report's files, each method's Dice and lesion figures, and the verdicts."""
    log.files({**files, SUMMARY_FILE: summary.dumps()})
    for each in summary.methods():
        key = f"{each.method} {Arm(each.variant, each.labelled, each.method).setting()}".replace(",", "")
        figures = {name: each.metrics.get(name) for name in ("dice", *(LESION_METRICS if each.lesions else ()))}
        log.metrics({f"{name}/{safe_key(key)}": figure for name, figure in figures.items() if figure is not None})
    lines = [f"{heading}. {each.text}" for heading, group in by_heading(summary.contrasts()).items() for each in group]
    log.tags({"segtrial.verdict": "\n".join(lines) or "none", "segtrial.matched_by": summary.matched_by})
    log_warnings(log, summary.warnings())
