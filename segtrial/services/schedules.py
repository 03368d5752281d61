"""The settings file of `segtrial up`: the models to retrain, and when."""

from pathlib import Path
from typing import Annotated, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from omegaconf import OmegaConf
from pydantic import Field, field_validator, model_validator

from segtrial.config import Count, Experiment, Frozen, ModelName
from segtrial.config_file import read_yaml, validated
from segtrial.errors import FileError


class ScheduledModel(Frozen):
    name: ModelName
    data: Path
    """A data folder or CSV case list; a relative path starts at the settings file."""
    cron: str | None = None
    every_seconds: Annotated[float, Field(ge=1)] | None = None
    timezone: str = "UTC"
    settings: Experiment = Experiment()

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
    """Runs at work at once. Others queue."""
    models: tuple[ScheduledModel, ...] = ()


def load_service(file: Path | None) -> Service:
    if file is None:
        return Service()
    service = validated(Service, OmegaConf.to_container(read_yaml(file)), str(file))
    names = [model.name for model in service.models]
    if twice := sorted({name for name in names if names.count(name) > 1}):
        raise FileError(file, f"lists '{twice[0]}' twice. Give each model a name of its own.")
    models = [m.model_copy(update={"data": (file.parent / m.data.expanduser()).resolve()}) for m in service.models]
    return service.model_copy(update={"models": tuple(models)})
