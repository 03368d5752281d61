"""Find, by their content, the scans that were moved, renamed or touched since their masks were drawn."""

from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from segtrial.data.formats import digest_of_files
from segtrial.data.layouts.scans_only import NoScans, find_scans
from segtrial.errors import FileError
from segtrial.prediction.folder import MaskFolder
from segtrial.prediction.records import CaseReview, stamp
from segtrial.storage.records import Stored

Place = tuple[tuple[Path, ...], str]
"""A scan's files, and their `stamp`."""


class HashedScans(Stored):
    """What the last search hashed, by stamp, since a scan that stays lost is sought again each night."""

    VERSION = 1

    digests: dict[str, str]


def follow_scans(folder: MaskFolder, scans: Path) -> list[CaseReview]:
    """Point the records at the places under `scans` where their scans lie now. Returns those that have none there."""
    records = [record for record in folder.records() if record.mask and (record.has_work or not record.is_removed)]
    inside = [record for record in records if record.scan_stamp and scans in record.scans[0].parents]
    placed = {record.key: record.scans for record in inside if stamp(record.scans) == record.scan_stamp}
    if not (lost := [record for record in records if record.key not in placed]):
        return []
    places = _places(folder, scans, lost, set(placed.values()))
    for record in lost:
        if candidates := places.get(record.scan_digest):
            # Of several copies of a scan, each record takes that of its own name.
            files, seen = min(
                candidates, key=lambda own: (own[0] != record.scans, own[0][0].name != record.scans[0].name)
            )
            with folder.locked():
                if current := folder.record(record.key):
                    folder.store(current.model_copy(update={"scans": files, "scan_stamp": seen}))
    return [record for record in lost if record.scan_digest not in places]


def _places(
    folder: MaskFolder, scans: Path, lost: list[CaseReview], taken: Collection[tuple[Path, ...]]
) -> dict[str, list[Place]]:
    """The scans that are not taken, by their digests."""
    path, places, digests = folder.own / "hashed-scans", defaultdict(list), {}
    known = HashedScans.read(path).digests if path.exists() else {}
    for channels in {record.channels or ("",) * len(record.scans) for record in lost}:
        with suppress(NoScans):
            found = find_scans(scans, len(channels), [folder.root], channels if all(channels) else ())[0]
            for files in sorted(files for files in found.values() if files not in taken):
                # A scan that cannot be read is left to the prediction, which names it.
                with suppress(OSError, FileError):
                    seen = stamp(files)
                    digests[seen] = (seen and known.get(seen)) or digest_of_files(files)
                    places[digests[seen]].append((files, seen))
    HashedScans(digests=digests).write(path)
    return places
