"""The tables and plots that describe scores over cases. Every report has them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from segtrial.evaluation.agreement import LEAST_PAIRS, agreement
from segtrial.evaluation.scores import CaseScore, observations, spreads
from segtrial.reporting.plots import Plot, blank_axes, to_svg
from segtrial.reporting.tables import COLUMNS, Row, digits_of, interval_cell, number_cell

_DIGITS = {metric: digits for metric, (_, digits) in COLUMNS.items()} | {"volume_error_ml": 2}
_MOST_PLOTTED = 40
"""Of boxes in one plot, and of plots of volumes. The tables have all."""
_LONGEST_NAME = 34
_BLUE = "#0072B2"


@dataclass(frozen=True)
class Cohort:
    """One model's or one method's scores, with a row for each case and label."""

    rows: Sequence[CaseScore]
    label_names: Mapping[int, str]
    cells: Row = field(default_factory=dict)
    """What tells it from a report's other cohorts, as the first cells of its tables' rows."""
    name: str = ""
    """The same for plots."""

    def by_label(self) -> Iterator[tuple[str, list[CaseScore]]]:
        for label in sorted({row.label for row in self.rows if row.reference_ml}):
            yield self.label_names[label], [row for row in self.rows if row.label == label and row.reference_ml]

    def volumes(self) -> Iterator[tuple[str, list[float], list[float]]]:
        """Each label's predicted and reference volumes, if enough of its references are whole."""
        for name, rows in self.by_label():
            if len(whole := [row for row in rows if not row.partial]) >= LEAST_PAIRS:
                yield name, [row.predicted_ml for row in whole], [row.reference_ml for row in whole]


def cohort_tables(cohorts: Sequence[Cohort]) -> dict[str, list[Row]]:
    """A table for each metric, and one of the volumes."""
    tables: dict[str, list[Row]] = {table_name(metric): [] for metric in _DIGITS}
    for cohort in cohorts:
        labels = list(cohort.by_label())
        for name, rows in [*labels, ("mean", list(cohort.rows))] if len(labels) > 1 else labels:
            for metric, found in spreads(rows).items():
                digits = digits_of(metric, found.mean, _DIGITS[metric])
                tables[table_name(metric)].append(
                    cohort.cells
                    | {"Label": name, "Mean": number_cell(found.mean, digits)}
                    | {"95% interval": interval_cell(found.interval, digits), "SD": number_cell(found.sd, digits)}
                    | {"Median": number_cell(found.median, digits), "Cases": str(found.cases)}
                    | {"Subjects": str(found.subjects or "")}
                )
    return tables | {"volumes": [row for cohort in cohorts for row in _volume_rows(cohort)]}


def table_name(metric: str) -> str:
    return "by-label-" + metric.removesuffix("_mm").removesuffix("_ml").replace("_", "-")


def cohort_figures(cohorts: Sequence[Cohort]) -> dict[str, list[Plot]]:
    volumes = [(cohort.name, *each) for cohort in cohorts for each in cohort.volumes()][:_MOST_PLOTTED]
    return {
        "boxes": [plot for metric in COLUMNS for plot in _box_plot(cohorts, metric)],
        "volumes": [(_joined(label, name), _bland_altman(*pair)) for name, label, *pair in volumes],
    }


def _volume_rows(cohort: Cohort) -> Iterator[Row]:
    for name, predicted, reference in cohort.volumes():
        found, digits = agreement(predicted, reference), _volume_digits(reference)
        yield (
            cohort.cells
            | {"Label": name, "Bias ml": f"{found.bias_ml:z.{digits}f}"}
            | {"95% limits ml": interval_cell(found.limits_ml, digits), "ICC": number_cell(found.icc, 3)}
            | {"Reference ml": number_cell(float(np.mean(reference)), digits), "Cases": str(len(reference))}
        )


def _volume_digits(volumes_ml: Sequence[float]) -> int:
    """Enough for three figures of the mean volume."""
    return max(1, 2 - math.floor(math.log10(np.mean(volumes_ml))))


def _box_plot(cohorts: Sequence[Cohort], metric: str) -> Iterator[Plot]:
    """Boxes lie on their sides, so that any number of names can be read. A label's cohorts stand together."""
    boxes = [
        (rows[0].label, _joined(name, cohort.name), values)
        for cohort in cohorts
        for name, rows in cohort.by_label()
        if (values := [each.value for each in observations(rows, metric)])
    ]
    if not any(len(values) > 1 for *_, values in boxes):
        return
    _, names, samples = zip(*sorted(boxes, key=lambda box: box[0])[:_MOST_PLOTTED], strict=True)
    axes = blank_axes(0.8 + 0.42 * len(samples))
    axes.boxplot(
        samples, orientation="horizontal", widths=0.6, showfliers=False, medianprops={"color": "black", "linewidth": 2}
    )
    for place, values in enumerate(samples, start=1):
        jitter = np.random.default_rng(0).uniform(-0.2, 0.2, len(values))
        axes.plot(values, place + jitter, ".", color=_BLUE, alpha=0.55, markersize=4)
    axes.set_yticks(
        range(1, len(names) + 1), [name.replace(", ", "\n", 1) for name in names], parse_math=False, fontsize=8.5
    )
    axes.set(xlabel=COLUMNS[metric][0], ylim=(len(names) + 0.5, 0.5))
    axes.locator_params(axis="x", nbins=6)
    if metric.endswith("_mm"):
        # One missed structure has a distance of hundreds of millimetres, which would flatten all the boxes.
        if max(map(max, samples)) > 20 * max(1.0, float(np.median(np.concatenate(samples)))):
            axes.set_xscale("symlog", linthresh=1)
            axes.xaxis.set_major_formatter("{x:g}")
        axes.set_xlim(left=0)
    cut = f", the first {_MOST_PLOTTED} of {len(boxes)}" if len(boxes) > _MOST_PLOTTED else ""
    yield COLUMNS[metric][0] + cut, to_svg(axes)


def _bland_altman(predicted: Sequence[float], reference: Sequence[float]) -> bytes:
    axes, found = blank_axes(2.8), agreement(predicted, reference)
    axes.plot(np.add(predicted, reference) / 2, np.subtract(predicted, reference), ".", color=_BLUE, alpha=0.7)
    axes.axhline(0, color="#bbbbbb", linewidth=0.8)
    axes.axhline(found.bias_ml, color="black")
    for limit in found.limits_ml:
        axes.axhline(limit, color="black", linestyle="dashed", linewidth=0.9)
    axes.set(xlabel="Mean of both volumes, ml", ylabel="Predicted less reference, ml")
    return to_svg(axes)


def _joined(label: str, cohort: str) -> str:
    return ", ".join(
        name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 3]}..." for name in (label, cohort) if name
    )
