"""The scores of registered pairs, and the files that `registration apply` wrote. This module needs no TensorFlow."""

from pathlib import Path

from segtrial.settings.types import Frozen
from segtrial.storage.tables import Records, Tabular
from segtrial.text import format_amount


class LabelOverlap(Frozen):
    label: int
    name: str
    dice_before: float
    dice: float
    hd95_mm: float | None


class PairScore(Frozen):
    moving: str
    fixed: str
    folding: float
    log_jacobian_sd: float
    labels: tuple[LabelOverlap, ...]
    """Empty unless both scans have a mask."""


class PairScores(Tabular):
    metrics: dict[str, float | None]
    """`dice_before`, `dice` and `hd95_mm` are means over labels of means over pairs, and None without masks."""
    labels: tuple[LabelOverlap, ...]
    pairs: tuple[PairScore, ...]
    warnings: tuple[str, ...] = ()

    def headline(self) -> str:
        if not self.pairs:
            return "No pair was scored"
        before, after, folding = (self.metrics[name] or 0.0 for name in ("dice_before", "dice", "folding"))
        dice = f"Dice {after:.3f}, from {before:.3f}; " if self.labels else ""
        return f"{dice}{folding:.3%} of voxels fold, on {len(self.pairs)} pair(s)"

    def tables(self) -> dict[str, Records]:
        rows = [
            pair.model_dump(exclude={"labels"}) | (label.model_dump() if label else {})
            for pair in self.pairs
            for label in pair.labels or [None]
        ]
        columns = dict.fromkeys(key for row in rows for key in row)
        return {"labels": [label.model_dump() for label in self.labels], "pairs": [columns | row for row in rows]}

    def rows(self) -> list[dict[str, str]]:
        return [
            {"Label": each.name, "Dice before": f"{each.dice_before:.3f}", "Dice": f"{each.dice:.3f}"}
            | {"HD95 mm": "" if each.hd95_mm is None else format_amount(each.hd95_mm, 2)}
            for each in self.labels
        ]


class Registered(Frozen):
    """The files that `apply` wrote. All but `inverse_field` are on the fixed scan's grid."""

    image: Path
    mask: Path | None
    field: Path
    inverse_field: Path | None
    folding: float
    warnings: tuple[str, ...]
