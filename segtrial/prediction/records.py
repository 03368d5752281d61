"""The record that a folder of masks keeps of each prediction. This module needs no TensorFlow."""

import base64
import statistics
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field

from segtrial.data.formats import digest_of_files, files_of
from segtrial.data.formats.volume import Coding
from segtrial.data.geometry import Grid
from segtrial.data.labels import Region
from segtrial.data.predicted import Trace
from segtrial.errors import FileError
from segtrial.evaluation.thumbnails import in_radiological_convention
from segtrial.settings.types import Frozen
from segtrial.storage.records import Stored, digest, same_values

Flag = Literal["empty", "unusual volume", "cut by the edge", "unfamiliar scan", "pieces removed"]
State = Literal["waiting", "accepted", "corrected", "rejected", "failed"]
Action = Literal["predicted", "saved", "edited", "accepted", "rejected", "restored", "failed"]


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


class Assessment(Frozen):
    """All that is known of a predicted mask without reading it."""

    labels: tuple[LabelReview, ...] = ()
    legend: dict[int, str] = {}
    """The model's labels by their mask values, in the order of their colours."""
    members: dict[int, tuple[int, ...]] = {}
    """The mask values of each of `labels`, by its number."""
    usual_ml: dict[int, tuple[float, float]] = {}
    """The least and greatest volume of each in the training masks."""
    notes: tuple[str, ...] = ()
    picture: str = ""
    """WebP, in base 64."""
    trace: Trace = Trace(mark="")
    may_overlap: bool = False
    """Both the model and the mask's format let a voxel have several labels."""

    @property
    def regions(self) -> list[Region]:
        known = [each for each in self.labels if each.label in self.members]
        return [Region(name=each.label_name, values=self.members[each.label], number=each.label) for each in known]

    @property
    def confidence(self) -> float:
        return statistics.mean(label.confidence for label in self.labels) if self.labels else 0.0

    @property
    def flags(self) -> list[Flag]:
        return list(dict.fromkeys(flag for label in self.labels for flag in label.flags))


class Event(Frozen):
    """One step in the life of a mask, and the version of its file that was current afterwards."""

    action: Action
    state: State
    by: str
    """A person, or a model."""
    at: datetime | None = Field(default_factory=lambda: datetime.now(UTC))
    note: str = ""
    version: Annotated[str, Field(pattern="^[0-9a-f]*$")] = ""
    """A hash of the mask's files, under which they are kept. Empty for one that an earlier segtrial did not keep."""
    mark: str = ""
    """See `mask_mark`. Empty if the file could not be read."""
    origin: str = ""
    """For a prediction, the hashes of its models' weights and of its scan and settings. For a failure, of the input."""
    known: tuple[int, ...] = ()
    """The values of the labels that were looked for. Any other label may lie in the mask's background."""


def _with_history(old: dict[str, Any]) -> dict[str, Any]:
    """Earlier formats kept no version of a mask. It is compared with `mark` when the folder is next opened."""
    numbers = {row["label_name"]: row["label"] for row in old["labels"]}
    # Regions are scored under other names than the labels have, and their labels count from 1.
    values = [numbers[name] for name in old["legend"]] if list(numbers) == old["legend"] else None
    legend = dict(zip(values or range(1, len(old["legend"]) + 1), old["legend"], strict=True))
    picture = base64.b64encode(in_radiological_convention(base64.b64decode(old["picture"]))).decode()
    predicted = {"action": "predicted", "state": "waiting", "by": "an earlier model", "at": None}
    return {name: old[name] for name in ("case", "scans", "scan_digest", "mask")} | {
        "mask_stamp": "unknown",
        "assessment": {
            "labels": old["labels"],
            "legend": legend,
            "members": {value: [value] for value in values or ()},
            "notes": old["notes"],
            "picture": picture,
            "trace": {"mark": old["mark"]},
        },
        "history": [predicted | {"mark": old["mark"], "origin": old["origin"], "known": list(legend)}],
    }


