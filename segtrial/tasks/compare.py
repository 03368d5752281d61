"""The tasks of a comparison: plan, prepare, train each run, draw the pictures, and report."""

import base64
from collections.abc import Callable, Sequence
from pathlib import Path

from segtrial.comparison.design import RunSpec
from segtrial.comparison.shared_plans import PlannedComparison, cases_by_cache, plan_comparison
from segtrial.comparison.summary import SUMMARY_FILE, ComparisonSummary, Picture
from segtrial.comparison.typical_case import typical_case
from segtrial.comparison.worst_cases import draw_worst_cases
from segtrial.data.survey import Survey
from segtrial.orchestration.artifacts import show_table
from segtrial.orchestration.isolation import in_process_with_retry
from segtrial.orchestration.task_support import as_comparison_run, progress, uncached_task
from segtrial.reporting.files import write_report
from segtrial.reporting.overview import draw_overview
from segtrial.reporting.report import report_files
from segtrial.reporting.tables import method_rows
from segtrial.runs.folder import RunFolder
from segtrial.runs.identity import require_same_code
from segtrial.runs.starting import StartOptions
from segtrial.storage.workspace import Workspace
from segtrial.tracking.comparisons import log_comparison
from segtrial.tracking.outbox import RunLog
from segtrial.tracking.resources import Meter
from segtrial.tracking.store import Store


@uncached_task
def plan_all(survey: Path, specs: list[RunSpec], workspace: Path) -> PlannedComparison:
    store = Store.open(Workspace(workspace))
    return plan_comparison(Survey.read(survey), specs, store.workspace, store.has_run)


@uncached_task
def prepare_all(survey: Path, specs: Sequence[RunSpec], workspace: Path, part: slice) -> None:
    """Resample scans into the caches that the runs need. `part` picks this task's cases from the survey."""
    for cache, cases in cases_by_cache(Survey.read(survey), specs, Workspace(workspace), part).items():
        with progress("Preparing") as update:
            cache.prepare(cases, update)


@uncached_task
def comparison_run(chain: Callable, survey: Path, spec: RunSpec, code: str, parent: RunLog, finished: bool) -> Path:
    """Train one run of a comparison, in a process of its own unless it is finished, and return its folder.

    `chain` is the flow's `train_run`, and `code` is the flow's own `code_digest`.
    """
    arguments = chain, survey, spec, code, parent
    return _run(*arguments) if finished else in_process_with_retry(spec.name, _run, *arguments)


def _run(chain: Callable, survey: Path, spec: RunSpec, code: str, parent: RunLog) -> Path:
    require_same_code(spec.settings, code)
    store = Store.open(parent.workspace)
    store.wait_until_back()
    with Meter() as meter, as_comparison_run(spec.name):
        data = Survey.read(survey)
        start = StartOptions(spec.read_ancestor(), None, parent.run_id, spec.variant, registers=not spec.shared)
        folder, _ = chain(store, data, spec.recipe(data, store.workspace), start, meter)
    return folder.path


@uncached_task
def illustrate(survey: Path, folders: list[Path], caption: str) -> list[Picture]:
    return draw_worst_cases(Survey.read(survey), list(map(RunFolder, folders)), caption)


@uncached_task
def overview(survey: Path, summary: ComparisonSummary, folders: dict[str, Path]) -> Picture | None:
    if (case := typical_case(Survey.read(survey), summary, folders)) is None:
        return None
    return Picture(caption=case.name, png_base64=base64.b64encode(draw_overview(summary, case)).decode())


@uncached_task
def report(folder: Path, log: RunLog) -> Path:
    """Write and log the report of the comparison whose summary is in `folder`, and return the page's path."""
    summary = ComparisonSummary.read(folder / SUMMARY_FILE)
    log_comparison(log, summary, files := report_files(summary))
    show_table("methods", method_rows(summary.methods()))
    return write_report(files, folder)
