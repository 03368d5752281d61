"""Write a comparison's report, keep it in MLflow, and sum it up in Prefect."""

from pathlib import Path

from segtrial.evaluation.report import MATCHED, STUDY_FILE, by_heading, report_files, write_report
from segtrial.evaluation.study import Arm, Study
from segtrial.evaluation.tables import method_rows
from segtrial.tasks.artifacts import show_lists, show_table
from segtrial.tasks.stage import uncached_task
from segtrial.tracking.outbox import RunLog
from segtrial.tracking.scores import log_warnings
from segtrial.tracking.store import safe_key


@uncached_task
def report(folder: Path, log: RunLog) -> Path:
    """`folder` holds the study. Returns the path of the page."""
    study = Study.read(folder / STUDY_FILE)
    files, methods, contrasts = report_files(study), study.methods(), study.contrasts()
    log.files(files | {STUDY_FILE: study.dumps()})
    keys = [safe_key(f"{m.method} {Arm(m.variant, m.labelled, m.method).setting()}".replace(",", "")) for m in methods]
    log.metrics({f"dice/{key}": m.metrics["dice"] for key, m in zip(keys, methods, strict=True) if m.metrics})
    verdicts = {heading: [each.text for each in group] for heading, group in by_heading(contrasts).items()}
    lines = [f"{heading}. {text}" for heading, texts in verdicts.items() for text in texts]
    log.tags({"segtrial.verdict": "\n".join(lines) or "none", "segtrial.matched_by": study.matched_by})
    log_warnings(log, study.warnings())
    failed = [f"{failure.run}: {failure.error}" for failure in study.failures]
    notes = {"Failed runs": failed, "Warnings": study.warnings(), "Budget": [MATCHED[study.matched_by]]}
    show_lists("verdict", verdicts | notes)
    show_table("methods", method_rows(methods))
    return write_report(files, folder)