class CaseReview(Stored):
    """One scan's mask, with all that models and people have done to it. A failed scan has a record without a mask."""

    VERSION = 3
    MIGRATIONS = {1: same_values, 2: _with_history}

    case: str
    scans: tuple[Path, ...]
    """Where the scan was last seen, with its files in the order of the model's channels."""
    scan_digest: str = ""
    """A hash of those files' bytes. This is what the mask belongs to, wherever the scan lies."""
    scan_stamp: str = ""
    """See `stamp`. While it stays, the scan is not hashed again."""
    channels: tuple[str, ...] = ()
    """The name of each channel, which is empty where the model knew none. Earlier formats recorded no channels."""
    shape: tuple[int, ...] = ()
    affine: tuple[tuple[float, ...], ...] = ()
    """The scan's grid in RAS order. Earlier formats did not record it."""
    mask: Annotated[str, Field(pattern="^[^/]*$")] = ""
    """The name of the file in the folder that holds the current version."""
    mask_stamp: str | None = None
    """That file's `stamp`. None until the current version is copied there."""
    name_reused: bool = False
    """That name may have stood for another scan's mask, which a viewer could still save there."""
    coding: Coding = Coding()
    assessment: Assessment = Assessment()
    """Of the latest prediction."""
    history: Annotated[tuple[Event, ...], Field(min_length=1)]

    @property
    def key(self) -> str:
        return digest(self.mask) if self.mask else digest("failed", self.scans)

    @property
    def latest(self) -> Event:
        return self.history[-1]

    @property
    def state(self) -> State:
        return self.latest.state

    @property
    def predictions(self) -> list[Event]:
        return [event for event in self.history if event.action == "predicted"]

    @property
    def grid(self) -> Grid | None:
        return Grid(self.shape, np.array(self.affine)) if self.shape else None

    @property
    def is_removed(self) -> bool:
        """Its file has left the folder. Its versions are still kept."""
        return self.mask_stamp == ""

    @property
    def is_untouched(self) -> bool:
        """Its voxels are a model's work alone, on which nobody has decided. Only such a mask is ever drawn again."""
        return self.state == "waiting" and self.is_predicted(self.latest.mark)

    @property
    def has_work(self) -> bool:
        """A person did something with it, even if that was undone."""
        return any(event.action not in ("predicted", "failed") for event in self.history)

    def is_predicted(self, mark: str) -> bool:
        """Whether a mask with this mark has the voxels of one of the predictions."""
        return bool(mark) and mark in {event.mark for event in self.predictions}

    def is_of(self, scans: Sequence[Path]) -> bool:
        """Whether these files hold the scan that was segmented."""
        if tuple(scans) == self.scans and self.scan_stamp and stamp(scans) == self.scan_stamp:
            return True
        with suppress(OSError, FileError):
            return digest_of_files(scans) == self.scan_digest
        return False

    def after(self, event: Event) -> Self:
        """The record with one more event. A new version has yet to be copied to the mask's file."""
        changes = {"mask_stamp": None} if event.version != self.latest.version or self.is_removed else {}
        return self.model_copy(update=changes | {"history": (*self.history, event)})


def stamp(paths: Iterable[Path]) -> str:
    """A hash of what the file system says of these scans. It is empty if one has gone."""
    with suppress(OSError, FileError):
        return stamp_of_files([file for path in paths for file in files_of(path)])
    return ""


def stamp_of_files(files: Iterable[Path]) -> str:
    # Sizes and times of change alone would miss two files that have swapped names.
    return digest([(each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in map(Path.stat, files)])


class Fate(Frozen):
    """What a retraining did with a reviewed case."""

    case: str
    use: Literal["training", "held out", "unused"]
    reason: str
    mask: str
    """The name of its file."""
    events: int
    """The length of its history then."""


class Schedule(Stored):
    """The scheduled model that a folder of masks belongs to, and its last retraining."""

    VERSION = 1

    model: str
    at: datetime | None = None
    decision: str = ""
    fates: tuple[Fate, ...] = ()
