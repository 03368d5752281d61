"""A model's card, `model.json`: all that prediction needs to know besides the weights."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from segtrial.data.intensity import Normalisation
from segtrial.data.labels import LabelEncoding
from segtrial.errors import InputError
from segtrial.models import format_1
from segtrial.planning.plan import Plan
from segtrial.settings import Window
from segtrial.settings.types import Frozen
from segtrial.storage.records import Stored

Range = tuple[float, float]


class Stage(Frozen):
    """One network, with the grid and intensities that it sees and the windows in which it is run."""

    plan: Plan
    normalisation: Normalisation
    window: Window
    members: tuple[Normalisation, ...] = ()
    """If the stage is an ensemble, what each of its networks was trained with. `normalisation` then covers them all."""


class LabelStatistics(Frozen):
    """The size and place of a label or region in the training masks, against which predictions are flagged."""

    volumes_ml: Range
    """Its least and greatest volume, over the masks that had it."""
    always: bool
    """It was in every mask."""
    at_edge: bool
    """It often touched the scan's edge."""


def _with_organs(card: dict[str, Any]) -> dict[str, Any]:
    """Format 2 did not tell organs from lesions. What it post-processed, it took for organs."""
    return card | {"organs": card["keep_largest"], "organs_assumed": True}


class ModelCard(Stored):
    VERSION = 3
    MIGRATIONS = {1: format_1.migrate_card, 2: _with_organs}

    stages: Annotated[tuple[Stage, ...], Field(min_length=1, max_length=2)]
    """The last one draws the mask. One before it is the locator, which places the box in which the last one works."""
    labels: LabelEncoding
    flips: tuple[Literal["x", "y", "z"], ...]
    """The axes that training mirrored."""
    keep_largest: tuple[int, ...]
    """Mask values for which post-processing keeps only the largest cluster."""
    usual_spacing: tuple[float, ...]
    """The training scans' median voxel size in mm. An array that comes without an affine is taken to have it."""
    spacing_range: tuple[Range, ...]
    """The least and greatest voxel size in mm of the training scans, for their finest, middle and coarsest axis.

    Empty, like the next two, for a model that segtrial did not train.
    """
    contrast_range: tuple[Range, ...]
    """For each channel, the least and greatest spread of intensities among the training scans."""
    trained_on: tuple[str, ...]
    """What this model and its ancestors learned from, as `segtrial.data.learned` records it."""
    ct: tuple[bool, ...] = ()
    """Which channels of the training scans were CT, however they were normalised. Empty if that is unknown."""
    usual: dict[int, LabelStatistics] = {}
    """By the numbers of `labels.scored`. Models of format 1 and of other tools have none."""
    organs: tuple[int, ...] = ()
    """The mask values that are organs. All others are treated as lesions."""
    organs_assumed: bool = False
    """They are only those that an older model post-processes, which may be lesions."""
    channel_names: tuple[str, ...] = ()
    """Each channel's name, such as FLAIR. Empty if the training data named none, and in models before format 3."""
    value_names: dict[int, str] = {}
    """What the training data called its mask values, before the `labels` setting merged or renamed them."""
    usual_centre: tuple[float, ...] = ()
    """Where the training masks' foreground lay, as fractions of the scan along the model's axes. Empty if unknown."""

    @property
    def plan(self) -> Plan:
        return self.stages[-1].plan

    @property
    def normalisation(self) -> Normalisation:
        return self.stages[-1].normalisation

    @property
    def window(self) -> Window:
        return self.stages[-1].window

    @property
    def channels(self) -> int:
        return len(self.normalisation)

    def class_indices(self, values: Sequence[int]) -> list[int]:
        """Those of the labels with these mask values, and of their overlaps."""
        return self.labels.classes_of(values)

    @property
    def organ_classes(self) -> list[int]:
        """The classes that are part of no lesion. Where a lesion lies in an organ, the voxels count as the lesion's."""
        return [index for index, own in enumerate(self.labels.members) if own and set(own) <= set(self.organs)]

    def sometimes_absent_lesions(self) -> tuple[int, ...]:
        """The class indices of the lesions that some training masks lacked."""
        lacked = [
            region for region in self.labels.scored if (usual := self.usual.get(region.number)) and not usual.always
        ]
        return tuple(
            self.class_indices([value for each in lacked for value in each.values if value not in self.organs])
        )

    @property
    def locator(self) -> Self | None:
        """The first of two stages, as a model of its own."""
        return self.model_copy(update={"stages": self.stages[:1]}) if len(self.stages) > 1 else None

    @model_validator(mode="after")
    def _boxed(self) -> Self:
        if len(self.stages) > 1 and len(self.plan.box_mm or ()) != 3:
            raise ValueError("a second stage needs a box")
        return self

    def with_stage(self, **changes: Any) -> Self:
        """The card with these fields of its last stage changed."""
        return self.model_copy(update={"stages": (*self.stages[:-1], self.stages[-1].model_copy(update=changes))})

    def post_processing(self, keep_largest: Sequence[int]) -> Self:
        """The card with only these mask values' largest clusters kept."""
        values = [label.value for label in self.labels]
        if unknown := sorted(set(keep_largest) - set(values)):
            raise InputError(f"keep_largest names {unknown}, but the model's labels have the values {values}.")
        return self.model_copy(update={"keep_largest": tuple(keep_largest)})
