"""A scheduled model's incoming scans, and the folder in which people review their masks."""

import filecmp
import json
import logging
import os
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from segtrial.data.arrivals import settled
from segtrial.data.cases import Case, Dataset, case_name, entries
from segtrial.data.findings import Finding
from segtrial.data.layouts.scans_only import NoScans, find_scans
from segtrial.errors import FileError
from segtrial.inference.segmenter import Segmenter
from segtrial.prediction.folder import MaskFolder
from segtrial.prediction.outputs import Origin
from segtrial.prediction.page import with_review
from segtrial.prediction.predict import predict_and_review
from segtrial.prediction.records import CaseReview, Fate, Schedule, stamp
from segtrial.prediction.relocating import follow_scans
from segtrial.prediction.results import Predictions
from segtrial.settings import Retraining
from segtrial.storage.records import atomic_write, digest
from segtrial.storage.workspace import Workspace
from segtrial.system.machine import Progress

logger = logging.getLogger(__name__)

REVIEW_URLS = "SEGTRIAL_REVIEW_URLS"
"""The variable in which `segtrial up` gives the address of each scheduled model's review app, as JSON."""


def review_url(name: str) -> str | None:
    return json.loads(os.environ.get(REVIEW_URLS, "{}")).get(name)


def outgoing_folder(rules: Retraining, name: str, workspace: Workspace) -> Path:
    return Path(rules.outgoing or workspace.predictions / name).expanduser().resolve()


@dataclass(frozen=True)
class IncomingFolders:
    model: str
    scans: Path
    masks: Path
    backup: Path
    """The workspace's copy of the masks' records. A copy of the masks often leaves their hidden folder behind."""

    @classmethod
    def of(cls, rules: Retraining, name: str, data: Path, workspace: Workspace) -> Self | None:
        """The folders of the model `name`, if it has any."""
        if not rules.incoming:
            return None
        scans, masks = Path(rules.incoming).expanduser().resolve(), outgoing_folder(rules, name, workspace)
        if not scans.is_dir():
            raise FileError(scans, "is not a folder. Create it, or correct retrain.incoming.")
        if masks.is_relative_to(data.expanduser().resolve()) or scans.is_relative_to(masks):
            raise FileError(masks, "would mix predictions with the data or the scans. Give another retrain.outgoing.")
        MaskFolder(masks).require_schedule(name)
        return cls(name, scans, masks, workspace.root / "retraining" / f"{digest(name)}.reviews")

    def _claimed(self) -> MaskFolder:
        folder = MaskFolder(self.masks)
        with folder.locked():
            folder.set_schedule(folder.schedule() or Schedule(model=self.model))
        return folder

    def records(self) -> list[CaseReview]:
        """The records of all masks, each with the place at which its scan lies now."""
        if not self.masks.is_dir():
            return []
        folder = self._claimed()
        with folder.locked():
            folder.records()  # It sets damaged ones aside.
            for copy in self.backup.glob("[!.]*.json"):
                if not (folder.own / copy.name).exists() and (self.masks / CaseReview.read(copy).mask).is_file():
                    _copy(copy, folder.own)
        for record in follow_scans(folder, self.scans):
            if not record.is_of(record.scans):
                folder.withdraw(record)
        return [record for record in folder.records() if record.mask]

    def _back_up(self) -> None:
        records = {path.name: path for path in MaskFolder(self.masks).record_files()}
        for copy in self.backup.glob("[!.]*.json"):
            if copy.name not in records:
                copy.unlink()
        for name, path in records.items():
            if not ((self.backup / name).exists() and filecmp.cmp(path, self.backup / name, shallow=False)):
                _copy(path, self.backup)

    def strays(self, records: Sequence[CaseReview]) -> list[Finding]:
        """Name the masks in the folder that have no record."""
        known = {record.mask for record in records}
        message = "is not one of the predicted masks. To hand it back, save it over the one that it corrects."
        others = [path for path in entries(self.masks) if case_name(path)] if records else []
        return [Finding(file=str(path), message=message) for path in others if path.name not in known]

    def note_retraining(self, decision: str, fates: Sequence[Fate]) -> None:
        if self.masks.is_dir():
            schedule = Schedule(model=self.model, at=datetime.now(UTC), decision=decision, fates=tuple(fates))
            MaskFolder(self.masks).set_schedule(schedule)

    def segment(
        self,
        champion: Segmenter,
        settle_seconds: float,
        labelled: Iterable[Path],
        workspace: Workspace,
        progress: Progress | None = None,
    ) -> Predictions | None:
        """Draw the masks of the new scans, and again the waiting ones of earlier champions. None if there are none.

        The scans in `labelled` are skipped.
        """
        due, refused = self._due_scans(champion, settle_seconds, labelled)
        result = None
        if due or refused:
            self._claimed()
            result = predict_and_review([champion], self.scans, self.masks, workspace, progress, due=due)
        else:
            logger.info("%s holds no new scan.", self.scans)
            nothing = Predictions(outputs=(), probabilities=(), errors=(), warnings=(), windows=())
            with_review(nothing, self.scans, self.masks, workspace)
        self._back_up()
        return result

    def _due_scans(
        self, champion: Segmenter, settle_seconds: float, labelled: Iterable[Path]
    ) -> tuple[list[str], list[Finding]]:
        """Name the scans to segment, and list those that the model cannot take."""
        records, card, models = self.records(), champion.card, Origin.of_models([champion]).models
        try:
            found, errors, _ = find_scans(self.scans, card.channels, [self.masks], card.channel_names)
        except NoScans:
            return [], []
        skipped = {path.resolve() for path in labelled}
        done = {
            (record.scans, record.scan_stamp)
            for record in records
            if not record.is_removed and (not record.is_untouched or record.predictions[-1].origin.startswith(models))
        }
        due = tuple(
            Case(name=name, images=files)
            for name, files in found.items()
            if files[0].resolve() not in skipped and (files, stamp(files)) not in done
        )
        return [case.name for case in settled(Dataset(source=self.scans, cases=due), settle_seconds)[0].cases], errors


def _copy(file: Path, folder: Path) -> None:
    with atomic_write(folder / file.name) as target, file.open("rb") as source:
        shutil.copyfileobj(source, target)
