"""A report's files: one HTML page that needs nothing else, with its tables and figures beside it."""

import base64
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2

from segtrial.evaluation.methods_text import MethodsText
from segtrial.reporting.plots import Plot
from segtrial.reporting.tables import Row, to_latex
from segtrial.storage.records import atomic_write
from segtrial.storage.tables import to_csv

Files = dict[str, str | bytes]
"""Contents by relative path."""
PAGE, SETTINGS_FILE, CASES_FILE = "report.html", "settings.yaml", "tables/cases.csv"


def page_files(
    template: str,
    tables: Mapping[str, Sequence[Row]],
    figures: Mapping[str, Sequence[Plot]],
    methods: MethodsText | None,
    settings: str,
    **values: object,
) -> Files:
    """Fill one of this package's templates, with all values escaped, and add the files that the page names."""
    tables, files = {name: rows for name, rows in tables.items() if rows}, Files({SETTINGS_FILE: settings})
    for name, rows in tables.items():
        files |= {f"tables/{name}.csv": to_csv(rows), f"tables/{name}.tex": to_latex(rows)}
    for name, drawn in figures.items():
        files |= {f"figures/{name}-{number}.svg": svg for number, (_, svg) in enumerate(drawn, start=1)}
    if methods:
        files["methods.txt"] = methods.as_text()
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("segtrial.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    page = environment.get_template(template).render(
        values, tables=tables, figures=figures, methods=methods, settings=settings
    )
    return files | {PAGE: page}


def write_report(files: Mapping[str, str | bytes], folder: Path) -> Path:
    for name, content in files.items():
        with atomic_write(folder / name) as file:
            file.write(content.encode() if isinstance(content, str) else content)
    return folder / PAGE


def command_line(arguments: Sequence[object], threads: int | None = None) -> str:
    """The command that repeats a report with its settings file. The number of threads changes how sums are rounded."""
    command = shlex.join(["segtrial", *map(str, arguments), "-c", SETTINGS_FILE])
    return f"SEGTRIAL_THREADS={threads} {command}" if threads else command
