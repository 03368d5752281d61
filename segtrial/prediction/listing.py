"""The cases of a folder of masks, as `segtrial review --list`, the page and the app's queue show them."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from segtrial.prediction.records import CaseReview, Flag, Schedule, State
from segtrial.settings.types import Frozen
from segtrial.storage.tables import Records, Tabular


class CaseRow(Frozen):
    case: str
    state: State
    confidence: float | None
    flags: tuple[Flag, ...]
    model: str | None
    scan: Path
    mask: str | None
    """The name of its file in the folder."""
    by: str
    at: datetime | None
    note: str
    """These three are of the latest decision, or else of the prediction or the failure."""
    use: str | None
    reason: str | None
    """What the last retraining did with the case as it is now, and why."""


class Reviews(Tabular):
    cases: tuple[CaseRow, ...]
    """The least trusted first."""
    url: str | None = None
    """The address of the app, with its token, while it is served."""

    def headline(self) -> str:
        return ", ".join(f"{count} {state}" for state, count in Counter(row.state for row in self.cases).items())

    def tables(self) -> dict[str, Records]:
        return {"cases": [row.model_dump() | {"flags": "; ".join(row.flags)} for row in self.cases]}


def case_rows(records: Sequence[CaseReview], schedule: Schedule | None) -> list[CaseRow]:
    fates = {(fate.mask, fate.events): fate for fate in schedule.fates} if schedule else {}
    rows = []
    for record in records:
        fate = fates.get((record.mask, len(record.history)))
        rows.append(
            CaseRow(
                case=record.case,
                state=record.state,
                confidence=round(record.assessment.confidence, 5) if record.mask else None,
                flags=tuple(record.assessment.flags),
                model=record.predictions[-1].by if record.mask else None,
                scan=record.scans[0],
                mask=record.mask or None,
                by=record.latest.by,
                at=record.latest.at,
                note=record.latest.note,
                use=fate.use if fate else None,
                reason=fate.reason if fate else None,
            )
        )
    return rows
