"""A scheduled model's incoming scans: which of them are new, and which masks people have corrected."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from segtrial.config import Retraining
from segtrial.data.arrivals import settled
from segtrial.data.cases import Case, Dataset, case_name, entries
from segtrial.data.facts import file_states
from segtrial.data.findings import Finding
from segtrial.data.layouts.scans_only import NoScans, find_scans
from segtrial.data.masks import is_untouched_prediction
from segtrial.errors import FileError
from segtrial.inference.outputs import mask_name
from segtrial.inference.predictions import reviews_in
from segtrial.workspace import Workspace


@dataclass(frozen=True)
class Incoming:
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
        for review in reviews:
            if is_untouched_prediction(mask := self.masks / review.mask):
                continue
            if all(path.exists() for path in review.scans):
                cases.append(Case(name=review.case, images=review.scans, label=mask))
            else:
                message = f"is corrected, but its scan {review.scans[0]} has gone. Put it back, or move the mask too."
                problems.append(Finding(file=str(mask), message=message))
        predicted = {review.mask for review in reviews}
        message = "is not one of the predicted masks. To hand it back, save it over the one that it corrects."
        others = [path for path in entries(self.masks) if case_name(path)] if reviews else []
        return cases, problems + [Finding(file=str(p), message=message) for p in others if p.name not in predicted]

    def new_scans(self, channels: int, settle_seconds: float, labelled: set[Path]) -> list[str]:
        """The names of the scans to segment. `labelled` are files that have a mask in the data already.

        An untouched mask is removed if its scan has changed since, as when more slices of a series arrived.
        """
        try:
            found = find_scans(self.scans, channels, [self.masks])[0]
        except NoScans:
            return []
        # A case's name can change when others arrive, and its files do not.
        earlier = {review.scans: self.masks / review.mask for review in reviews_in(self.masks)}
        new = []
        for case in (Case(name=name, images=files) for name, files in found.items() if files[0] not in labelled):
            mask = earlier.get(case.images, self.masks / mask_name(case.name, case.images, "same"))
            if mask.exists():
                changed = max((modified for _, modified in file_states(case)), default=0) > mask.stat().st_mtime_ns
                if (case.images in earlier and not changed) or not is_untouched_prediction(mask):
                    continue
                mask.unlink()
            new.append(case)
        return [case.name for case in settled(Dataset(source=self.scans, cases=tuple(new)), settle_seconds)[0].cases]
