"""A comparison in one picture: a typical scan with its three masks, beside each method's gain and its interval."""

import io

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from segtrial.comparison.summary import ComparisonSummary
from segtrial.evaluation.pictures import add_legend, draw_slice
from segtrial.evaluation.slices import Slice, TypicalCase, crop_mm


def draw_overview(summary: ComparisonSummary, case: TypicalCase) -> bytes:
    """A PNG."""
    figure = Figure(figsize=(10, 4.9), layout="constrained")
    halves = figure.add_gridspec(1, 2, width_ratios=(5, 3))
    scans, gains = figure.add_subfigure(halves[0]), figure.add_subfigure(halves[1])
    first = next(iter(case.volumes.values()))
    upright = max((1, 0), key=lambda axis: (first.best_slice(axis).reference > 0).sum())
    shown: list[Slice] = []
    for row, axis in zip(scans.subplots(2, 3), (2, upright), strict=True):
        views = {title: volumes.best_slice(axis) for title, volumes in case.volumes.items()}
        crop, reference = crop_mm(list(views.values())), first.best_slice(axis).of_reference()
        for axes, (title, view) in zip(row, ({"Reference": reference} | views).items(), strict=True):
            draw_slice(axes, title if axis == 2 else "", view, crop)
        shown += views.values()
    add_legend(scans, shown, columns=3)
    scans.suptitle("The held-out scan with the median gain", fontsize=11)
    _draw_gains(gains.subplots(), summary)
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=130)
    return png.getvalue()


def _draw_gains(axes: Axes, summary: ComparisonSummary) -> None:
    contrasts = sorted(summary.leading_contrasts(), key=lambda each: each.difference.mean)
    for row, each in enumerate(contrasts):
        mean, interval = each.difference.mean, each.difference.interval
        colour = {"better": "#0072B2", "worse": "#D55E00"}.get(each.verdict, "#555555")
        axes.plot(interval or (), [row] * len(interval or ()), color=colour, linewidth=2.5)
        axes.plot(mean, row, "o", color=colour, markersize=8)
        span = f" ({interval[0]:z.3f} to {interval[1]:z.3f})" if interval else ""
        axes.annotate(
            f"{summary.titles[each.method]}: {mean:+z.3f}{span}",
            (0.02, row + 0.2),
            xycoords=axes.get_yaxis_transform(),
            parse_math=False,
            bbox={"facecolor": "white", "linewidth": 0, "pad": 1},
        )
    axes.axvline(0, color="black", linewidth=0.8)
    seeds = max(each.difference.seeds for each in contrasts)
    spread = f"with 95% intervals over {seeds} seeds" if seeds > 1 else "with one seed, and so no interval"
    axes.set(ylim=(-0.5, len(contrasts) - 0.3), yticks=[], xlabel=f"Dice gain at equal {summary.matched_by},\n{spread}")
    axes.margins(x=0.12)
    axes.locator_params(axis="x", nbins=5)
    axes.set_title(f"Against {summary.baseline}, {contrasts[0].labelled_scans} labelled scan(s)", fontsize=11)
    axes.spines[["top", "right", "left"]].set_visible(False)
