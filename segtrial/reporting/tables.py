"""Results as rows of text, and rows as CSV or LaTeX."""

import csv
import io
from collections.abc import Mapping, Sequence

import numpy as np

from segtrial.evaluation.scores import ScoreResult
from segtrial.experiments.results import MethodResult
from segtrial.experiments.summary import Arm, ComparisonSummary, mean_metrics

Row = dict[str, str]
_COLUMNS = {"dice": ("Dice", 3), "hd95_mm": ("HD95 mm", 2), "assd_mm": ("ASSD mm", 2), "nsd": ("NSD", 3)}
_LATEX = str.maketrans(
    {mark: f"\\{mark}" for mark in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "*": "{*}", "\n": " ", "\r": " "}
)


def label_rows(result: ScoreResult) -> list[Row]:
    rows = [{"Label": label.name, **_metric_cells(label.metrics)} for label in result.labels]
    return [*rows, {"Label": "mean", **_metric_cells(result.metrics)}] if len(rows) > 1 else rows


def method_rows(methods: Sequence[MethodResult]) -> list[Row]:
    return [
        _arm_cells(Arm(each.variant, each.labelled, each.method))
        | {"Runs": str(each.runs), **_metric_cells(each.metrics)}
        | {"Steps": f"{each.steps:.0f}", "Seconds": f"{each.train_seconds:.0f}"}
        for each in methods
    ]


def comparison_tables(summary: ComparisonSummary) -> dict[str, list[Row]]:
    """The comparison's tables, keyed by their file names without an extension."""
    tables = {
        "verdicts": _verdict_rows(summary),
        "methods": method_rows(summary.methods()),
        "labels": _label_rows(summary),
        "cost": _cost_rows(summary),
        "runs": _run_rows(summary),
    }
    return {name: rows for name, rows in tables.items() if rows}


def to_csv(rows: Sequence[Mapping[str, object]]) -> str:
    """CSV in which no text can act as a spreadsheet formula."""
    text = io.StringIO()
    lines = [list(rows[0]), *(row.values() for row in rows)] if rows else []
    csv.writer(text, lineterminator="\n").writerows(map(_without_formula, line) for line in lines)
    return text.getvalue()


def to_latex(rows: Sequence[Row]) -> str:
    """A `tabular` for the booktabs package."""
    heading, *lines = (
        " & ".join(cell.translate(_LATEX) for cell in cells) + r" \\" for cells in (rows[0], *map(Row.values, rows))
    )
    begin = rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}"
    return "\n".join([begin, r"\toprule", heading, r"\midrule", *lines, r"\bottomrule", r"\end{tabular}", ""])


def _verdict_rows(summary: ComparisonSummary) -> list[Row]:
    rows = []
    for contrast in summary.contrasts():
        found = contrast.difference
        low, high = (f"{end:.4f}" for end in found.interval) if found.interval else ("", "")
        rows.append(
            _arm_cells(Arm(contrast.variant, contrast.labelled, contrast.method))
            | {"Against": contrast.against, "Pairs": str(found.pairs), "Dice gain": f"{found.mean:.4f}"}
            | {"95% from": low, "95% to": high, "Holm p": "" if found.p_holm is None else f"{found.p_holm:.2g}"}
            | {"Verdict": contrast.verdict}
        )
    return rows


def _label_rows(summary: ComparisonSummary) -> list[Row]:
    rows = []
    for arm, runs in summary.arms().items():
        labels = [label for run in runs for label in run.result.labels]
        for value, name in sorted({(label.label, label.name) for label in labels}):
            means = mean_metrics([label.metrics for label in labels if label.label == value])
            missed = sum(row.missed for run in runs for row in run.result.cases if row.label == value)
            rows.append(_arm_cells(arm) | {"Label": name, **_metric_cells(means), "Missed": str(missed)})
    return rows


def _cost_rows(summary: ComparisonSummary) -> list[Row]:
    return [
        _arm_cells(arm)
        | {
            "Epoch s": f"{np.mean([run.cost.epoch_seconds for run in runs]):.1f}",
            "Training s": f"{np.mean([run.result.train_seconds for run in runs]):.0f}",
            "CPU %": f"{np.mean([run.cost.cpu_percent for run in runs]):.0f}",
            "Peak MB": f"{max(run.cost.memory_mb for run in runs):.0f}",
        }
        for arm, runs in summary.arms().items()
    ]


def _run_rows(summary: ComparisonSummary) -> list[Row]:
    return [
        _arm_cells(run.arm)
        | {"Fold": str(run.result.fold), "Seed": str(run.result.seed), **_metric_cells(run.result.metrics)}
        | {"Model": run.result.model_uri, "Run id": run.result.run_id}
        for run in summary.runs
    ]


def _arm_cells(arm: Arm) -> Row:
    variant = {"Variant": arm.variant} if arm.variant else {}
    return {"Method": arm.method, **variant, "Labelled scans": str(arm.labelled or "all")}


def _metric_cells(metrics: Mapping[str, float | None]) -> Row:
    return {
        heading: "" if metrics.get(name) is None else f"{metrics[name]:.{digits}f}"
        for name, (heading, digits) in _COLUMNS.items()
    }


def _without_formula(cell: object) -> object:
    if not isinstance(cell, str) or cell.removeprefix("-").replace(".", "", 1).isdecimal():
        return cell
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
