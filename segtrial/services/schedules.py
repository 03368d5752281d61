"""The settings file of `segtrial up`: the models to retrain, and when."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from omegaconf import OmegaConf
from pydantic import Field, field_validator, model_validator

from segtrial.errors import FileError
from segtrial.plugins.loading import absolute, load
from segtrial.settings import Retraining, SettingsFile
from segtrial.settings.files import read_yaml, validated
from segtrial.settings.types import Count, Frozen, Location, ModelName, Plugins
from segtrial.text import is_model_uri


class ScheduledModel(Frozen):
    name: ModelName
    data: Path
    """A data folder or CSV case list; a relative path starts at the settings file."""
    incoming: Location | None = None
    outgoing: Location | None = None
    """Short for the `retrain` settings of these names."""
    cron: str | None = None
    every_seconds: Annotated[float, Field(ge=1)] | None = None
    timezone: str = "UTC"
    settings: SettingsFile = SettingsFile()

    @field_validator("cron")
    @classmethod
    def _valid_cron(cls, cron: str | None) -> str | None:
        from prefect.client.schemas.schedules import CronSchedule

        try:
            return cron and CronSchedule(cron=cron).cron
        except ValueError:
            raise ValueError('expected minute, hour, day, month and weekday, such as "0 2 * * *"') from None

    @field_validator("timezone")
    @classmethod
    def _known_zone(cls, name: str) -> str:
        try:
            return ZoneInfo(name).key
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise ValueError("expected a time zone such as Europe/Berlin") from None

    @model_validator(mode="after")
    def _one_schedule(self) -> Self:
        if bool(self.cron) == bool(self.every_seconds):
            raise ValueError(f"give '{self.name}' either cron or every_seconds")
        return self


class Service(Frozen):
    concurrent_runs: Count = 1
    """How many runs execute at once. The others wait in a queue."""
    plugins: Plugins = ()
    """Python files or modules for all runs; a relative path starts at the settings file."""
    models: tuple[ScheduledModel, ...] = ()


def load_service(file: Path | None, plugins: Sequence[str] = ()) -> Service:
    """Read the file, and load both `plugins` and the plug-ins that the file names. The result lists all of them."""
    values: Any = OmegaConf.to_container(read_yaml(file)) if file else {}
    folder = file.parent if file else Path()
    # The plug-ins are loaded before the other settings are checked, because those may use names that they define.
    loaded = load(*plugins, *(absolute(name, folder) for name in _take_plugins(values, str(file))))
    service = validated(Service, values, str(file))
    names = [model.name for model in service.models]
    if twice := sorted({name for name in names if names.count(name) > 1}):
        raise FileError(str(file), f"lists '{twice[0]}' twice. Give each model a name of its own.")
    models = [_with_full_paths(model, folder, str(file)) for model in service.models]
    folders = [model.settings.retrain.outgoing for model in models if model.settings.retrain.outgoing]
    if shared := sorted({folder for folder in folders if folders.count(folder) > 1}):
        raise FileError(str(file), f"gives two models the outgoing folder {shared[0]}. Give each a folder of its own.")
    return service.model_copy(update={"models": tuple(models), "plugins": loaded})


def _with_full_paths(model: ScheduledModel, folder: Path, source: str) -> ScheduledModel:
    def full(path: str | None) -> str | None:
        return str((folder / Path(path).expanduser()).resolve()) if path else None

    rules, start = model.settings.retrain, model.settings.start_from
    folders = {"incoming": full(model.incoming or rules.incoming), "outgoing": full(model.outgoing or rules.outgoing)}
    changes = {
        "retrain": validated(Retraining, dict(rules) | folders, source),
        "start_from": start if is_model_uri(start or "") else full(start),
        "network": model.settings.network.model_copy(update={"weights": full(model.settings.network.weights)}),
    }
    settings = model.settings.model_copy(update=changes)
    return model.model_copy(update={"data": (folder / model.data.expanduser()).resolve(), "settings": settings})


def _take_plugins(values: dict[str, Any], source: str) -> Iterator[str]:
    """Remove the `plugins` of the file and of each model's settings, and yield their names."""
    models = values["models"] if isinstance(values.get("models"), list) else []
    for owner in (values, *(model.get("settings") for model in models if isinstance(model, dict))):
        if isinstance(owner, dict):
            yield from validated(Service, {"plugins": owner.pop("plugins", None) or ()}, source).plugins
