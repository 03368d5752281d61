"""A comparison as tables, and as one HTML file that needs nothing else."""

from collections.abc import Mapping, Sequence
from importlib import resources

import jinja2

from segtrial.evaluation.results import MethodResult, ScoreResult, TrainResult

Row = dict[str, str]
_COLUMNS = {"dice": ("Dice", 3), "hd95_mm": ("HD95 mm", 2), "assd_mm": ("ASSD mm", 2), "nsd": ("NSD", 3)}


def label_rows(result: ScoreResult) -> list[Row]:
    rows = [{"Label": label.name, **_metric_cells(label.metrics)} for label in result.labels]
    return [*rows, {"Label": "mean", **_metric_cells(result.metrics)}] if len(rows) > 1 else rows


def method_rows(methods: Sequence[MethodResult]) -> list[Row]:
    return [
        {
            "Method": method.method,
            "Labels": str(method.labelled or "all"),
            "Runs": str(method.runs),
            **_metric_cells(method.metrics),
            "Steps": f"{method.steps:.0f}",
            "Seconds": f"{method.train_seconds:.0f}",
        }
        for method in methods
    ]


def run_rows(runs: Sequence[TrainResult]) -> list[Row]:
    return [
        {
            "Method": run.method,
            "Labels": str(run.labelled),
            "Fold": str(run.fold),
            "Seed": str(run.seed),
            **_metric_cells(run.metrics),
            "Model": run.model_uri,
        }
        for run in runs
    ]


def render_report(title: str, methods: Sequence[MethodResult], runs: Sequence[TrainResult], settings: str) -> str:
    page = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    tables = {"Methods": method_rows(methods), "Runs": run_rows(runs)}
    return jinja2.Template(page, autoescape=True).render(title=title, tables=tables, settings=settings)


def _metric_cells(metrics: Mapping[str, float | None]) -> Row:
    return {
        heading: "-" if metrics.get(name) is None else f"{metrics[name]:.{digits}f}"
        for name, (heading, digits) in _COLUMNS.items()
    }
