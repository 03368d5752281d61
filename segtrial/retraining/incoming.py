"""A scheduled model's incoming scans: which of them are new, and which masks people have corrected."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from segtrial.data.arrivals import settled
from segtrial.data.cases import Case, Dataset, case_name, entries
from segtrial.data.findings import Finding
from segtrial.data.layouts.scans_only import NoScans, find_scans
from segtrial.errors import FileError
from segtrial.models.card import ModelCard
from segtrial.prediction.outputs import mask_name
from segtrial.prediction.records import CaseReview, reviews_in
from segtrial.settings import Retraining
from segtrial.storage.workspace import Workspace


@dataclass(frozen=True)
class IncomingFolders:
    scans: Path
    masks: Path

    @classmethod
    def of(cls, rules: Retraining, name: str, data: Path, workspace: Workspace) -> Self | None:
        """The folders of the model `name`, if it has any."""
        if not rules.incoming:
            return None
        scans = Path(rules.incoming).expanduser().resolve()
        masks = Path(rules.outgoing or workspace.predictions / name).expanduser().resolve()
        if not scans.is_dir():
            raise FileError(scans, "is not a folder. Create it, or correct retrain.incoming.")
        if masks.is_relative_to(data.expanduser().resolve()) or scans.is_relative_to(masks):
            raise FileError(masks, "would mix predictions with the data or the scans. Give another retrain.outgoing.")
        return cls(scans, masks)

    def corrections(self) -> tuple[list[Case], list[Finding]]:
        """The cases whose masks people have changed, and the changes that cannot be used."""
        reviews, cases, problems = reviews_in(self.masks), [], []
        for review in (review for review in reviews if review.is_corrected(self.masks)):
            mask = self.masks / review.mask
            if all(path.exists() for path in review.scans) and review.is_of(review.scans):
                known = tuple(row.label for row in review.labels)
                cases.append(Case(name=review.case, images=review.scans, label=mask, predicted_labels=known))
            else:
                message = (
                    f"is corrected, but its scan {review.scans[0]} has gone or was replaced, so it is not used. "
                    "Put that scan back, or move the mask into the data with it."
                )
                problems.append(Finding(file=str(mask), message=message))
        predicted = {review.mask for review in reviews}
        message = "is not one of the predicted masks. To hand it back, save it over the one that it corrects."
        others = [path for path in entries(self.masks) if case_name(path)] if reviews else []
        return cases, problems + [Finding(file=str(p), message=message) for p in others if p.name not in predicted]

    def new_scans(
        self, card: ModelCard, settle_seconds: float, labelled: Iterable[Path]
    ) -> tuple[dict[str, str], list[Finding]]:
        """Map the name of each scan to segment to the name for its mask, and list the scans that the model cannot take.

        The scans in `labelled` are skipped.
        An uncorrected mask is removed if its scan has changed since, as when more slices of a series arrived.
        """
        try:
            found, errors, _ = find_scans(self.scans, card.channels, [self.masks], card.channel_names)
        except NoScans:
            return {}, []
        skipped, earlier = {path.resolve() for path in labelled}, defaultdict(list)
        # A case's name can change when others arrive or leave, and its files do not.
        for review in reviews_in(self.masks):
            earlier[review.scans].append(review)
        new = tuple(
            Case(name=name, images=files)
            for name, files in found.items()
            if files[0].resolve() not in skipped and not _has_mask(files, earlier[files])
        )
        names = {}
        for case in settled(Dataset(source=self.scans, cases=new), settle_seconds)[0].cases:
            for review in earlier[case.images]:
                if not review.is_corrected(self.masks):
                    (self.masks / review.mask).unlink()
            candidates = itertools.chain([case.name], (f"{case.name}_{number}" for number in itertools.count(2)))
            names[case.name] = next(
                name
                for name in candidates
                if (name == case.name or name not in found)
                and not (self.masks / mask_name(name, case.images, "same")).exists()
            )
        return names, errors


def _has_mask(scans: Sequence[Path], earlier: Sequence[CaseReview]) -> bool:
    # A scan that cannot be read is left to the prediction, which names it.
    with suppress(OSError, FileError):
        return any(review.is_of(scans) for review in earlier)
    return False
