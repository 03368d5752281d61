"""What `predict` returns, and the record that it keeps beside each mask. This module needs no TensorFlow."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, Self

from pydantic import Field

from segtrial.data.facts import states_of
from segtrial.data.findings import Finding
from segtrial.data.formats import digest_of_files
from segtrial.data.masks import empty_mark, is_untouched_prediction, mask_mark
from segtrial.data.scans import read_mask
from segtrial.errors import FileError
from segtrial.settings import Window
from segtrial.settings.types import Frozen
from segtrial.storage.records import Stored, digest, same_values
from segtrial.storage.tables import Records, Tabular
from segtrial.text import first_few

RECORDS_FOLDER = ".review"

Flag = Literal["empty", "unusual volume", "cut by the edge", "unfamiliar scan", "pieces removed"]


class LabelReview(Frozen):
    """One label or region of one predicted mask."""

    case: str
    label: int
    label_name: str
    volume_ml: float
    pieces: int
    confidence: float
    """From 0 to 1, and higher for a better mask. It ranks one model's masks, and is not their Dice."""
    flags: tuple[Flag, ...]
    removed_ml: float | None = None
    """What post-processing took away. Format 1 did not record it."""

    def row(self) -> dict[str, object]:
        return self.model_dump() | {"flags": "; ".join(self.flags)}


class CaseReview(Stored):
    """All that the review page shows of one mask, so that a later call need not predict it again."""

    VERSION = 2
    MIGRATIONS = {1: same_values}

    case: str
    scans: tuple[Path, ...]
    mask: str
    """The name of its file."""
    origin: str
    mark: str
    """See `mask_mark`."""
    scan_digest: str
    states: Sequence[tuple[int, int]]
    """The sizes and times of the scan's files and then the mask's. While they stay, neither is read again."""
    labels: tuple[LabelReview, ...]
    legend: tuple[str, ...]
    """The names of the classes in the picture, in the order of their colours."""
    notes: tuple[str, ...]
    picture: str
    """WebP, in base 64."""

    @property
    def confidence(self) -> float:
        return statistics.mean(label.confidence for label in self.labels)

    @property
    def flags(self) -> list[Flag]:
        return list(dict.fromkeys(flag for label in self.labels for flag in label.flags))

    def is_corrected(self, folder: Path) -> bool:
        """Whether the mask's voxels have changed. A file that cannot be read counts, so that its check names it."""
        states = states_of([path := folder / self.mask])
        if states == list(self.states[-len(states) :]) or is_untouched_prediction(path):
            return False
        with suppress(FileError):
            voxels = read_mask(path).voxels
            return self.mark != (mask_mark(voxels) or empty_mark(self.case, voxels.shape))
        return True

    def is_of(self, scans: Sequence[Path]) -> bool:
        """Whether these files hold the scan that was segmented."""
        states = states_of(scans)
        return (tuple(scans), states) == (self.scans, list(self.states[: len(states)])) or (
            digest_of_files(scans) == self.scan_digest
        )

    @staticmethod
    def path_for(mask: Path) -> Path:
        return mask.parent / RECORDS_FOLDER / f"{digest(mask.name)}.json"

    @classmethod
    def of_mask(cls, mask: Path) -> Self | None:
        """None if the record is missing or damaged, so that it is made again."""
        with suppress(FileNotFoundError, FileError):
            return cls.read(cls.path_for(mask))
        return None


def reviews_in(folder: Path) -> list[CaseReview]:
    """Those of the masks that the folder holds now, the least trusted first."""
    names = folder.iterdir() if (folder / RECORDS_FOLDER).is_dir() else ()
    return sorted(filter(None, map(CaseReview.of_mask, names)), key=lambda review: (review.confidence, review.case))


class Predictions(Tabular):
    outputs: tuple[Path, ...]
    probabilities: tuple[Path, ...]
    errors: tuple[Finding, ...]
    warnings: tuple[Finding, ...]
    windows: tuple[Window, ...]
    """Each model's scan windows and shortcuts."""
    reused: int = 0
    """How many of the masks an earlier call had written."""
    cases: tuple[LabelReview, ...] = ()
    summary: Path | None = None
    review: Path | None = None
    """summary.csv and review.html, which a folder of masks gets."""
    marks: tuple[str, ...] = Field(default=(), exclude=True)
    """The `mask_mark` of each mask."""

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
        lists = ("outputs", "probabilities", "errors", "warnings", "marks")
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
