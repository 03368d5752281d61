"""Results as rows of text, and rows as CSV or LaTeX."""

from collections.abc import Mapping, Sequence

import numpy as np

from segtrial.comparison.results import MethodResult
from segtrial.comparison.summary import ComparisonSummary, deviation, labelled_scans, mean_by_case
from segtrial.evaluation.lesions import Detection
from segtrial.evaluation.scores import ScoreResult, mean_metrics
from segtrial.runs.results import Arm
from segtrial.text import decimals_for

Row = dict[str, str]
COLUMNS = {"dice": ("Dice", 3), "hd95_mm": ("HD95 mm", 2), "assd_mm": ("ASSD mm", 2), "nsd": ("NSD", 3)}
_LESION_COLUMNS = {
    "lesion_sensitivity": ("Lesion sensitivity", 3),
    "lesion_precision": ("Precision", 3),
    "lesion_f1": ("F1", 3),
    "false_lesions_per_scan": ("False per scan", 2),
}
_LATEX = str.maketrans(
    {mark: f"\\{mark}" for mark in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "*": "{*}", "\n": " ", "\r": " "}
)


def label_rows(result: ScoreResult, volumes: bool = False, missed: bool = False) -> list[Row]:
    """A row for each label, and their mean. The switches add the volume error, and how often a label was missed."""
    named = [
        (label.name, label.metrics, label.statistics["dice"].interval if label.statistics else None, {label.label})
        for label in result.labels
        if label.metrics["dice"] is not None
    ]
    mean = "mean", result.metrics, result.intervals.get("dice"), {label.label for label in result.labels}
    rows = []
    for name, metrics, interval, labels in [*named, mean] if len(named) > 1 else named:
        cells = metric_cells(metrics)
        row = {"Label": name, "Dice": cells.pop("Dice")}
        if result.intervals.get("dice"):
            row["95% interval"] = interval_cell(interval, 3)
        row |= cells | ({"Volume error ml": number_cell(metrics.get("volume_error_ml"), 2)} if volumes else {})
        if missed:
            row["Missed"] = str(sum(case.missed for case in result.cases if case.label in labels))
        rows.append(row)
    return rows


def lesion_rows(lesions: Mapping[str, Detection]) -> list[Row]:
    """A row for each named label."""
    return [
        {"Label": name, "Found": f"{counts.found_lesions} of {counts.reference_lesions}"}
        | _lesion_cells(counts)
        | {"Marked ml": number_cell(counts.marked_negative_ml if counts.negative_scans else None, 3)}
        for name, counts in lesions.items()
    ]


def size_rows(lesions: Mapping[str, Detection]) -> list[Row]:
    """A row for each named label and bin of sizes."""
    return [
        {"Label": name, "Size mm3": each.name, "Found": f"{each.found_lesions} of {each.reference_lesions}"}
        | metric_cells(each.rates(counts.scans), _LESION_COLUMNS)
        for name, counts in lesions.items()
        for each in counts.by_size
    ]


def lesion_sentence(counts: Detection) -> str:
    """One label's lesion figures in words."""
    cells = _lesion_cells(counts)
    figures = " ".join(f"{heading}: {cell}." for heading, cell in cells.items() if cell)
    return f"found {counts.found_lesions} of {counts.reference_lesions}. {figures}"


def method_lesion_rows(methods: Sequence[MethodResult]) -> list[Row]:
    """A row for each method and lesion label. To fit a terminal, what all rows share is left out."""
    rows = [
        _method_cells(each) | {"Label": name} | _lesion_cells(counts)
        for each in methods
        for name, counts in each.lesions.items()
    ]
    shared = [heading for heading in ("Labelled scans", "Label") if len({row[heading] for row in rows}) == 1]
    return [{heading: cell for heading, cell in row.items() if heading not in shared} for row in rows]


def method_rows(methods: Sequence[MethodResult], spreads: bool = False) -> list[Row]:
    """`spreads` adds the standard deviations and the numbers of scans, for which a terminal is too narrow."""
    rows = []
    for each in methods:
        row = _method_cells(each) | {"Runs": str(each.runs)}
        metrics = metric_cells(each.metrics)
        if spreads:
            row |= {
                "Unlabelled scans": str(each.unlabelled_scans),
                "Cases": str(each.cases),
                "Dice": metrics.pop("Dice"),
            }
            row |= {"SD, runs": number_cell(each.dice_sd_runs, 3), "SD, cases": number_cell(each.dice_sd_cases, 3)}
        rows.append(row | metrics | {"Steps": f"{each.steps:.0f}", "Seconds": f"{each.train_seconds:.0f}"})
    return rows


def case_rows(summary: ComparisonSummary) -> list[dict[str, object]]:
    """Every run's unrounded scores, for each case and label."""
    return [
        {"method": run.arm.method, "variant": run.arm.variant, "labelled_scans": run.result.labelled}
        | {"fold": run.result.fold, "seed": run.result.seed, **row}
        for run in summary.runs
        for row in run.result.tables()["cases"]
    ]


