"""A comparison as one HTML file that needs nothing else, with its tables and figures beside it."""

import base64
from collections import defaultdict
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path

import jinja2

from segtrial.comparison.results import Contrast
from segtrial.comparison.statistics import ONE_SEED
from segtrial.comparison.summary import ComparisonSummary
from segtrial.reporting import plots
from segtrial.reporting.tables import case_rows, comparison_tables, to_latex
from segtrial.runs.results import Arm
from segtrial.storage.records import atomic_write
from segtrial.storage.tables import to_csv

MATCHED = {
    "steps": "Methods were matched by steps; a semi-supervised step takes about twice as long.",
    "wall time": "Methods were matched by wall time; the semi-supervised ones took fewer steps.",
}


def report_files(summary: ComparisonSummary) -> dict[str, str | bytes]:
    """The contents of the report's files, keyed by their relative paths."""
    tables = comparison_tables(summary)
    files: dict[str, str | bytes] = {"settings.yaml": summary.settings, "tables/cases.csv": to_csv(case_rows(summary))}
    for name, rows in tables.items():
        files |= {f"tables/{name}.csv": to_csv(rows), f"tables/{name}.tex": to_latex(rows)}
    figures = {
        "dice": list(plots.budget_plots(summary)),
        "learning-curves": list(plots.learning_plots(summary)),
        "case-differences": list(plots.case_plots(summary)),
    }
    for name, drawn in figures.items():
        files |= {f"figures/{name}-{number}.svg": svg for number, (_, svg) in enumerate(drawn, start=1)}
    for number, picture in enumerate(summary.pictures, start=1):
        files[f"figures/worst-cases-{number}.png"] = base64.b64decode(picture.png_base64)
    if summary.overview:
        files["figures/overview.png"] = base64.b64decode(summary.overview.png_base64)
    page = _render(
        "report.html",
        {"base64": _base64},
        summary=summary,
        matched=" ".join(reading_notes(summary.contrasts(), summary.matched_by)),
        verdicts=by_heading(summary.contrasts()),
        tables=tables,
        figures=figures,
    )
    return files | {"report.html": page}


def write_report(files: Mapping[str, str | bytes], folder: Path) -> Path:
    for name, content in files.items():
        with atomic_write(folder / name) as file:
            file.write(_bytes(content))
    return folder / "report.html"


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


def _base64(content: str | bytes) -> str:
    return base64.b64encode(_bytes(content)).decode()


def _bytes(content: str | bytes) -> bytes:
    return content.encode() if isinstance(content, str) else content


def _render(name: str, filters: dict, **values: object) -> str:
    """Fill one of this package's HTML templates. All values are escaped."""
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters.update(filters)
    return environment.from_string(resources.files(__package__).joinpath(name).read_text("utf-8")).render(values)
