"""The settings of one run."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator
from pydantic.json_schema import SkipJsonSchema

from segtrial.plugins import catalogue
from segtrial.settings.groups import (
    AUTO,
    Augment,
    EmptySlices,
    IgnoreValueSetting,
    Network,
    Organs,
    Reading,
    Segments,
    SubjectPattern,
    UseTestScans,
    Window,
)
from segtrial.settings.types import (
    ON_DISK,
    CommaSeparated,
    Count,
    ExperimentName,
    Fold,
    Fraction,
    Frozen,
    LabelValues,
    Location,
    ModelName,
    Name,
    NameOf,
    Plugins,
    Positive,
    Size,
    Spacing,
    whole_number,
)

BASELINE = "supervised"
"""The method that is the default, and that a comparison measures the others against."""
FOLDS = 5
MAX_CLASSES = 200


class Settings(Frozen):
    """The settings of one run."""

    # First, because it decides whether the names below can be checked yet. No form shows it, as it names code to run.
    plugins: SkipJsonSchema[Plugins] = ()
    """Python files or modules that define your own methods, losses and networks."""
    method: Annotated[str, NameOf("method", also=(AUTO,))] = BASELINE
    """How to train. All built-in methods but `supervised` also learn from unlabelled scans. `auto` chooses one."""
    loss: Annotated[str, NameOf("loss")] = "dice-ce"
    """The loss on labelled patches. `dice-ce` is soft Dice plus cross-entropy, with a guard for small organs."""
    labelled: Count | None = None
    """Keep this many training cases' masks and treat the rest as unlabelled. All if empty."""
    fold: Fold = 0
    """The fold to hold out, 0 to 4, or `all` to train on every case and report no Dice."""
    seed: int = Field(default=0, ge=0, lt=2**31)
    """Seeds the weights, the patches and the labelled subset."""
    steps: Count | None = None
    """Train for this many steps, repeatably, instead of for a time."""
    minutes: Positive | None = None
    """Training wall time. Without steps or minutes: 10 on a CPU, and 10 to 120 on a GPU, by its speed."""
    start_from: Location | None = None
    """A model to start from, with its plan: an MLflow URI or an exported folder. Its cases are never scored."""
    start_with: Literal["weights", "plan"] = "weights"
    """`plan` takes only the plan of `start_from` and begins with random weights, to compare with."""
    experiment: ExperimentName = "segtrial"
    """The MLflow experiment."""
    name: ModelName | None = None
    """The name in MLflow's model registry. The data folder's name if empty."""
    labels: dict[Name, LabelValues] | None = None
    """Labels to learn, each a name with the mask values that it merges. All in the data if empty."""
    subject_pattern: SubjectPattern = None
    segments: Segments = ()
    ignore_value: IgnoreValueSetting = None
    empty_slices: EmptySlices = None
    organs: Organs = None
    use_test_scans: UseTestScans = False
    tuning_cases: int = Field(default=0, ge=0)
    """How many labelled cases are set aside to choose the post-processing. They count towards `labelled`."""
    dimensions: Annotated[Literal[2, 3], BeforeValidator(whole_number)] = 3
    """3 trains on blocks, 2 on whole slices."""
    stages: Annotated[Literal[1, 2], BeforeValidator(whole_number)] | None = None
    """2 first locates the structures coarsely, then outlines them finely in a box round them. Planned if empty."""
    normalisation: Literal["ct", "zscore"] | None = None
    """`ct` uses one window for all scans, `zscore` each scan's own statistics. Planned if empty."""
    spacing: Spacing | None = None
    """Voxel size in mm to resample to. An axis given as null is neither resampled nor warped. Planned if empty."""
    slices_last: bool | None = None
    """Make each scan's thickest axis z, for oblique stacks whose nearest world axis varies. Planned if empty."""
    patch: Size | None = None
    """Training patch in voxels. Planned if empty."""
    batch: Annotated[int, Field(ge=1, le=1024)] | None = None
    """Labelled patches in each step; semi-supervised methods add as many unlabelled ones. Planned if empty."""
    groups: Annotated[int, Field(ge=1, le=64)] | None = None
    """Batches in each step, which are divided among the GPUs. One for each GPU if empty."""
    foreground_share: Fraction = 0.67
    """The fraction of patches that are centred on foreground: on a mask, or on what the teacher found."""
    one_organ: bool = True
    """If all labels are organs that lie together, count voxels far from them in unlabelled scans as background."""
    keep_largest: Annotated[tuple[Count, ...], CommaSeparated] | None = None
    """Mask values for which post-processing keeps only the largest cluster. The organs if empty."""
    optimiser: Literal["muon", "adamw"] = "muon"
    """The optimiser of the hidden layers' kernels. All other weights use AdamW."""
    learning_rate: Positive = 4e-3
    """The highest learning rate, which comes after a warm-up and before a cosine decay."""
    weight_decay: float = Field(default=0.01, ge=0)
    """Each step shrinks the kernels by this, times the learning rate."""
    unlabelled_weight: Annotated[float, Field(ge=0)] | None = None
    """Weight of the unlabelled loss. The method's own if empty."""
    epoch_steps: Count = 100
    """Steps between log entries. A checkpoint is written at an epoch's end, at most every few seconds."""
    tolerance_mm: Positive | None = None
    """Distance within which two borders agree, for NSD. If empty, 2 mm, or less for a small specimen."""
    convolution: Literal["auto", "sliced", "native"] = "auto"
    """How filter gradients are computed. `auto` is `sliced` on a CPU and `native` on a GPU."""
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The number type of convolutions in training. `auto` gives the U-Net 16 bits where that is faster."""
    xla: bool | None = None
    """Compile the whole training step with XLA. If empty, this is tried on a GPU and not on a CPU."""
    profile: bool = False
    """Store a TensorFlow trace of a few steps in MLflow."""
    network: Network = Network()
    augment: Augment = Augment()
    window: Window = Window()

    @property
    def reading(self) -> Reading:
        return Reading(**{name: getattr(self, name) for name in Reading.model_fields})

    def with_network(self, name: str) -> Self:
        return self.model_copy(update={"network": self.network.model_copy(update={"name": name})})

    @field_validator("method", "loss", "network")
    @classmethod
    def _known(cls, value: Any, info: ValidationInfo) -> Any:
        """Refuse an unknown name, except in a stored record or in settings whose plug-ins may not be loaded yet."""
        kind: Any = info.field_name
        name = value.name if kind == "network" else value
        if kind != "loss" and name == AUTO:
            return value
        if info.context != ON_DISK and not info.data.get("plugins") and not catalogue.is_known(kind, name):
            raise ValueError(f"there is no {kind} '{name}'. {catalogue.choices(kind)}")
        return value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.steps and self.minutes:
            raise ValueError("give steps or minutes, not both")
        if self.stages == 2 and self.steps == 1:
            raise ValueError("two stages need at least 2 steps")
        if self.labelled and self.tuning_cases >= self.labelled:
            raise ValueError("tuning_cases count towards labelled, so they must be fewer")
        values = [value for merged in (self.labels or {}).values() for value in merged]
        if len(values) != len(set(values)):
            raise ValueError("a mask value may stand in only one of labels")
        return self