def comparison_tables(summary: ComparisonSummary) -> dict[str, list[Row]]:
    """The comparison's tables, keyed by their file names without an extension."""
    methods = summary.methods()
    tables = {
        "verdicts": _verdict_rows(summary),
        "methods": method_rows(methods, spreads=True),
        "labels": _label_rows(summary),
        "lesions": [_method_cells(each) | row for each in methods for row in lesion_rows(each.lesions)],
        "lesion-sizes": [_method_cells(each) | row for each in methods for row in size_rows(each.lesions)],
        "cost": _cost_rows(summary),
        "runs": _run_rows(summary),
    }
    return {name: rows for name, rows in tables.items() if rows}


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
        low, high = (f"{end:z.4f}" for end in found.interval) if found.interval else ("", "")
        rows.append(
            arm_cells(Arm(contrast.variant, contrast.labelled, contrast.method), contrast.labelled_scans)
            | {"Against": contrast.against, "Pairs": str(found.pairs), "Dice gain": f"{found.mean:z.4f}"}
            | {"95% from": low, "95% to": high, "Holm p": "" if found.p_holm is None else f"{found.p_holm:.2g}"}
            | {"Verdict": contrast.verdict}
        )
    return rows


def _label_rows(summary: ComparisonSummary) -> list[Row]:
    any_marked = any(row.dice is None for run in summary.runs for row in run.result.cases)
    rows = []
    for arm, runs in summary.arms().items():
        labels = [label for run in runs for label in run.result.labels]
        for value, name in sorted({(label.label, label.name) for label in labels}):
            means = mean_metrics([label.metrics for label in labels if label.label == value])
            scored = [(run.result.seed, row) for run in runs for row in run.result.cases if row.label == value]
            by_case = mean_by_case({(row.case, seed): row.dice for seed, row in scored if row.dice is not None})
            cells = metric_cells(means)
            rows.append(
                arm_cells(arm, labelled_scans(runs))
                | {"Label": name, "Cases": str(len(by_case)), "Dice": cells.pop("Dice")}
                | {"SD, cases": number_cell(deviation(by_case), 3), **cells}
                | {"Missed": str(sum(row.missed for _, row in scored))}
                | ({"Negative scans marked": str(sum(row.dice is None for _, row in scored))} if any_marked else {})
            )
    return rows


def _cost_rows(summary: ComparisonSummary) -> list[Row]:
    return [
        arm_cells(arm, labelled_scans(runs))
        | {
            "Epoch s": f"{np.mean([run.cost.epoch_seconds for run in runs]):.1f}",
            "Start-up s": f"{np.mean([run.result.seconds.get('starting', 0.0) for run in runs]):.1f}",
            "Training s": f"{np.mean([run.result.train_seconds for run in runs]):.0f}",
            "CPU %": f"{np.mean([run.cost.cpu_percent for run in runs]):.0f}",
            "Peak MB": f"{np.mean([run.cost.memory_mb for run in runs]):.0f}",
        }
        for arm, runs in summary.arms().items()
    ]


def _run_rows(summary: ComparisonSummary) -> list[Row]:
    return [
        arm_cells(run.arm, run.result.labelled)
        | {"Fold": str(run.result.fold), "Seed": str(run.result.seed), **metric_cells(run.result.metrics)}
        | {"Model": run.result.model_uri, "Run id": run.result.run_id}
        for run in summary.runs
    ]


def arm_cells(arm: Arm, labelled: int) -> Row:
    variant = {"Variant": arm.variant} if arm.variant else {}
    return {"Method": arm.method, **variant, "Labelled scans": str(labelled)}


def _method_cells(method: MethodResult) -> Row:
    return arm_cells(Arm(method.variant, method.labelled, method.method), method.labelled_scans)


def metric_cells(metrics: Mapping[str, float | None], columns: Mapping[str, tuple[str, int]] = COLUMNS) -> Row:
    return {
        heading: number_cell(metrics.get(name), digits_of(name, metrics.get(name), digits))
        for name, (heading, digits) in columns.items()
    }


def digits_of(metric: str, value: float | None, least: int) -> int:
    """A small specimen's lengths and volumes need more decimals than a human's."""
    return decimals_for(value, least) if metric.endswith(("_mm", "_ml")) else least


def _lesion_cells(counts: Detection) -> Row:
    marked = f"{counts.marked_negative_scans} of {counts.negative_scans}" if counts.negative_scans else ""
    return metric_cells(counts.metrics(), _LESION_COLUMNS) | {"Negative scans marked": marked}


def number_cell(value: float | None, digits: int) -> str:
    return "" if value is None else f"{value:.{digits}f}"


def interval_cell(interval: tuple[float, float] | None, digits: int) -> str:
    return " to ".join(f"{end:z.{digits}f}" for end in interval or ())
