"""The scans and masks that reviewers look at."""

import math
import shutil
import tempfile
import threading
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from scipy import ndimage

from segtrial.data.components import pieces_of
from segtrial.data.formats import holds_overlaps, split_name
from segtrial.data.geometry import bounding_box
from segtrial.data.labels import Label, LabelEncoding
from segtrial.data.layers import holds, overlaps_in, top
from segtrial.data.scans import Scan, read_image
from segtrial.data.segments import segments_by_name
from segtrial.errors import FileError, InputError
from segtrial.evaluation.slices import fullest_slice
from segtrial.prediction.folder import MaskFolder
from segtrial.prediction.records import CaseReview, stamp
from segtrial.prediction.saved_masks import may_be_anothers, read_by_name
from segtrial.review.decisions import Ticket
from segtrial.settings.types import Frozen
from segtrial.text import first_few, quoted

_SCANS_KEPT = 3
"""The open case, the next one, and one for a second reviewer."""
_MOST_PIECES, _MOST_CLASSES = 300, 255


class Piece(Frozen):
    label: int
    """Its class."""
    voxel: tuple[int, ...]
    """The one of its voxels that is nearest to its centre."""
    voxels: int


@dataclass(frozen=True)
class ShownMask:
    values: np.ndarray
    """(x, y, z) on the scan's grid, with layers where labels overlap."""
    names: dict[int, str]
    """By value. The one at position `i` is class `i + 1`."""

    def encoding(self) -> LabelEncoding:
        """The labels, and a class for each of their overlaps in this mask."""
        labels = tuple(Label(name=name, values=(value,)) for value, name in self.names.items())
        encoding = LabelEncoding(
            labels, overlaps=tuple({frozenset(own): own for own in overlaps_in(self.values)}.values())
        )
        if encoding.classes > _MOST_CLASSES:
            raise InputError(
                f"The mask has over {_MOST_CLASSES} labels and overlaps. Download it, and use another viewer."
            )
        return encoding

    def classes(self) -> np.ndarray:
        """(x, y, z) uint8, with x varying fastest in memory."""
        return self.encoding().to_classes(self.values)

    def pieces(self) -> list[Piece]:
        """The 26-connected pieces of all labels, the largest first."""
        found, whole = [], bounding_box(top(self.values)) or (slice(0, 0),) * 3
        for label, value in enumerate(self.names, start=1):
            if (box := bounding_box(own := holds(self.values[whole], [value]))) is None:
                continue
            numbered = pieces_of(own[box])
            sizes, places = np.bincount(numbered.ravel())[1:], ndimage.find_objects(numbered)
            for index in np.argsort(-sizes)[:_MOST_PIECES]:
                inside = np.argwhere(numbered[places[index]] == index + 1)
                middle = inside[np.square(inside - inside.mean(axis=0)).sum(axis=1).argmin()]
                corner = [sum(part.start for part in parts) for parts in zip(whole, box, places[index], strict=True)]
                found.append(Piece(label=label, voxel=(middle + corner).tolist(), voxels=len(inside)))
        return sorted(found, key=lambda piece: -piece.voxels)[:_MOST_PIECES]

    def opening_voxel(self, pieces: list[Piece]) -> tuple[int, ...]:
        """Where the planes first cross: in the largest piece of a lone label, or else where they show most labels."""
        if len({piece.label for piece in pieces}) == 1:
            return pieces[0].voxel
        classes = self.classes()
        return tuple(fullest_slice(classes, axis)[0] for axis in range(3))


class Volumes:
    """Reads the scans and masks of a folder's cases, and holds the latest scans in memory."""

    def __init__(self, folder: MaskFolder) -> None:
        self.folder = folder
        self._scans: OrderedDict[str, Scan] = OrderedDict()
        self._reading, self._listing = threading.Lock(), threading.Lock()

    def scan(self, record: CaseReview) -> Scan:
        """The scan that the record's mask was made from, and never another that lies in its place."""
        if found := self._held(record):
            return found
        with self._reading:
            if found := self._held(record):
                return found
            seen = stamp(record.scans)
            if not record.is_of(record.scans) or ((scan := read_image(record.scans)) and stamp(record.scans) != seen):
                raise FileError(
                    record.scans[0],
                    "has gone, or is no longer the scan that was segmented. Put it back, or give its folder as "
                    "`segtrial review --scans`.",
                )
            with self._listing:
                self._scans[record.scan_digest] = scan
                if len(self._scans) > _SCANS_KEPT:
                    self._scans.popitem(last=False)
            return scan

    def mask(self, ticket: Ticket) -> ShownMask:
        """The version that was current for this ticket."""
        record = ticket.record(self.folder)
        scan, path = self.scan(record), self.folder.version_file(record, record.history[ticket.events - 1].version)
        try:
            return ShownMask(*read_by_name(path, scan.canvas, record.assessment.legend, record.assessment.regions))
        except FileError as error:
            raise FileError(self.folder.root / record.mask, error.message) from error

    def uploaded(
        self, ticket: Ticket, content: IO[bytes], file_name: str, names: dict[int, str]
    ) -> tuple[ShownMask, bool]:
        """Read a mask that a reviewer sent, on the grid of the ticket's scan.

        Also returns whether it names its segments, which are then matched with `names`.
        """
        record, parts = ticket.record(self.folder), split_name(Path(file_name).name)
        if not parts or parts[1].lower().startswith((".hdr", ".mhd", ".nhdr", ".seg.nhdr")):
            raise FileError(file_name, "is not a mask in one file. Give NIfTI, NRRD, .seg.nrrd, MHA or DICOM SEG.")
        scan = self.scan(record)
        with tempfile.TemporaryDirectory() as scratch:
            with (path := Path(scratch) / f"mask{parts[1]}").open("wb") as file:
                shutil.copyfileobj(content, file)
            try:
                mask = ShownMask(*read_by_name(path, scan.canvas, names, record.assessment.regions))
            except FileError as error:
                raise FileError(Path(file_name).name, error.message) from error
            if may_be_anothers(record, path):
                raise FileError(
                    Path(file_name).name,
                    f"began as another prediction than that of '{record.case}'. Give this case's own mask.",
                )
            return mask, bool(segments_by_name(path, names))

    def _held(self, record: CaseReview) -> Scan | None:
        with self._listing:
            if record.scan_digest in self._scans:
                self._scans.move_to_end(record.scan_digest)
            return self._scans.get(record.scan_digest)


def require_storable(record: CaseReview, mask: ShownMask) -> None:
    """Refuse what the case's format would lose: an overlap, or the name of a new label."""
    if holds_overlaps(Path(record.mask)):
        return
    if mask.values.ndim == 4:
        raise InputError(f"The mask's segments overlap, and {record.mask} holds one label for each voxel. Part them.")
    named = [
        name for value, name in mask.names.items() if value not in record.assessment.legend and name != f"value {value}"
    ]
    if named:
        known = first_few(list(record.assessment.legend.values()), 20)
        raise InputError(f"The mask has the segment {quoted(named)}, and the model has {known}. Rename or remove it.")


def usual_window(voxels: np.ndarray) -> tuple[float, float]:
    """The intensities to show as black and white for an (x, y, z) channel, from a sample of its voxels."""
    step = max(1, round(math.cbrt(voxels.size / 200_000)))
    low, high = np.percentile(voxels[::step, ::step, ::step], [0.5, 99.5]).tolist()
    return low, high if high > low else low + 1
