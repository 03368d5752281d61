"""What `retrain` and `rollback` return. `--json` prints these as they are."""

from typing import Literal

from segtrial.data.findings import Finding
from segtrial.evaluation.lesions import Detection
from segtrial.prediction.records import Fate
from segtrial.prediction.results import Predictions
from segtrial.runs.results import TrainResult
from segtrial.settings import Retraining, Window
from segtrial.settings.types import Frozen
from segtrial.storage.tables import Records, Tabular


class Evidence(Frozen):
    """What the retraining gate saw and decided."""

    decision: Literal["promoted", "rejected"]
    reason: str
    version: str
    cases: tuple[str, ...]
    left_out: int
    """Held-out cases that one of the models, or an ancestor, had learned from."""
    from_predictions: int = 0
    """Held-out cases whose masks are edited predictions, and which were left out too."""
    window: Window
    challenger_dice: dict[int, float]
    champion_dice: dict[int, float] | None
    lesion_labels: tuple[int, ...] = ()
    challenger_detection: dict[int, Detection] = {}
    champion_detection: dict[int, Detection] | None = None
    """By label, the lesions that each model found and the negative scans that it marked."""
    rules: Retraining

    def lesions(self) -> list[tuple[str, int, Detection]]:
        """The model, the label and the counts, for each label that is a lesion."""
        models = {"challenger": self.challenger_detection, "champion": self.champion_detection or {}}
        return [
            (model, label, counts[label])
            for label in self.lesion_labels
            for model, counts in models.items()
            if label in counts
        ]


class Champion(Frozen):
    champion_uri: str | None
    champion_version: str | None


class RetrainResult(Champion, Tabular):
    decision: Literal["promoted", "rejected", "unchanged"]
    reason: str
    skipped: tuple[Finding, ...]
    challenger: TrainResult | None = None
    evidence: Evidence | None = None
    incoming: Predictions | None = None
    """The masks that the champion drew for the scans in `retrain.incoming`."""
    reviewed: tuple[Fate, ...] = ()
    """What became of each mask that a person accepted, corrected or rejected."""

    def headline(self) -> str:
        return f"{self.decision}. {self.reason}"

    def tables(self) -> dict[str, Records]:
        new = self.evidence.challenger_dice if self.evidence else {}
        old = (self.evidence and self.evidence.champion_dice) or {}
        lesions = self.evidence.lesions() if self.evidence else []
        return {
            "labels": [{"label": value, "challenger": new[value], "champion": old.get(value)} for value in new],
            "lesions": [{"label": label, "model": model, **counts.metrics()} for model, label, counts in lesions],
            "reviewed": [each.model_dump(include={"case", "use", "reason"}) for each in self.reviewed],
        }
