"""Plots. Each method has its own colour, marker and line style, so that plots also work in greyscale."""

import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, get_args

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from segtrial.comparison.summary import ComparisonSummary, case_dice, labelled_scans, mean_by_case
from segtrial.runs.results import Arm, RunSummary
from segtrial.settings import DefaultMethod
from segtrial.text import format_size
from segtrial.tuning.candidates import Candidate

Plot = tuple[str, bytes]
"""A caption and an SVG."""
Arms = dict[Arm, list[RunSummary]]

# Okabe and Ito's palette.
_COLOURS = ("#000000", "#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9")
_MARKERS = "os^Dv"
_LINES = ("solid", "dashed", "dashdot", "dotted")
_LEAST_DICE_RANGE = 0.1


def budget_plots(summary: ComparisonSummary) -> Iterator[Plot]:
    for variant in dict.fromkeys(arm.variant for arm in summary.arms()):
        arms = {arm: runs for arm, runs in summary.arms().items() if arm.variant == variant}
        budgets = list(dict.fromkeys(arm.labelled for arm in arms))
        if len(budgets) == 1:
            continue
        methods = list(dict.fromkeys(arm.method for arm in arms))
        axes = new_axes("Labelled scans", "Dice")
        for position, method in enumerate(methods):
            shift = 0.07 * (position - (len(methods) - 1) / 2)
            dice = {budgets.index(arm.labelled) + shift: _dice(arms[arm]) for arm in arms if arm.method == method}
            dice = {x: values for x, values in dice.items() if values}
            axes.plot(list(dice), [np.mean(values) for values in dice.values()], **_style(summary, method))
            for x, values in dice.items():
                axes.plot([x] * len(values), values, ".", color=_style(summary, method)["color"], alpha=0.4)
        counts = {arm.labelled: labelled_scans(runs) for arm, runs in arms.items()}
        axes.set_xticks(range(len(budgets)), [str(counts[budget]) for budget in budgets])
        keep_ties_small(axes)
        axes.set_xlim(-0.4, len(budgets) - 0.6)
        _add_legend(axes)
        yield variant, to_svg(axes)


def learning_plots(summary: ComparisonSummary) -> Iterator[Plot]:
    for caption, arms in by_setting(summary).items():
        counts = sorted({run.curve_cases for runs in arms.values() for run in runs if run.curve_cases})
        axes = new_axes("Training seconds", f"Dice on {' or '.join(map(str, counts)) or 'a few'} held-out cases")
        for arm, runs in arms.items():
            for index, run in enumerate(run for run in runs if len(run.curve) > 1):
                style = _style(summary, arm.method, markersize=3, linewidth=1.1)
                if index > 0:
                    style["label"] = None  # The legend names each method once.
                axes.plot(*np.transpose(run.curve), **style)
        if axes.lines:
            axes.set_xlim(left=0)
            keep_ties_small(axes)
            _add_legend(axes)
            yield caption, to_svg(axes)


def case_plots(summary: ComparisonSummary) -> Iterator[Plot]:
    for caption, arms in by_setting(summary).items():
        baseline = next((case_dice(runs) for arm, runs in arms.items() if arm.method == summary.baseline), {})
        gains = {arm.method: _gains(case_dice(runs), baseline) for arm, runs in arms.items()}
        gains = {method: values for method, values in gains.items() if values and method != summary.baseline}
        if not gains:
            continue
        axes = new_axes("", f"Dice gain over {summary.baseline}, by case")
        axes.axhline(0, color="black", linewidth=0.8)
        for x, (method, values) in enumerate(gains.items()):
            spread = np.random.default_rng(0).uniform(-0.22, 0.22, len(values))
            axes.plot(x + spread, values, **_style(summary, method, linestyle="none", markersize=3.5, alpha=0.7))
            axes.plot([x - 0.32, x + 0.32], [np.median(values)] * 2, color="black")
        names = [
            f"{summary.titles[m]}\n{np.count_nonzero(np.array(v) > 0)} of {len(v)} higher" for m, v in gains.items()
        ]
        axes.set_xticks(range(len(names)), names, parse_math=False, fontsize=min(10, 34 / len(names)))
        keep_ties_small(axes)
        yield caption, to_svg(axes)


def plot_sweep(candidates: Sequence[Candidate], recommended: Candidate) -> bytes:
    """A PNG of Dice against time."""
    axes = new_axes("Seconds for each scan", "Dice")
    measured = [each for each in candidates if not each.error]
    for index, roi in enumerate(dict.fromkeys(each.roi for each in measured)):
        points = [(each.seconds, each.dice) for each in measured if each.roi == roi]
        axes.plot(*zip(*points, strict=True), "os^DvP"[index % 6], label=format_size(roi))
    chosen = np.array([recommended.seconds, recommended.dice])
    axes.plot(*chosen, "o", markersize=15, fillstyle="none", color="black", label="recommended")
    axes.set_xlim(left=0)
    keep_ties_small(axes)
    axes.legend(frameon=False, fontsize=8, labelspacing=1.0)
    png = io.BytesIO()
    axes.figure.figure.savefig(png, format="png", dpi=150)
    return png.getvalue()


def by_setting(summary: ComparisonSummary) -> dict[str, Arms]:
    """Group the runs by variant and number of labelled scans, and within each group by method."""
    grouped: dict[str, Arms] = defaultdict(dict)
    for arm, runs in summary.arms().items():
        grouped[arm.setting(labelled_scans(runs))][arm] = runs
    return grouped


def blank_axes(height_inches: float) -> Axes:
    axes = Figure(figsize=(4.8, height_inches), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def new_axes(x: str, y: str) -> Axes:
    axes = blank_axes(3.4)
    axes.set(xlabel=x, ylabel=y)
    axes.grid(axis="y", color="#e4e4e4")
    return axes


def keep_ties_small(axes: Axes) -> None:
    """Widen an axis of Dice, on which a difference of a few thousandths would otherwise fill the plot."""
    low, high = axes.get_ylim()
    if high - low < _LEAST_DICE_RANGE:
        top = min((low + high + _LEAST_DICE_RANGE) / 2, max(high, 1.0))
        axes.set_ylim(top - _LEAST_DICE_RANGE, top)


def to_svg(axes: Axes) -> bytes:
    svg = io.BytesIO()
    # With a fixed salt and no date, the same summary gives the same bytes.
    with rc_context({"svg.hashsalt": "segtrial"}):
        axes.figure.figure.savefig(svg, format="svg", metadata={"Date": None})
    return svg.getvalue()


def _add_legend(axes: Axes) -> None:
    """Put the legend above the plot, because many curves leave no corner free."""
    for text in axes.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2).get_texts():
        text.set_parse_math(False)


def _gains(ours: dict[tuple[str, int], float], baseline: dict[tuple[str, int], float]) -> list[float]:
    """For each case, the mean over seeds of the paired difference."""
    return mean_by_case({key: ours[key] - baseline[key] for key in ours.keys() & baseline.keys()})


def _dice(runs: Sequence[RunSummary]) -> list[float]:
    return [dice for run in runs if (dice := run.result.metrics["dice"]) is not None]


def _style(summary: ComparisonSummary, method: str, **changes: Any) -> dict[str, Any]:
    """A built-in method has the same style in every report. Methods from plug-ins take the next styles in order."""
    index = list(dict.fromkeys([*get_args(DefaultMethod), *summary.titles])).index(method)
    choices = {"color": _COLOURS, "marker": _MARKERS, "linestyle": _LINES}
    style = {name: values[index % len(values)] for name, values in choices.items()}
    return {**style, "label": summary.titles[method], **changes}
