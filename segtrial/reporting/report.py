"""A comparison as one HTML file that needs nothing else, with its tables beside it."""

import base64
from collections import defaultdict
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path

import jinja2

from segtrial.experiments.results import Contrast
from segtrial.experiments.statistics import ONE_SEED
from segtrial.experiments.summary import Arm, ComparisonSummary
from segtrial.reporting import plots
from segtrial.reporting.tables import comparison_tables, to_csv, to_latex
from segtrial.storage import atomic_write

MATCHED = {
    "steps": "Methods were matched by steps; a semi-supervised step takes about twice as long.",
    "wall time": "Methods were matched by wall time; the semi-supervised ones took fewer steps.",
}


def report_files(summary: ComparisonSummary) -> dict[str, str]:
    """The contents of the report's files, keyed by their relative paths."""
    tables = comparison_tables(summary)
    files = {"settings.yaml": summary.settings}
    for name, rows in tables.items():
        files |= {f"tables/{name}.csv": to_csv(rows), f"tables/{name}.tex": to_latex(rows)}
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["base64"] = _base64
    page = environment.from_string(resources.files(__package__).joinpath("report.html").read_text("utf-8")).render(
        summary=summary,
        matched=" ".join(reading_notes(summary.contrasts(), summary.matched_by)),
        verdicts=by_heading(summary.contrasts()),
        tables=tables,
        files=files,
        budget_plots=list(plots.budget_plots(summary)),
        learning_plots=list(plots.learning_plots(summary)),
        case_plots=list(plots.case_plots(summary)),
    )
    return files | {"report.html": page}


def write_report(files: Mapping[str, str], folder: Path) -> Path:
    for name, text in files.items():
        with atomic_write(folder / name) as file:
            file.write(text.encode())
    return folder / "report.html"


def reading_notes(contrasts: Sequence[Contrast], matched_by: str) -> list[str]:
    """How the methods were matched and, if a verdict is missing, how to get one."""
    notes = [MATCHED[matched_by]]
    if any(contrast.verdict == "no verdict" for contrast in contrasts):
        notes.append(ONE_SEED)
    return notes


def by_heading(contrasts: Sequence[Contrast]) -> dict[str, list[Contrast]]:
    grouped = defaultdict(list)
    for each in contrasts:
        if each.varies == "method":
            heading = f"Against {each.against}, {Arm(each.variant, each.labelled, each.method).setting()}"
        else:
            heading = f"Variants, {each.labelled or 'all'} labelled"
        grouped[heading].append(each)
    return grouped


def _base64(content: str | bytes) -> str:
    return base64.b64encode(content.encode() if isinstance(content, str) else content).decode()
