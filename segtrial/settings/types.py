"""The kinds of value that settings have, and the forms in which people may type them."""

import re
from dataclasses import dataclass
from pathlib import PurePath
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator

from segtrial.plugins import catalogue

ON_DISK = {"stored": True}
"""The context in which pydantic reads and writes a stored record."""


def _listed(value: Any) -> Any:
    """Let `96,96,64` and a single value stand for a list."""
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return [value] if isinstance(value, int | float) else value


def _not_yes_or_no(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def whole_number(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.isdecimal() else value


def _path_as_text(value: Any) -> Any:
    return str(value) if isinstance(value, PurePath) else value


def _as_texts(value: Any) -> Any:
    """Let one path stand for a list, and a `Path` for its text. A comma may be part of a path."""
    values = [value] if isinstance(value, str | PurePath) else value
    if not isinstance(values, list | tuple):
        return values
    return list(map(_path_as_text, values))


def _not_blank(name: str, info: ValidationInfo) -> str:
    if not name.strip() and info.context != ON_DISK:
        raise ValueError("a name cannot be blank")
    return name


def _fit_for_a_uri(name: str, info: ValidationInfo) -> str:
    """Refuse a model name that cannot be part of a URI. Stored runs are exempt, so that they still open."""
    if info.context != ON_DISK and (name == "." or name.startswith("..") or set(name) & set("/:@\\%#?")):
        raise ValueError("a model's name cannot be a dot, begin with two dots, or hold any of / : @ \\ % # ?")
    return name


def _not_zero(value: int) -> int:
    if not value:
        raise ValueError("0 is the background, so unknown voxels need another value")
    return value


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"not a regular expression ({error})") from None
    return pattern


@dataclass(frozen=True)
class NameOf:
    """Marks text that names a method, loss or network, so that a form offers those that are loaded."""

    kind: catalogue.Kind
    also: tuple[str, ...] = ()

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> dict[str, Any]:
        return handler(schema) | {"enum": [*catalogue.names(self.kind), *self.also]}


CommaSeparated = BeforeValidator(_listed)
Count = Annotated[int, Field(ge=1), BeforeValidator(_not_yes_or_no)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
Side = Annotated[int, Field(ge=1, le=2048)]
Size = Annotated[tuple[Side, Side, Side], CommaSeparated]
Spacing = Annotated[tuple[Positive | None, Positive | None, Positive | None], CommaSeparated]
Fold = Annotated[Annotated[int, Field(ge=0)] | Literal["all"], BeforeValidator(whole_number)]
Name = Annotated[str, Field(min_length=1, max_length=200, coerce_numbers_to_str=True)]
ExperimentName = Annotated[Name, AfterValidator(_not_blank)]
ModelName = Annotated[ExperimentName, AfterValidator(_fit_for_a_uri)]
Pattern = Annotated[Name, AfterValidator(_compiles)]
IgnoreValue = Annotated[int, BeforeValidator(_not_yes_or_no), AfterValidator(_not_zero)]
Location = Annotated[str, Field(min_length=1, coerce_numbers_to_str=True), BeforeValidator(_path_as_text)]
LabelValues = Annotated[tuple[Count, ...], CommaSeparated, Field(min_length=1)]
Plugins = Annotated[tuple[str, ...], BeforeValidator(_as_texts)]


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


class SettingsSection(Frozen):
    """A group of settings. In YAML, a heading with nothing under it reads as null."""

    @model_validator(mode="before")
    @classmethod
    def _empty(cls, values: Any) -> Any:
        return {} if values is None else values
