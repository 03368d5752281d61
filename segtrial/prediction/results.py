"""What `predict` returns. This module needs no TensorFlow."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from pydantic import Field

from segtrial.data.findings import Finding
from segtrial.data.predicted import Trace
from segtrial.prediction.records import LabelReview
from segtrial.settings import Window
from segtrial.storage.tables import Records, Tabular
from segtrial.text import first_few


class Predictions(Tabular):
    outputs: tuple[Path, ...]
    probabilities: tuple[Path, ...]
    errors: tuple[Finding, ...]
    warnings: tuple[Finding, ...]
    windows: tuple[Window, ...]
    """Each model's scan windows and shortcuts."""
    reused: int = 0
    """How many of the masks an earlier call had written, or a person has reviewed."""
    cases: tuple[LabelReview, ...] = ()
    summary: Path | None = None
    review: Path | None = None
    """summary.csv and review.html, which a folder of masks gets."""
    traces: tuple[Trace, ...] = Field(default=(), exclude=True)
    """What the workspace remembers of each mask."""

    def headline(self) -> str:
        return f"{len(self.outputs)} mask(s), {len(self.warnings)} warning(s), {len(self.errors)} error(s)"

    def tables(self) -> dict[str, Records]:
        return {
            "outputs": [{"mask": str(path)} for path in self.outputs],
            "cases": [each.row() for each in self.cases],
            "warnings": [finding.model_dump() for finding in self.warnings],
            "errors": [finding.model_dump() for finding in self.errors],
        }

    def least_trusted(self, flagged: bool = False) -> list[dict[str, str]]:
        """A row of text for each case, or for each that has a flag."""
        by_case = defaultdict(list)
        for label in self.cases:
            by_case[label.case].append(label)
        confidence = {case: statistics.mean(each.confidence for each in own) for case, own in by_case.items()}
        rows = [
            {"Case": case, "Confidence": f"{confidence[case]:.2f}", "Flags": _flags_in_words(by_case[case])}
            for case in sorted(by_case, key=confidence.__getitem__)
        ]
        return [row for row in rows if row["Flags"] or not flagged]

    @classmethod
    def joined(cls, parts: Sequence["Predictions"]) -> "Predictions":
        lists = ("outputs", "probabilities", "errors", "warnings", "traces")
        merged = {name: sorted((item for part in parts for item in getattr(part, name)), key=str) for name in lists}
        merged["cases"] = sorted((row for part in parts for row in part.cases), key=lambda row: row.case)
        return cls.model_validate(merged | {"windows": parts[0].windows, "reused": sum(p.reused for p in parts)})


def _flags_in_words(labels: Sequence[LabelReview]) -> str:
    named = defaultdict(list)
    for label in labels:
        for flag in label.flags:
            named[flag].append(label.label_name)
    return "; ".join(
        flag if len(names) == len(labels) else f"{flag} ({first_few(names, 3)})" for flag, names in named.items()
    )
