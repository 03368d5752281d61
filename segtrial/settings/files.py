"""Settings from YAML files and `key=value` pairs, and back to YAML."""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast, get_args

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel, ValidationError

from segtrial.errors import FileError, InputError
from segtrial.plugins import loading
from segtrial.settings import Settings, SettingsFile
from segtrial.text import read_text

Model = TypeVar("Model", bound=BaseModel)
_UNREADABLE = (yaml.YAMLError, OmegaConfBaseException, RecursionError, ValueError, AssertionError)


class _Dumper(yaml.SafeDumper):
    """Keeps lists of numbers on one line, and quotes text like `1e3`, which OmegaConf reads as a number."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", data, "'" if re.match(r"[-+.\d]", data) else None)

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        return self.represent_sequence("tag:yaml.org,2002:seq", data, not any(isinstance(i, dict) for i in data))


_Dumper.add_representer(str, _Dumper.represent_str)
_Dumper.add_representer(list, _Dumper.represent_list)


def load_settings(
    file: Path | None = None,
    pairs: Sequence[str] = (),
    flags: Mapping[str, Any] | None = None,
    defaults: Mapping[str, Any] | None = None,
    plugins: Sequence[str] = (),
) -> SettingsFile:
    """Merge the defaults, the file, and the `key=value` pairs and flags. The later of these override the earlier.

    Flags have dotted keys, and None means not given. `plugins` are loaded, with those that the file and pairs name.
    """
    stored, given = read_yaml(file) if file else OmegaConf.create(), _parse_pairs(pairs)
    loaded = loading.load(*plugins, *_plugins_in(stored, file.parent if file else Path()), *_plugins_in(given, Path()))
    try:
        for key, value in (flags or {}).items():
            if value is not None:
                OmegaConf.update(given, key, value)
    except _UNREADABLE as error:
        raise InputError(f"The settings cannot be combined: {error}") from error
    merged = merge_settings(defaults or {}, stored, given)
    source = f"{file} or the command line" if file else "the command line"
    # `plugins` is emptied for validation, so that every name is checked against the plug-ins that are now loaded.
    return validated(SettingsFile, merged | {"plugins": ()}, source).model_copy(update={"plugins": loaded})


def _plugins_in(values: DictConfig, folder: Path) -> list[str]:
    """The plug-ins that `values` names. Relative paths start at `folder`."""
    named = cast(dict, OmegaConf.to_container(values)).get("plugins") or ()
    return [loading.absolute(name, folder) for name in validated(Settings, {"plugins": named}, "plugins").plugins]


def merge_settings(*layers: Mapping[str, Any] | DictConfig) -> Any:
    """Merge layers of settings, so that later ones override earlier ones.

    `steps` or `minutes` replaces an earlier budget of either kind. A single `fold` or `labelled` replaces an earlier
    list of them under `compare`.
    """
    merged = OmegaConf.create()
    try:
        for layer in layers:
            if layer.get("steps") or layer.get("minutes"):
                merged.steps = merged.minutes = None
            for one, many in (("fold", "folds"), ("labelled", "labelled")):
                if one in layer and merged.get("compare"):
                    merged.compare[many] = []
            merged.merge_with(layer)
        return OmegaConf.to_container(merged)
    except (*_UNREADABLE, TypeError) as error:
        raise InputError(f"The settings cannot be combined: {error}") from error


def read_yaml(file: Path) -> DictConfig:
    # Editors and web pages often add tabs and non-breaking spaces, which YAML does not take as indentation.
    text = read_text(file).replace("\u00a0", " ").expandtabs(4)
    try:
        content = OmegaConf.create(text)
    except _UNREADABLE as error:
        raise FileError(file, f"is not valid YAML. Correct this: {error}") from error
    if not isinstance(content, DictConfig):
        raise FileError(file, "holds a list. Write one `key: value` on each line.")
    return content


def validated(kind: type[Model], values: Any, source: str) -> Model:
    """Build a settings type, or say what is wrong with each value."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        # pydantic reports a value that fits no branch of a union once for each branch. Only the first is kept.
        problems = {repr(found["input"]) + str(found["loc"][:1]): found for found in reversed(error.errors())}
        lines = [_explain(kind, found) for found in reversed(problems.values())]
        raise InputError("\n  ".join([f"Bad settings in {source}:", *lines])) from error


def to_yaml(settings: BaseModel | dict[str, Any]) -> str:
    """Text that `read_yaml` reads back as the same values."""
    values = settings.model_dump(mode="json") if isinstance(settings, BaseModel) else settings
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _parse_pairs(pairs: Sequence[str]) -> DictConfig:
    parsed = OmegaConf.create()
    for pair in pairs:
        if "=" not in pair:
            raise InputError(f"'{pair}' is not a setting. Write key=value, and quote paths with spaces.")
        key, _, value = pair.partition("=")
        try:
            if key == "subject_pattern" and value not in ("", "null") and value[0] not in "'\"":
                # YAML would take the start of `[a-z]+` for a list.
                parsed[key] = value
            else:
                parsed.merge_with_dotlist([pair])
        except _UNREADABLE as error:
            raise InputError(f"'{pair}' cannot be read as key=value. Correct this: {error}") from error
    return parsed


def _explain(kind: type[BaseModel], problem: Mapping[str, Any]) -> str:
    key = ".".join(str(part) for part in problem["loc"] if not _is_union_branch(part))
    if problem["type"] == "extra_forbidden":
        known = list(_keys(kind))
        same_ending = [name for name in known if name.endswith(f".{problem['loc'][-1]}")]
        nearest = same_ending or difflib.get_close_matches(key.lower(), known, n=1, cutoff=0)
        return f"unknown setting '{key}'. Did you mean '{nearest[0]}'?"
    if not key or (problem["type"] == "value_error" and isinstance(problem["input"], dict)):
        # A rule about several settings names them itself.
        return ": ".join(filter(None, [key, problem["msg"].removeprefix("Value error, ")]))
    return f"{key}: {problem['msg'].removeprefix('Value error, ')}; received {problem['input']!r}"


def _is_union_branch(part: int | str) -> bool:
    return isinstance(part, str) and part.startswith(("constrained-", "literal[", "function-"))


def _keys(kind: Any, prefix: str = "") -> Iterator[str]:
    """Dotted names of all settings, nested ones included."""
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        for name, field in kind.model_fields.items():
            yield prefix + name
            yield from _keys(field.annotation, f"{prefix}{name}.")
    for argument in get_args(kind):
        yield from _keys(argument, prefix)
