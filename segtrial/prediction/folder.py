"""A folder of predicted masks, with the record and every version of each.

The file that people see is only a copy of the current version. A new version is first kept, then recorded, and then
copied over that file, so a process may die at any point. A file that someone saved becomes a version before anything
replaces it.
"""

import filecmp
import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from segtrial.data.formats import DICOM, files_of, format_by_name
from segtrial.errors import FileError
from segtrial.prediction.records import CaseReview, Schedule, stamp_of_files
from segtrial.prediction.saved_masks import saved_mark, saving
from segtrial.storage.records import DamagedRecord, atomic_write, digest, file_hash

logger = logging.getLogger(__name__)

RECORDS_FOLDER = ".review"
_SCHEDULE = "schedule.json"


class MaskFolder:
    def __init__(self, root: Path) -> None:
        self.root, self.own = root, root / RECORDS_FOLDER
        self._lock = FileLock(self.own / "lock")
        self._parsed: dict[str, tuple[str, CaseReview]] = {}

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other threads and processes from changing a record. Blocks may nest."""
        self.own.mkdir(parents=True, exist_ok=True)
        with self._lock:
            yield

    def record_files(self) -> list[Path]:
        return [path for path in self.own.glob("[!.]*.json") if path.name != _SCHEDULE]

    def records(self) -> list[CaseReview]:
        """All records, also those whose masks were removed. The least trusted come first."""
        found = filter(None, (self.record(path.stem) for path in self.record_files()))
        return sorted(found, key=lambda record: (record.assessment.confidence, record.case, record.mask))

    def of_mask(self, name: str) -> CaseReview | None:
        return self.record(digest(name))

    def record(self, key: str) -> CaseReview | None:
        """The record with this key, once it accounts for whatever happened to its mask's file."""
        found = self._stored(key)
        if found is None or not found.mask:
            return found
        is_kept = found.is_removed or (self.own / "versions" / key / found.latest.version).exists()
        if is_kept and self._stamp(found) == found.mask_stamp:
            return found
        with self.locked():
            return (found := self._stored(key)) and self._reconciled(found)

    def store(self, record: CaseReview) -> CaseReview:
        """Write a record that was read or made under the lock, and bring its mask's file up to date."""
        record = self._write(record)
        return self._reconciled(record) if record.mask and record.mask_stamp is None else record

    def forget(self, record: CaseReview) -> None:
        """Delete a record, with its versions, in which no person had a part."""
        assert not record.has_work
        self._path(record.key).unlink(missing_ok=True)
        shutil.rmtree(self.own / "versions" / record.key, ignore_errors=True)

    def withdraw(self, record: CaseReview) -> None:
        """Take an untouched mask out of the folder. Its record stays, for a viewer that may yet save it."""
        with self.locked():
            if (current := self.record(record.key)) and current.is_untouched and not current.is_removed:
                for file in _files(self.root / current.mask):
                    file.unlink(missing_ok=True)

    def keep(self, mask: Path) -> str:
        """Copy a mask's files into the store of versions, and return the version. The name tells the record."""
        versions = self.own / "versions" / digest(mask.name)
        versions.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=versions, prefix=".") as scratch:
            (copy := Path(scratch) / "copy").mkdir()
            version = digest([file_hash(Path(shutil.copy2(file, copy))) for file in _files(mask)])
            if not (versions / version).exists():
                copy.rename(versions / version)
        return version

    def version_file(self, record: CaseReview, version: str) -> Path:
        if not version or not (path := self.own / "versions" / record.key / version / record.mask).exists():
            raise FileError(self.root / record.mask, "has no copy of that version. Choose a later one.")
        return path

    def schedule(self) -> Schedule | None:
        return Schedule.read(path) if (path := self.own / _SCHEDULE).exists() else None

    def require_schedule(self, model: str) -> None:
        if (owner := self.schedule()) and owner.model != model:
            raise FileError(
                self.root,
                f"holds the masks of '{owner.model}', from which '{model}' must not learn. Give another "
                f"retrain.outgoing. If the model was only renamed, delete {self.own / _SCHEDULE}.",
            )

    def set_schedule(self, schedule: Schedule) -> None:
        with self.locked():
            self.require_schedule(schedule.model)
            schedule.write(self.own / _SCHEDULE)

    def _reconciled(self, record: CaseReview) -> CaseReview:
        file = self.root / record.mask
        if record.mask_stamp is None and self._holds_nothing_new(record):
            return self._published(record)
        if not (seen := self._stamp(record)):
            return self._write(record.model_copy(update={"mask_stamp": ""}))
        version, history = self.keep(file), record.history
        if version != record.latest.version:
            mark = saved_mark(record, kept := self.version_file(record, version))
            if not record.latest.version and mark == record.latest.mark:
                history = (*history[:-1], record.latest.model_copy(update={"version": version}))
            else:
                history += (saving(record, file, kept, version, mark),)
        return self._write(record.model_copy(update={"history": history, "mask_stamp": seen}))

    def _holds_nothing_new(self, record: CaseReview) -> bool:
        """Whether each of the mask's files is missing, or is that of a recorded version."""
        kept = [self.own / "versions" / record.key / event.version for event in record.history if event.version]
        return all(
            any((each / file.name).exists() and filecmp.cmp(each / file.name, file, shallow=False) for each in kept)
            for file in _files(self.root / record.mask)
        )

    def _published(self, record: CaseReview) -> CaseReview:
        # A header comes after the file with its voxels.
        for file in reversed(_files(self.version_file(record, record.latest.version))):
            with atomic_write(self.root / file.name) as target, file.open("rb") as source:
                shutil.copyfileobj(source, target)
        return self._write(record.model_copy(update={"mask_stamp": self._stamp(record)}))

    def _stamp(self, record: CaseReview) -> str:
        with suppress(FileNotFoundError):
            return stamp_of_files(_files(file)) if (file := self.root / record.mask).exists() else ""
        return ""

    def _stored(self, key: str) -> CaseReview | None:
        try:
            seen = stamp_of_files([path := self._path(key)])
            if not (entry := self._parsed.get(key)) or entry[0] != seen:
                entry = self._parsed[key] = seen, CaseReview.read(path)
        except FileNotFoundError:
            return None
        except DamagedRecord:
            aside = path.replace(path.with_suffix(".damaged"))
            logger.warning("%s is a damaged record, and was set aside. Predict again to list its mask.", aside)
            return None
        return entry[1]

    def _write(self, record: CaseReview) -> CaseReview:
        record.write(self._path(record.key))
        self._parsed.pop(record.key, None)
        return record

    def _path(self, key: str) -> Path:
        return self.own / f"{key}.json"


def label_names_in(path: Path) -> dict[int, str] | None:
    """The names that the model gave its labels, if `predict` wrote this folder or file. It changes no record."""
    for file in sorted(MaskFolder(path if path.is_dir() else path.parent).record_files()):
        with suppress(FileError):
            if legend := CaseReview.read(file).assessment.legend:
                return dict(legend)
    return None


def _files(mask: Path) -> list[Path]:
    """Those of a mask's files that exist. They need not be readable, since a viewer may be writing them."""
    return [file for file in ([mask] if format_by_name(mask) is DICOM else files_of(mask)) if file.exists()]
