"""The report of a comparison."""

import base64
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from segtrial.comparison.results import Contrast
from segtrial.comparison.statistics import ONE_SEED
from segtrial.comparison.summary import ComparisonSummary, case_means, labelled_scans
from segtrial.evaluation.methods_text import MethodsText
from segtrial.evaluation.metrics import tolerance_for
from segtrial.reporting import plots
from segtrial.reporting.cohorts import Cohort, cohort_figures, cohort_tables
from segtrial.reporting.files import CASES_FILE, Files, page_files
from segtrial.reporting.methods_paragraph import MethodsWriter, RecordedRun
from segtrial.reporting.tables import arm_cells, case_rows, comparison_tables
from segtrial.runs.folder import RunFolder
from segtrial.runs.results import Arm
from segtrial.storage.tables import to_csv

MATCHED = {
    "steps": "Methods were matched by steps; a semi-supervised step takes about twice as long.",
    "wall time": "Methods were matched by wall time; the semi-supervised ones took fewer steps.",
}


def report_files(summary: ComparisonSummary) -> Files:
    cohorts = [_cohort(summary, arm) for arm in summary.arms()]
    figures = {
        "dice": list(plots.budget_plots(summary)),
        "learning-curves": list(plots.learning_plots(summary)),
        "case-differences": list(plots.case_plots(summary)),
    }
    files = page_files(
        "comparison.html",
        comparison_tables(summary) | cohort_tables(cohorts),
        figures | cohort_figures(cohorts),
        summary.methods_text,
        summary.settings,
        title=summary.title,
        command=summary.command,
        is_timed=summary.matched_by == "wall time",
        summary=summary,
        matched=" ".join(reading_notes(summary.contrasts(), summary.matched_by)),
        verdicts=by_heading(summary.contrasts()),
    )
    for number, picture in enumerate(summary.pictures, start=1):
        files[f"figures/worst-cases-{number}.png"] = base64.b64decode(picture.png_base64)
    if summary.overview:
        files["figures/overview.png"] = base64.b64decode(summary.overview.png_base64)
    return files | {CASES_FILE: to_csv(case_rows(summary))}


def comparison_methods(summary: ComparisonSummary, data: Path, folders: Iterable[Path]) -> MethodsText | None:
    """The methods paragraph, from the folders of the finished runs."""
    if not (runs := [RecordedRun.read(RunFolder(folder)) for folder in folders]):
        return None
    results, writer = [run.result for run in summary.runs], MethodsWriter()
    folds = ", ".join(map(str, sorted({each.fold for each in results})))
    writer.opening(f"compare {len(runs)} training runs on {data.name}")
    writer.say(
        f"Subjects were divided into folds, of which number {folds} was held out, and each setting was trained with "
        f"{len({each.seed for each in results})} seed(s). Within a fold and seed, the methods shared their labelled "
        f"scans, network, starting weights and {summary.matched_by}."
    )
    if len(summary.variants) > 1:
        writer.say(f"The variants, which the settings below define, were {', '.join(summary.variants)}.")
    if summary.failures:
        writer.say(f"Another {len(summary.failures)} run(s) failed, and are in no result.")
    writer.networks([run.card for run in runs])
    writer.training(runs, summary.titles)
    writer.prediction([run.card for run in runs])
    tolerances = [tolerance_for(run.recipe.request.tolerance_mm, run.card.usual_spacing) for run in runs]
    scans = len({case for each in results for case in each.validation_cases})
    writer.evaluation(case_means(summary.runs), scans, tolerances, any(each.lesions() for each in results))
    if tested := [each.difference.pairs for each in summary.contrasts() if each.difference.interval]:
        writer.contrasts(tested)
    return writer.text()


def reading_notes(contrasts: Sequence[Contrast], matched_by: str) -> list[str]:
    """How the methods were matched and, if a verdict is missing or open, how to get one."""
    notes = [MATCHED[matched_by]]
    if any(contrast.verdict == "no verdict" for contrast in contrasts):
        notes.append(ONE_SEED)
    if needed := [each.difference.seeds_needed for each in contrasts if each.difference.seeds_needed]:
        notes.append(
            f"To extend the comparison, repeat its command with --seeds {min(needed)}; finished runs are reused."
        )
    return notes


def by_heading(contrasts: Sequence[Contrast]) -> dict[str, list[Contrast]]:
    grouped = defaultdict(list)
    for each in contrasts:
        if each.varies == "method":
            heading = (
                f"Against {each.against}, {Arm(each.variant, each.labelled, each.method).setting(each.labelled_scans)}"
            )
        else:
            heading = f"Variants, {Arm('', each.labelled, each.method).setting(each.labelled_scans)}"
        grouped[heading].append(each)
    return grouped


def _cohort(summary: ComparisonSummary, arm: Arm) -> Cohort:
    runs, settings = summary.arms()[arm], {each.setting() for each in summary.arms()}
    names = {label.label: label.name for run in runs for label in run.result.labels}
    name = summary.titles[arm.method] + (f", {arm.setting()}" if len(settings) > 1 else "")
    return Cohort(case_means(runs), names, arm_cells(arm, labelled_scans(runs)), name)
