"""Write a comparison's report, keep it in MLflow, and show its scores in Prefect."""

from pathlib import Path

from segtrial.experiments.summary import SUMMARY_FILE, ComparisonSummary
from segtrial.orchestration.artifacts import show_table
from segtrial.orchestration.stage import uncached_task
from segtrial.reporting.report import report_files, write_report
from segtrial.reporting.tables import method_rows
from segtrial.tracking.comparisons import log_comparison
from segtrial.tracking.outbox import RunLog


@uncached_task
def report(folder: Path, log: RunLog) -> Path:
    """`folder` holds the comparison's summary. Returns the path of the page."""
    summary = ComparisonSummary.read(folder / SUMMARY_FILE)
    log_comparison(log, summary, files := report_files(summary))
    show_table("methods", method_rows(summary.methods()))
    return write_report(files, folder)
