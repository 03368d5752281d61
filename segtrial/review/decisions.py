"""What a reviewer can do with a case. Each decision adds an event to its record, and no version is ever removed."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from segtrial.data.formats.volume import Output
from segtrial.data.predicted import mark_of
from segtrial.data.scans import Scan
from segtrial.errors import FileError, InputError
from segtrial.prediction.folder import MaskFolder
from segtrial.prediction.outputs import drafted, mask_output
from segtrial.prediction.records import Action, CaseReview, Event, State
from segtrial.text import first_few

MOST_NOTE_CHARACTERS = 2000


class UnknownCase(InputError):
    """The folder has no such case."""


class Outdated(InputError):
    """The case has changed since the reviewer opened it."""


@dataclass(frozen=True)
class Ticket:
    """A case as a reviewer saw it. A decision counts only if it is still that scan, and nobody came between."""

    key: str
    scan: str
    events: int

    @classmethod
    def of(cls, record: CaseReview) -> Self:
        return cls(record.key, record.scan_digest, len(record.history))

    def __str__(self) -> str:
        return f"{self.key}-{self.scan}-{self.events}"

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (found := re.fullmatch(r"([0-9a-f]{20})-([0-9a-f]{20})-([1-9][0-9]{0,8})", text)):
            raise UnknownCase("That is not the id of a case. Ask for the next case again.")
        return cls(found[1], found[2], int(found[3]))

    def record(self, folder: MaskFolder) -> CaseReview:
        """The case's record as it is now."""
        record = folder.record(self.key)
        if not record or record.scan_digest != self.scan or len(record.history) < self.events:
            raise UnknownCase("That case is no longer in the folder. Open the next one.")
        return record


@dataclass(frozen=True)
class Reviewer:
    """Makes one person's decision."""

    folder: MaskFolder
    name: str
    note: str = ""

    def __post_init__(self) -> None:
        if len(self.note) > MOST_NOTE_CHARACTERS:
            raise InputError(f"A note may have {MOST_NOTE_CHARACTERS:,} characters. Shorten it.")

    def accept(self, ticket: Ticket) -> CaseReview:
        """Approve the current version. It counts as corrected if it is not the model's own."""
        with self.folder.locked():
            record = self._unchanged(ticket)
            if not record.latest.mark:
                raise FileError(self.folder.root / record.mask, "cannot be read on its scan's grid. Save it again.")
            return self._add(record, "accepted", _approved(record, record.latest.mark), record.latest)

    def reject(self, ticket: Ticket) -> CaseReview:
        with self.folder.locked():
            record = self._unchanged(ticket)
            return self._add(record, "rejected", "rejected", record.latest)

    def restore(self, ticket: Ticket, event: int) -> CaseReview:
        """Return to the state and the version that the case had after an earlier event, counted from 0."""
        with self.folder.locked():
            record = self._unchanged(ticket)
            if not 0 <= event < len(record.history):
                raise UnknownCase("The case has no such version.")
            earlier = record.history[event]
            self.folder.version_file(record, earlier.version)
            if not self.note and earlier.action != "predicted":
                return replace(self, note=earlier.note)._add(record, "restored", earlier.state, earlier)
            return self._add(record, "restored", earlier.state, earlier)

    def submit(self, ticket: Ticket, scan: Scan, values: np.ndarray, names: Mapping[int, str]) -> CaseReview:
        """Approve these mask values, which are on the scan's grid and have these names."""
        with self.folder.locked():
            record = ticket.record(self.folder)
            # A person's mask outweighs a prediction that came meanwhile.
            _require_no_events(record, [each for each in record.history[ticket.events :] if each.action != "predicted"])
            seen, mark = record.history[ticket.events - 1], mark_of(record.case, values)
            if mark == seen.mark and seen.version:
                return self._add(record, "accepted", _approved(record, mark), seen)
            with drafted(self.folder.root / record.mask, edited_output(record, scan, values, names)) as draft:
                made = seen.model_copy(update={"version": self.folder.keep(draft), "mark": mark})
            return self._add(record, "edited", _approved(record, mark), made)

    def _unchanged(self, ticket: Ticket) -> CaseReview:
        record = ticket.record(self.folder)
        _require_no_events(record, record.history[ticket.events :])
        return record

    def _add(self, record: CaseReview, action: Action, state: State, version: Event) -> CaseReview:
        """Add an event, after which the current version is that of another event."""
        kept = version.model_dump(include={"version", "mark", "known"})
        return self.folder.store(record.after(Event(action=action, state=state, by=self.name, note=self.note, **kept)))


def edited_output(record: CaseReview, scan: Scan, values: np.ndarray, names: Mapping[int, str]) -> Output:
    origin, regions = record.predictions[-1].origin, record.assessment.regions
    return mask_output(scan.as_stored(values), scan, names, origin, record.coding, edited=True, regions=regions)


def find_case(records: Sequence[CaseReview], name: str) -> CaseReview:
    """The record of a case's name, or of its mask's."""
    wanted = unicodedata.normalize("NFC", name)
    named = [each for each in records if wanted in (each.case, unicodedata.normalize("NFC", each.mask))]
    found = [each for each in named if each.mask]
    if named and not found:
        raise UnknownCase(f"'{name}' has no mask, since it failed. {named[0].latest.note}")
    if not found:
        raise UnknownCase(f"There is no case '{name}'. The folder has {first_few([each.case for each in records])}.")
    if found[1:]:
        raise UnknownCase(f"'{name}' has several masks. Give one of {first_few([each.mask for each in found])}.")
    return found[0]


def _approved(record: CaseReview, mark: str) -> State:
    return "accepted" if record.is_predicted(mark) else "corrected"


def _require_no_events(record: CaseReview, since: Sequence[Event]) -> None:
    if since:
        raise Outdated(f"'{record.case}' was {since[-1].action} by {since[-1].by} after you opened it. Open it again.")
