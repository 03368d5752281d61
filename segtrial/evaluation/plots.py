"""A comparison's plots. Every method has its own colour, marker and line, so that no one of them must be seen."""

import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, get_args

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from segtrial.config import MethodName
from segtrial.evaluation.study import BASELINE, Arm, Entry, Study, method_title

Plot = tuple[str, bytes]
"""A caption and an SVG."""
Arms = dict[Arm, list[Entry]]

# Okabe and Ito's palette.
_COLOURS = ("#000000", "#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9")
_MARKERS = "os^Dv"
_LINES = ("solid", "dashed", "dashdot", "dotted")


def budget_plots(study: Study) -> Iterator[Plot]:
    for variant in dict.fromkeys(arm.variant for arm in study.arms()):
        arms = {arm: entries for arm, entries in study.arms().items() if arm.variant == variant}
        budgets = list(dict.fromkeys(arm.labelled for arm in arms))
        methods = list(dict.fromkeys(arm.method for arm in arms))
        axes = new_axes("Labelled scans", "Dice")
        for position, method in enumerate(methods):
            shift = 0.07 * (position - (len(methods) - 1) / 2)
            dice = {budgets.index(arm.labelled) + shift: _dice(arms[arm]) for arm in arms if arm.method == method}
            dice = {x: values for x, values in dice.items() if values}
            axes.plot(list(dice), [np.mean(values) for values in dice.values()], **_style(method))
            for x, values in dice.items():
                axes.plot([x] * len(values), values, ".", color=_style(method)["color"], alpha=0.4)
        axes.set_xticks(range(len(budgets)), [str(budget or "all") for budget in budgets])
        axes.set_xlim(-0.4, len(budgets) - 0.6)
        _add_legend(axes)
        yield variant, to_svg(axes)


def learning_plots(study: Study) -> Iterator[Plot]:
    for caption, arms in by_setting(study).items():
        axes = new_axes("Training seconds", "Dice on the watched cases")
        for arm, entries in arms.items():
            for index, entry in enumerate(entry for entry in entries if entry.curve):
                style = _style(arm.method, markersize=3, linewidth=1.1, **({"label": None} if index else {}))
                axes.plot(*np.transpose(entry.curve), **style)
        if axes.lines:
            axes.set_xlim(left=0)
            _add_legend(axes)
            yield caption, to_svg(axes)


def case_plots(study: Study) -> Iterator[Plot]:
    for caption, arms in by_setting(study).items():
        baseline = next((case_dice(entries) for arm, entries in arms.items() if arm.method == BASELINE), {})
        gains = {arm.method: _gains(case_dice(entries), baseline) for arm, entries in arms.items()}
        gains = {method: values for method, values in gains.items() if values and method != BASELINE}
        if not gains:
            continue
        axes = new_axes("", "Dice less supervised's, by case")
        axes.axhline(0, color="black", linewidth=0.8)
        for x, (method, values) in enumerate(gains.items()):
            spread = np.random.default_rng(0).uniform(-0.22, 0.22, len(values))
            axes.plot(x + spread, values, **_style(method, linestyle="none", markersize=3.5, alpha=0.7))
            axes.plot([x - 0.32, x + 0.32], [np.median(values)] * 2, color="black")
        names = [f"{method_title(m)}\n{np.count_nonzero(np.array(v) > 0)} of {len(v)} up" for m, v in gains.items()]
        axes.set_xticks(range(len(names)), names)
        yield caption, to_svg(axes)


def by_setting(study: Study) -> dict[str, Arms]:
    """The arms of each variant and label budget."""
    grouped: dict[str, Arms] = defaultdict(dict)
    for arm, entries in study.arms().items():
        grouped[arm.setting()][arm] = entries
    return grouped


def case_dice(entries: Sequence[Entry]) -> dict[tuple[str, int], float]:
    """The mean over labels, by case and seed."""
    found = defaultdict(list)
    for entry in entries:
        for row in entry.result.cases:
            found[row.case, entry.result.seed].append(row.dice)
    return {key: float(np.mean(values)) for key, values in found.items()}


def new_axes(x: str, y: str) -> Axes:
    axes = Figure(figsize=(4.8, 3.4), layout="constrained").subplots()
    axes.set(xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e4e4e4")
    return axes


def to_svg(axes: Axes) -> bytes:
    svg = io.BytesIO()
    # With a fixed salt and no date, the same study gives the same bytes.
    with rc_context({"svg.hashsalt": "segtrial"}):
        axes.figure.figure.savefig(svg, format="svg", metadata={"Date": None})
    return svg.getvalue()


def _add_legend(axes: Axes) -> None:
    """Above the plot, since a dozen curves leave no corner free."""
    axes.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)


def _gains(ours: dict[tuple[str, int], float], baseline: dict[tuple[str, int], float]) -> list[float]:
    """For each case, the mean over seeds of the paired difference."""
    found = defaultdict(list)
    for case, seed in sorted(ours.keys() & baseline.keys()):
        found[case].append(ours[case, seed] - baseline[case, seed])
    return [float(np.mean(values)) for values in found.values()]


def _dice(entries: Sequence[Entry]) -> list[float]:
    return [dice for entry in entries if (dice := entry.result.metrics["dice"]) is not None]


def _style(method: str, **changes: Any) -> dict[str, Any]:
    index = [*get_args(MethodName), method].index(method)
    choices = {"color": _COLOURS, "marker": _MARKERS, "linestyle": _LINES}
    style = {name: values[index % len(values)] for name, values in choices.items()}
    return {**style, "label": method_title(method), **changes}
