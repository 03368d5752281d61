"""Give each predicted mask its place in a folder: the record of its scan, or a new one under a free name."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from segtrial.data.cases import case_name
from segtrial.data.formats import digest_of_files, origin_of, split_name
from segtrial.data.formats.volume import Coding
from segtrial.errors import FileError
from segtrial.inference.segmenter import Segmenter
from segtrial.prediction.flags import review_case
from segtrial.prediction.folder import MaskFolder
from segtrial.prediction.one_scan import LoadedScan, Prediction
from segtrial.prediction.outputs import Origin, drafted, is_signed_for, mask_output, require_replaceable
from segtrial.prediction.records import CaseReview, Event, stamp

logger = logging.getLogger(__name__)

_NAMES_SEARCHED = 10


@dataclass(frozen=True)
class Job:
    case: str
    scans: tuple[Path, ...]
    mask: str
    """The name that its mask gets, unless that is another scan's."""


@dataclass(frozen=True)
class Identity:
    """What a job's files held when they were read."""

    digest: str
    stamp: str


def probabilities_of(mask: Path) -> Path:
    return mask.parent / "probabilities" / f"{case_name(mask)}.nii.gz"


class Placer:
    """Places the masks of one call of `predict`.

    Args:
        wanted: The names that the masks of all the call's scans would get.
        nightly: The models are a schedule's champion, whose masks replace the untouched ones of earlier champions.
    """

    def __init__(self, folder: MaskFolder, models: Sequence[Segmenter], wanted: Collection[str], nightly: bool) -> None:
        self.folder, self.models, self.wanted, self.nightly = folder, models, wanted, nightly
        # People work in a schedule's folder at any time, so a name there stands for one scan for good.
        self._names_are_final = folder.schedule() is not None
        self._is_ours = folder.own.exists() or (folder.root / "review.html").exists()
        self._keys: dict[object, set[str]] = defaultdict(set)
        """The keys of the records by their scan's digest, by its paths, and by their case."""
        for record in folder.records():
            self._index(record)

    def check(self, target: Path) -> None:
        """Refuse, before any work, to predict where another model's mask or a stranger's file lies."""
        origin = Origin.of_models(self.models)
        if self.nightly or not target.exists():
            return
        if target.parent == self.folder.root and (record := self.folder.of_mask(target.name)):
            if record.is_untouched:
                origin.require_replaces(target, record.predictions[-1].origin)
        elif not (self._is_ours and target.parent == self.folder.root and origin_of(target) is None):
            require_replaceable(target, origin)

    def identify(self, job: Job) -> Identity:
        seen = stamp(job.scans)
        known = [each for each in self._records(job.scans) if (each.scans, each.scan_stamp) == (job.scans, seen)]
        return Identity(known[0].scan_digest if known and seen else digest_of_files(job.scans), seen)

    def record_of(self, job: Job, scan: Identity) -> CaseReview | None:
        """Find the record of this scan, and withdraw the untouched masks that no longer stand for any."""
        with self.folder.locked():
            near = self._records(scan.digest, job.scans, mask=job.mask)
            own = [each for each in near if each.scan_digest == scan.digest and self._has_format(each, job)]
            own.sort(key=lambda each: (each.is_removed, each.scans != job.scans, not each.has_work, each.mask))
            found = next((each for each in own if self._follows(each, job)), None)
            for each in near:
                is_replaced = each.scans == job.scans and each.scan_digest != scan.digest
                if is_replaced or (each in own and each is not found and not each.is_of(each.scans)):
                    self._withdraw(each)
            if found and (found.scans, found.scan_stamp) != (job.scans, scan.stamp):
                found = self.folder.store(found.model_copy(update={"scans": job.scans, "scan_stamp": scan.stamp}))
            return found

    def place(self, job: Job, scan: Identity, loaded: LoadedScan, prediction: Prediction, coding: Coding) -> CaseReview:
        """Make the prediction its scan's current mask, unless a person has decided on that or changed it."""
        origin, card = Origin.of_scan(self.models, scan.digest, coding), self.models[0].card
        with self.folder.locked():
            record = self.record_of(job, scan)
            if record and not record.is_removed and not record.is_untouched:
                return record
            case, name = (record.case, record.mask) if record else self._free_name(job, scan)
            self.check(target := self.folder.root / name)
            output = mask_output(
                prediction.mask, loaded.scan, card.labels.names, str(origin), coding, regions=card.labels.regions
            )
            with drafted(target, output) as draft:
                assessment = review_case(case, target, card, loaded, prediction)
                before, name_reused = (
                    (record.history, record.name_reused) if record else self._take_over(target, origin)
                )
                event = Event(
                    action="predicted",
                    state="waiting",
                    by=" + ".join(model.name or model.content or "a model" for model in self.models),
                    version=self.folder.keep(draft),
                    mark=assessment.trace.mark,
                    origin=str(origin),
                    known=tuple(card.labels.names),
                )
            _drop_probabilities(target, unless=str(origin))
            record = CaseReview(
                case=case,
                scans=job.scans,
                scan_digest=scan.digest,
                scan_stamp=scan.stamp,
                channels=card.channel_names or ("",) * card.channels,
                shape=loaded.scan.grid.shape,
                affine=loaded.scan.grid.affine.tolist(),
                mask=name,
                name_reused=name_reused,
                coding=coding,
                assessment=assessment,
                history=(*before, event),
            )
            self._index(record)
            return self.folder.store(record)

    def _follows(self, record: CaseReview, job: Job) -> bool:
        """Whether a record of the same content is this job's, and not that of a copy.

        A scan that was renamed gets a mask of its new name, unless people may be at work on the old one.
        """
        if record.scans == job.scans or record.case == job.case:
            return True
        return (record.has_work or self._names_are_final) and not record.is_of(record.scans)

    def _has_format(self, record: CaseReview, job: Job) -> bool:
        ours, theirs = (name.removeprefix(_stem(name)) for name in (record.mask, job.mask))
        return self.nightly or ours == theirs

    def _free_name(self, job: Job, scan: Identity) -> tuple[str, str]:
        """The case's name and its mask's. A file of this scan's that has lost its record keeps its name."""
        for case, name in itertools.islice(self._names(job), _NAMES_SEARCHED):
            if (
                (path := self.folder.root / name).exists()
                and not self.folder.of_mask(name)
                and is_signed_for(path, scan.digest)
            ):
                return case, name
        for case, name in self._names(job):
            path, holder = self.folder.root / name, self.folder.of_mask(name)
            if holder and (self._names_are_final or holder.has_work or not holder.is_removed):
                continue
            if name != job.mask and (name in self.wanted or (path.exists() and not self._is_ours)):
                continue
            if path.exists() and is_signed_for(path, scan.digest) is False:
                continue
            if all(each.is_removed or each.scan_digest == scan.digest for each in self._records(("case", case))):
                return case, name
        raise AssertionError("The names never end.")

    def _names(self, job: Job) -> Iterator[tuple[str, str]]:
        """A case's possible names with those of its mask: its own, that with its folder's, and numbered ones."""
        stem, ending, parent = _stem(job.mask), job.mask.removeprefix(_stem(job.mask)), job.scans[0].parent.name
        yield job.case, job.mask
        if all(each.scans[0].parent.name != parent for each in self._records(("case", job.case), mask=job.mask)):
            yield f"{parent.lstrip('.')}_{job.case}", f"{parent.lstrip('.')}_{job.mask}"
        yield from ((f"{job.case}_{number}", f"{stem}_{number}{ending}") for number in itertools.count(2))

    def _take_over(self, target: Path, origin: Origin) -> tuple[tuple[Event, ...], bool]:
        """Clear a name for a new record. Returns the history that it starts with, and whether the name was in use.

        A person's file that lies there without a record is left to `MaskFolder`, which takes it as saved.
        """
        if holder := self.folder.of_mask(target.name):
            self.folder.forget(holder)
            return (), True
        if not target.exists() or (earlier := origin_of(target)) is None:
            return (), target.exists()
        kept = Event(
            action="predicted", state="waiting", by="an earlier model", at=None, version=self.folder.keep(target)
        )
        return (kept,), earlier != str(origin)

    def _withdraw(self, record: CaseReview) -> None:
        if record.is_untouched and not record.is_removed:
            self.folder.withdraw(record)
            _drop_probabilities(self.folder.root / record.mask)
            logger.info("The earlier %s is withdrawn, since its scan was replaced or renamed.", record.mask)

    def _index(self, record: CaseReview) -> None:
        if record.mask:
            for feature in (record.scan_digest, record.scans, ("case", record.case)):
                self._keys[feature].add(record.key)

    def _records(self, *features: object, mask: str = "") -> list[CaseReview]:
        """The records that had these features when they were last seen, and that of the mask, as they are now."""
        found = [self.folder.record(key) for feature in features for key in sorted(self._keys.get(feature, ()))]
        found += [self.folder.of_mask(mask)] if mask else []
        return list({each.key: each for each in found if each}.values())


def require_unchanged(job: Job, scan: Identity) -> None:
    if stamp(job.scans) != scan.stamp:
        raise FileError(job.scans[0], "changed while it was read. Predict it again once it is complete.")


def _drop_probabilities(mask: Path, unless: str | None = None) -> None:
    """Delete the probabilities of an earlier prediction, which would seem to belong to the mask."""
    if (path := probabilities_of(mask)).exists() and origin_of(path) not in (None, unless):
        path.unlink()


def _stem(name: str) -> str:
    return parts[0] if (parts := split_name(name)) else name
