"""Read a mask that a person saved, and work out what the saving means."""

import pwd
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from segtrial.data.canvas import Canvas
from segtrial.data.cases import Case
from segtrial.data.formats import DICOM, format_by_name, origin_of, segments_module, signature_of
from segtrial.data.geometry import Grid
from segtrial.data.labels import Region
from segtrial.data.masks import read_case_mask
from segtrial.data.predicted import mark_of
from segtrial.data.scans import read_mask, value_counts
from segtrial.data.segments import segments_by_name
from segtrial.errors import FileError
from segtrial.prediction.outputs import is_signed_for
from segtrial.prediction.records import CaseReview, Event, State

_UNCHANGED = "It was saved without a change. Accept it if it is right."
_MAYBE_ANOTHERS = "The saved file may be another scan's mask. Look at it, and accept it if it is this scan's."


def read_by_name(
    path: Path, canvas: Canvas, legend: Mapping[int, str], regions: Sequence[Region]
) -> tuple[np.ndarray, dict[int, str]]:
    """Read a mask whose segments are matched with the legend by name, whatever their numbers.

    Returns its values on the canvas, with layers where they overlap, and the legend with any further label that is
    drawn in it.
    """
    segments = segments_by_name(path, legend, regions)
    case = Case(name="", images=(canvas.source,), label=path, segments=segments, predicted_labels=tuple(legend))
    values = read_case_mask(case, canvas)[0].layers
    names = {each.value: each.name for each in segments or ()}
    more = {value: names.get(value, f"value {value}") for value in value_counts(values) if value not in legend}
    return values, dict(legend) | more


def saved_mark(record: CaseReview, path: Path) -> str:
    """The `mask_mark` of a version of the record's mask, without reading the scan. Empty if it cannot be read."""
    latest = record.predictions[-1]
    # Without its series, a SEG cannot always be placed.
    if format_by_name(path) is DICOM and origin_of(path) == latest.origin:
        return latest.mark
    with suppress(FileError):
        grid = record.grid or _own_canvas_grid(path, record)
        canvas, known = Canvas(record.scans[0], grid), record.assessment
        return mark_of(record.case, read_by_name(path, canvas, known.legend, known.regions)[0])
    return ""


def saving(record: CaseReview, file: Path, kept: Path, version: str, mark: str) -> Event:
    """The event for the folder's `file`, which someone saved over, and of which `kept` is a copy."""
    state: State = "corrected"
    note = ""
    if mark and mark == record.latest.mark:
        state = record.state
        note = _UNCHANGED if record.is_predicted(mark) and state == "waiting" else record.latest.note
    elif record.is_predicted(mark):
        state, note = "waiting", _UNCHANGED
    elif may_be_anothers(record, kept, record.name_reused):
        state, note = "waiting", _MAYBE_ANOTHERS
    found = file.stat()
    by = str(found.st_uid)
    with suppress(KeyError):
        by = pwd.getpwuid(found.st_uid).pw_name
    # The viewer may have opened any of the predictions.
    known = set.intersection(*(set(event.known) for event in record.predictions if event.known))
    at = datetime.fromtimestamp(found.st_mtime, UTC)
    return Event(
        action="saved", state=state, by=by, at=at, note=note, version=version, mark=mark, known=tuple(sorted(known))
    )


def may_be_anothers(record: CaseReview, path: Path, if_unsigned: bool = False) -> bool:
    """Whether the file's header says that it began as another scan's prediction."""
    if (is_own := is_signed_for(path, record.scan_digest)) is not None:
        return not is_own
    # The signatures of version 0.2.0 tell only one prediction from another.
    if (signature := signature_of(path)) and signature.origin:
        return signature.origin not in {event.origin for event in record.predictions}
    return if_unsigned


def _own_canvas_grid(path: Path, record: CaseReview) -> Grid:
    """The grid of the file itself in RAS order, for a record that does not know its scan's."""
    if not segments_by_name(path, record.assessment.legend):
        return read_mask(path).grid
    if (grid := segments_module(path).own_grid(path)) is None:
        raise FileError(path, "has no grid of its own.")
    return grid.turned(grid.orientation())
