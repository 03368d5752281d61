"""The settings of the commands other than `train`, and the settings file that holds them all."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, model_validator

from segtrial.settings.groups import Sweep
from segtrial.settings.run import Settings
from segtrial.settings.types import (
    CommaSeparated,
    Count,
    Fraction,
    Frozen,
    Location,
    Name,
    NameOf,
    Positive,
    SettingsSection,
)

DefaultMethod = Literal["supervised", "mean-teacher", "mixmatch", "copy-paste"]
"""The methods that `compare` runs unless others are named."""

MaskFormat = Literal["same", "nifti", "seg.nrrd", "dicom-seg", "rtstruct"]
"""What `predict` writes. `same` is the scan's own format, NIfTI for DICOM, and seg.nrrd if labels overlap."""


class Code(Frozen):
    """A label's code in a DICOM SEG or RTSTRUCT. A value alone stands for that code of SNOMED CT."""

    value: Annotated[str, Field(pattern=r"^[\w.-]{1,64}$", coerce_numbers_to_str=True)]
    """The code."""
    scheme: Annotated[str, Field(pattern=r"^[\w.-]{1,16}$")] = "SCT"
    """Its coding scheme, such as SCT or FMA."""
    meaning: Name | None = None
    """Its words. The label's name if empty."""

    @model_validator(mode="before")
    @classmethod
    def _from_value(cls, given: Any) -> Any:
        return {"value": given} if isinstance(given, str | int) else given


class Comparison(SettingsSection):
    """What varies in a comparison. Each combination is one run."""

    methods: Annotated[tuple[Annotated[str, NameOf("method")], ...], CommaSeparated, Field(min_length=1)] = get_args(
        DefaultMethod
    )
    """Methods to compare. A plug-in's method takes part only if it is named here."""
    seeds: int = Field(default=1, ge=1, le=1000)
    """How many seeds, counted up from `seed`."""
    folds: Annotated[tuple[Annotated[int, Field(ge=0)], ...], CommaSeparated] = ()
    """Folds to hold out in turn. `fold` if empty."""
    labelled: Annotated[tuple[Count, ...], CommaSeparated] = ()
    """The numbers of labelled scans to train with, in turn. `labelled` if empty."""
    ceiling: bool = False
    """Also train supervised on all labelled scans, to show what more masks would give."""
    variants: dict[Name, dict[str, Any] | None] | None = None
    """Named changes to the settings. Each is run in every combination, and compared with the first."""


class Slurm(Frozen):
    """What each worker's SLURM job asks for."""

    partition: Name | None = None
    """The cluster's default if empty."""
    account: Name | None = None
    """The account to charge."""
    gpus: int = Field(default=0, ge=0)
    """GPUs for each job."""
    cores: Count = 8
    """Cores for each job."""
    memory_gb: Positive = 64
    """Memory for each job, in GB."""
    minutes: Count = 240
    """A job's time limit. A training that it cuts short resumes in another job."""
    setup: tuple[str, ...] = ()
    """Shell lines that run first, such as `module load cuda`."""
    interface: Name | None = None
    """The network interface between nodes, such as ib0."""


class Cluster(SettingsSection):
    """Where `compare`, `crossval` and `predict` work. By default on this machine, one run or scan at a time."""

    workers: int = Field(default=1, ge=1, le=1000)
    """Dask workers on this machine, or SLURM jobs."""
    scheduler: Name | None = None
    """The address of a running Dask scheduler to use instead."""
    slurm: Slurm | None = None
    """Start the workers as SLURM jobs."""
    wait_minutes: Positive = 60
    """How long to wait while there is no worker."""

    @property
    def remote(self) -> bool:
        return bool(self.scheduler or self.slurm)

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if self.scheduler and self.slurm:
            raise ValueError("give cluster.scheduler or cluster.slurm, not both")
        return self


class Retraining(SettingsSection):
    """When a challenger replaces the champion."""

    margin: Fraction = 0.005
    """How much higher the challenger's mean Dice must be."""
    tolerance: Fraction = 0.02
    """How far any one label's Dice may fall."""
    lesion_tolerance: Fraction = 0.05
    """How many more lesions the challenger may miss, and healthy scans mark, as a fraction of them, rounded down."""
    minimum_dice: Fraction = 0.5
    """The mean Dice that every champion needs."""
    start: Literal["scratch", "champion"] = "scratch"
    """Train from random weights, or from the champion's."""
    settle_seconds: float = Field(default=3.0, ge=0, le=3600)
    """How long to wait and see whether new files still change. Those that do are left for next time."""
    notify: str | None = None
    """A Prefect notification block, as TYPE/NAME, to which decisions and failures are posted."""
    incoming: Location | None = None
    """A folder of scans. After each retraining, the champion segments those that are new."""
    outgoing: Location | None = None
    """The folder for their masks, in which people correct them. One named after the model if empty."""

    @model_validator(mode="after")
    def _both_folders(self) -> Self:
        if self.outgoing and not self.incoming:
            raise ValueError("retrain.outgoing needs retrain.incoming")
        return self


class Registration(SettingsSection):
    """How scans are paired and aligned by `segtrial registration`."""

    atlas: Location | None = None
    """The name or file of one of the data's scans, onto which all others are registered."""
    pairs: Location | None = None
    """A CSV file with the columns moving and fixed. Without it or an atlas, scans of different subjects are paired."""
    align: Literal["centres", "affine"] = "centres"
    """How scans are first brought to one grid: by their centres, or by an affine fit to one of them."""
    similarity: Literal["correlation", "squared-error"] = "correlation"
    """The loss between the warped and the fixed scan. `correlation` is local, over 9 voxels a side."""
    smoothness: Annotated[float, Field(ge=0)] = 1.0
    """The weight of the velocity's squared gradient."""
    dice_weight: Annotated[float, Field(ge=0)] = 0.0
    """The weight of the warped masks' Dice. With 0, masks only score the model."""
    validation_batch: Annotated[int, Field(ge=1, le=1024)] = 4
    """Pairs in one call of the network while scoring. Changes speed only."""

    @model_validator(mode="after")
    def _one_pairing(self) -> Self:
        if self.atlas and self.pairs:
            raise ValueError("give registration.atlas or registration.pairs, not both")
        return self


class SettingsFile(Settings):
    """All that a settings file may hold."""

    compare: Comparison = Comparison()
    cluster: Cluster = Cluster()
    tune: Sweep = Sweep()
    retrain: Retraining = Retraining()
    registration: Registration = Registration()
    codes: dict[Name, Code] = {}
    """For `predict`: the code of each label, by its name, in a DICOM SEG or RTSTRUCT."""

    def training(self) -> Settings:
        return Settings(**{name: getattr(self, name) for name in Settings.model_fields})
