"""The candidates of `tune`, the choice among them, and the result."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from segtrial.settings import Window
from segtrial.settings.types import Frozen, Size
from segtrial.storage.tables import Records, Tabular
from segtrial.text import format_size

_GROWTH = (1.5, 2.0, 3.0)


class Candidate(Frozen):
    roi: Size
    overlap: float
    batch: int
    dice: float | None = None
    lesion_sensitivity: float | None = None
    lesion_precision: float | None = None
    lesion_f1: float | None = None
    false_lesions_per_scan: float | None = None
    """These four are None unless a label of the model is a lesion."""
    seconds: float | None = None
    """The mean time to run a prepared scan's windows, blend them, and return to the scan's own grid."""
    peak_memory_mb: float | None = None
    error: str | None = None
    """Why it has no figures."""

    @property
    def name(self) -> str:
        return f"{format_size(self.roi)}, overlap {self.overlap:g}, batch {self.batch}"

    def on(self, window: Window) -> Window:
        return window.model_copy(update=self.model_dump(include={"roi", "overlap", "batch"}))

    def row(self, lesions: bool = False) -> dict[str, str]:
        figures = {"Dice": (self.dice, 4), "Seconds": (self.seconds, 2), "Peak MB": (self.peak_memory_mb, 0)}
        cells = {
            name: "failed" if value is None else f"{value:.{digits}f}" for name, (value, digits) in figures.items()
        }
        if lesions:
            shown = {"Lesion sensitivity": self.lesion_sensitivity, "False per scan": self.false_lesions_per_scan}
            cells |= {name: "" if value is None else f"{value:.2f}" for name, value in shown.items()}
        return {"Window": format_size(self.roi), "Overlap": f"{self.overlap:g}", "Batch": str(self.batch)} | cells


def candidate_rows(candidates: Sequence[Candidate]) -> list[dict[str, str]]:
    lesions = any(each.lesion_sensitivity is not None for each in candidates)
    return [each.row(lesions) for each in candidates]


def growing_rois(roi: Sequence[int], stride: Sequence[int], scan: Sequence[int]) -> list[tuple[int, ...]]:
    """From the model's own window up to the largest scan. An axis of 1, as in 2D, stays."""
    rois = [tuple(roi)]
    for factor in (*_GROWTH, math.inf):
        sides = np.where(np.array(roi) > 1, np.minimum(np.multiply(roi, factor), np.clip(scan, roi, 1024)), 1)
        rois.append(tuple((np.ceil(sides / stride) * stride).astype(int).tolist()))
    return list(dict.fromkeys(rois))


def recommend(candidates: Sequence[Candidate], tolerance: float) -> Candidate | None:
    """The fastest whose Dice is within `tolerance` of the best, among those that find as many lesions as the first.

    Dice alone would not show that a window loses small lesions.
    """
    own = next((each.lesion_sensitivity for each in candidates if not each.error), None) or 0
    candidates = [each for each in candidates if (each.lesion_sensitivity or 0) >= own]
    measured = {each: (each.dice, each.seconds) for each in candidates if each.dice is not None and each.seconds}
    least = max((dice for dice, _ in measured.values()), default=0.0) - tolerance
    good = {each: seconds for each, (dice, seconds) in measured.items() if dice >= least}
    return min(good, key=good.__getitem__, default=None)


class TuneResult(Tabular):
    run_id: str
    run_url: str
    validation_cases: tuple[str, ...]
    left_out: int
    candidates: tuple[Candidate, ...]
    """The first is the model's own."""
    recommended: Candidate
    settings: Path
    """The recommendation as a file that `-c` accepts."""
    warnings: tuple[str, ...]

    def headline(self) -> str:
        return f"Recommended: {self.recommended.name}, saved as {self.settings}"

    def tables(self) -> dict[str, Records]:
        return {"candidates": [each.model_dump() for each in self.candidates]}
