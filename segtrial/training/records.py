"""What one stage of a run hands to the next. This module needs no TensorFlow."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from segtrial.data.cache import Cache, Point, PreparedCase
from segtrial.data.facts import CaseFacts
from segtrial.data.labels import LabelEncoding
from segtrial.data.organs import LabelKind
from segtrial.data.splits import Split
from segtrial.models.card import ModelCard
from segtrial.models.saved import SavedModel
from segtrial.planning.budget import Budget
from segtrial.planning.plan import Plan
from segtrial.settings import BASELINE, Settings
from segtrial.settings.types import ON_DISK, Frozen
from segtrial.storage.records import Stored
from segtrial.storage.workspace import Workspace

RECIPE_FILE, CHECKPOINT_FILE, MODEL_FOLDER, PROFILE_FOLDER = "recipe.json", "checkpoint.npz", "model", "profile"
LOCATOR_FOLDER = "locator"
"""What `train_model` writes into its folder. The last holds a locator's checkpoint, and the boxes."""

FoundPoints = dict[int, tuple[Point, ...]]
_MASK = "pseudo_label/{}"


@dataclass(frozen=True)
class TeacherFindings:
    """What the teacher has found in the unlabelled scans, by each scan's index. The oldest search is first."""

    points: FoundPoints = field(default_factory=dict)
    """Voxels of foreground, near which patches are drawn."""
    masks: dict[int, np.ndarray] = field(default_factory=dict)
    """Pseudo-labels of whole scans as (x, y, z) class maps, each cut down to the box round its scan's points."""

    def named_masks(self) -> dict[str, np.ndarray]:
        """The masks as a checkpoint holds them."""
        return {_MASK.format(index): mask for index, mask in self.masks.items()}

    @classmethod
    def taken_from(cls, points: FoundPoints, arrays: dict[str, np.ndarray]) -> Self:
        """Take the masks out of a checkpoint's arrays."""
        names = {index: _MASK.format(index) for index in points}
        return cls(points, {index: arrays.pop(name) for index, name in names.items() if name in arrays})


@dataclass(frozen=True)
class RunData:
    """The cases and labels of one run."""

    source: Path
    digest: str
    """Of the whole data set."""
    split: Split
    labels: LabelEncoding
    modalities: tuple[str, ...] | None
    channel_names: tuple[str, ...] = ()
    """Empty if the data names none."""
    surveyed: tuple[CaseFacts, ...] = ()
    """All the data's cases, also those that the split leaves out."""
    value_names: Mapping[int, str] = field(default_factory=dict)
    """What the data calls its mask values. Empty if they have only numbers."""


class Optimisation(Frozen):
    """How a network is trained, whether it segments or registers."""

    request: Settings
    """What the user asked. It holds the seed, the optimiser and all else that needs no decision."""
    budget: Budget
    groups: int
    precision: str


class Recipe(Optimisation):
    """All that `resolve` decided for a run. A run that resumes keeps it, even on another machine."""

    method: str
    loss: str
    plan: Plan
    """That of the stage that draws the mask."""
    locator: Plan | None
    ct: tuple[bool, ...]
    """Which channels are normalised as CT."""
    kinds: tuple[LabelKind, ...] = ()
    """Which labels are organs, judged by the labelled scans. Empty in a run of format 1."""
    inputs: str
    """A digest of the data, the split, the settings, the plug-ins' source and any starting weights."""

    def for_locator(self) -> Self:
        """The recipe of the first of two stages. It is the same for every method and loss, so they compare fairly."""
        own = {"method": BASELINE, "loss": Settings().loss, "plan": self.locator, "locator": None}
        return self.model_copy(update=own | {"budget": self.budget.divided()[0]})

    def as_settings(self) -> Settings:
        """Settings that would repeat the run and leave nothing to decide, as it logs them."""
        plan, request, kinds = self.plan, self.request, {"ct" if is_ct else "zscore" for is_ct in self.ct}
        decided = {
            **dict(self.budget),
            **{name: getattr(self, name) for name in ("method", "loss", "groups", "precision")},
            **plan.as_settings(),
            "network": plan.as_settings()["network"].model_copy(update={"weights": request.network.weights}),
            "dimensions": 2 if request.start_from and plan.is_2d else request.dimensions,
            "normalisation": kinds.pop() if len(kinds) == 1 else None,
            "window": request.window.model_copy(update={"roi": request.window.roi or plan.patch}),
        }
        return request.model_copy(update=decided)


def _migrate_format_1(old: dict[str, Any]) -> dict[str, Any]:
    """Format 1 wrote the decisions into the settings, and had the plans only in the card."""
    settings, card = old["settings"], ModelCard.model_validate(old["card"], context=ON_DISK)
    recipe = {
        # Those runs used the test scans unasked, and their checkpoints count on the same pool.
        "request": {"use_test_scans": True} | settings,
        "budget": {name: settings[name] for name in ("steps", "minutes")},
        **{name: settings[name] for name in ("method", "loss", "groups", "precision")},
        "plan": card.plan,
        "locator": card.locator and card.locator.plan,
        "ct": [window is not None for window in card.normalisation],
        "inputs": old["inputs"],
    }
    return {"recipe": recipe, "card": old["card"]}


class RecipeFile(Stored):
    """What a run's folder holds before the first step."""

    VERSION = 2
    MIGRATIONS = {1: _migrate_format_1}

    recipe: Recipe
    card: ModelCard | None = None
    """None until the scans are prepared."""


@dataclass(frozen=True)
class PreparedRun:
    """A run whose scans are in the cache, and that is ready to train."""

    recipe: Recipe
    card: ModelCard
    """That of the model that the run will give."""
    data: RunData
    workspace: Workspace
    plugin_digest: str
    ancestor: Path | None = None
    """The folder of the model that it starts from."""
    warnings: tuple[str, ...] = ()

    def starting_model(self) -> SavedModel | None:
        """The ancestor, if the run takes its weights. Of an ensemble, it takes the first network's."""
        if not self.ancestor or self.recipe.request.start_with != "weights":
            return None
        return SavedModel.read(self.ancestor).members()[0]

    def cached(self, cases: Sequence[CaseFacts], stage: int = -1) -> list[PreparedCase]:
        """The cases on a stage's grid. Any that `clean` has removed since are prepared again."""
        return Cache(self.workspace, self.card.stages[stage].plan.resampling, self.card.labels).prepare(cases)


class Epoch(Frozen):
    step: int
    """Steps done at its end."""
    ended: float
    """Unix time in seconds."""
    metrics: dict[str, float]


def spent_seconds(epoch: Mapping[str, float]) -> float:
    """What an epoch with these metrics took of the budget, which pays for compiling the first step too."""
    return epoch["epoch/seconds"] + epoch.get("epoch/start_up_seconds", 0.0)


@dataclass(frozen=True)
class TrainedRun:
    prepared: PreparedRun
    model: Path
    """The folder of the averaged weights, which `predict` takes."""
    keep_largest: tuple[int, ...]
    """The model's post-processing, which tuning cases may have chosen after the training."""
    steps: int
    train_seconds: float
    """Of all stages, as `steps` is."""
    epochs: tuple[Epoch, ...]
    """Those of the stage that draws the mask."""
    refining_seconds: float = 0.0
    """The part of `locating_seconds` that came after that stage."""

    @property
    def locating_seconds(self) -> float:
        """The part of `train_seconds` that went on a locator, and on placing its boxes."""
        return max(0.0, self.train_seconds - sum(spent_seconds(epoch.metrics) for epoch in self.epochs))
