"""Flags that several commands share."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from segtrial.errors import InputError
from segtrial.settings import SettingsFile

Config = Annotated[Path | None, Parameter(name=["--config", "-c"], help="A YAML settings file.")]
SettingOverrides = Annotated[str, Parameter(name="KEY=VALUE", help="Any setting, such as learning_rate=0.002.")]
Workers = Annotated[int | None, Parameter(help="Share the work among this many Dask workers.")]
Plugin = Annotated[
    list[str] | None,
    Parameter(help="A Python file or module with your own methods, losses or networks. May repeat."),
]
Data = Annotated[Path, Parameter(help="A data folder or a CSV case list.")]
Model = Annotated[
    str, Parameter(help="An MLflow URI such as models:/NAME/1, an exported folder, or a .keras or .onnx file.")
]


def load_settings(
    file: Path | None,
    pairs: Sequence[str],
    flags: Mapping[str, Any],
    plugins: Sequence[str] | None = None,
    **options: Any,
) -> SettingsFile:
    # Imported late, since OmegaConf would add a fifth to the time of --help.
    from segtrial.settings import files as config_file

    return config_file.load_settings(file, pairs, flags, plugins=plugins or (), **options)


def require_only_keys(pairs: Sequence[str], *keys: str) -> Sequence[str]:
    """Refuse KEY=VALUE pairs with other keys than these, since this command would ignore them."""
    for pair in pairs:
        if "=" in pair and _key(pair) not in keys:
            raise InputError(f"'{pair}' has no effect here. This command takes {', '.join(keys)}.")
    return pairs


def refuse_keys(pairs: Sequence[str], *keys: str) -> Sequence[str]:
    """Refuse KEY=VALUE pairs with these keys, since this command would ignore them."""
    for pair in pairs:
        if _key(pair) in keys:
            raise InputError(f"'{pair}' has no effect here. Leave it out, or see this command's --help.")
    return pairs


def _key(pair: str) -> str:
    return re.split("[.=]", pair)[0]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class CommonFlags:
    workspace: Path | None = None
    """Where runs are stored. Default: SEGTRIAL_WORKSPACE, or ./segtrial-workspace."""
    json: bool = False
    """Print one JSON document on stdout."""


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class TrainingFlags:
    """The flags of every command that trains."""

    fold: str | None = None
    """The fold to hold out, 0 to 4, or all. Default: 0."""
    seed: int | None = None
    """Seeds the weights, the patches and the labelled subset. Default: 0."""
    steps: int | None = None
    """Train for this many steps, repeatably."""
    minutes: float | None = None
    """Train for this long. Default: 10 on a CPU, and 10 to 120 on a GPU, by its speed."""
    roi: str | None = None
    """Scan window in voxels, such as 96,96,64. Default: the training patch."""
    experiment: str | None = None
    """The MLflow experiment."""
    name: str | None = None
    """The name in the model registry. Default: the data folder's."""
    start_from: Annotated[str | None, Parameter(name="--from")] = None
    """Start from this model, with its plan: an MLflow URI or an exported folder."""
    config: Config = None
    plugin: Plugin = None

    def flags(self) -> dict[str, Any]:
        names = ("fold", "seed", "steps", "minutes", "experiment", "name", "start_from")
        return {name: getattr(self, name) for name in names} | {"window.roi": self.roi}


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class TrainFlags(TrainingFlags):
    method: str | None = None
    """supervised (the default), mean-teacher, mixmatch, copy-paste, self-training, a plug-in's, or auto."""
    labelled: int | None = None
    """Keep this many training cases' masks and treat the rest as unlabelled."""

    def flags(self) -> dict[str, Any]:
        return super().flags() | {"method": self.method, "labelled": self.labelled}


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class CompareFlags(TrainingFlags):
    methods: Annotated[str | None, Parameter(alias="--method")] = None
    """Methods to compare, such as supervised,mixmatch. Default: the built-in ones but self-training."""
    seeds: int | None = None
    """How many seeds. Default: 1."""
    folds: str | None = None
    """Folds to hold out in turn, such as 0,1."""
    labelled: str | None = None
    """The numbers of labelled scans to train with, such as 2,8. Default: all of them."""
    ceiling: bool | None = None
    """Also train supervised on all labelled scans."""
    workers: Workers = None

    def flags(self) -> dict[str, Any]:
        names = ("methods", "seeds", "folds", "labelled", "ceiling")
        crossed = {f"compare.{name}": getattr(self, name) for name in names}
        return super().flags() | crossed | {"cluster.workers": self.workers}


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class WindowFlags:
    roi: str | None = None
    """Scan window in voxels, such as 96,96,64. Default: the model's."""
    window_batch: int | None = None
    """Windows in one call of the network. Changes speed only."""
    overlap: float | None = None
    """The fraction of a window that its neighbour covers too, 0 to 0.9."""
    flip_average: bool | None = None
    """Average over mirrored windows, on the axes that were trained with flips."""
    config: Config = None
    plugin: Plugin = None

    def flags(self) -> dict[str, Any]:
        values = {"roi": self.roi, "batch": self.window_batch, "overlap": self.overlap}
        return {f"window.{name}": value for name, value in (values | {"flip_average": self.flip_average}).items()}
