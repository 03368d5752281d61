"""The fields of every stored format, by version.

    python -m tests.stored.schemas

records the formats that schemas.json lacks. It never replaces one, so a changed format needs a new version.
"""

import dataclasses
import importlib
import json
import pkgutil
from pathlib import Path
from typing import Annotated, Literal, get_args, get_origin, get_type_hints

from pydantic import BaseModel

import segtrial
from segtrial.storage.records import Stored

FILE = Path(__file__).with_name("schemas.json")


def stored_classes():
    for module in pkgutil.walk_packages(segtrial.__path__, "segtrial."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
    return [kind for kind in Stored.__subclasses__() if kind.__module__.startswith("segtrial.")]


def schema(kind):
    """A line for each field, nested ones too. A stored record inside another has a version of its own."""
    return sorted(line for name, inner in _fields(kind).items() for line in _lines(name, inner))


def faults(kinds, recorded):
    for kind in kinds:
        name = kind.__name__
        if "VERSION" not in vars(kind):
            yield f"{name} must set VERSION."
        if sorted(kind.MIGRATIONS) != list(range(1, kind.VERSION)):
            yield f"{name} needs one migration from each earlier version."
        if any(int(version) > kind.VERSION for version in recorded.get(name, {})):
            yield f"{name} has gone back to an earlier VERSION."
        if str(kind.VERSION) not in recorded.get(name, {}):
            yield f"{name} has a new version. Record it: python -m tests.stored.schemas"
        elif changed := sorted(set(schema(kind)) ^ set(recorded[name][str(kind.VERSION)])):
            yield f"{name} has changed, so raise its VERSION and add a migration: {changed}"


def _fields(kind):
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        return {name: field.annotation for name, field in kind.model_fields.items()}
    if dataclasses.is_dataclass(kind) or hasattr(kind, "_fields"):
        return get_type_hints(kind)
    return None


def _lines(key, kind):
    nested = []

    def shown(part):
        origin, arguments = get_origin(part), get_args(part)
        if origin is Annotated:
            return shown(arguments[0])
        if origin is Literal:
            return "|".join(map(repr, arguments))
        if origin:
            container = origin.__name__ if origin in (tuple, list, dict) else "one of"
            return f"{container}({', '.join(map(shown, arguments))})"
        if isinstance(part, type) and issubclass(part, Stored):
            return part.__name__
        if (fields := _fields(part)) is not None:
            nested.extend(line for name, inner in fields.items() for line in _lines(f"{key}.{name}", inner))
            return "record"
        return "..." if part is ... else part.__name__

    return [f"{key}: {shown(kind)}", *nested]


if __name__ == "__main__":
    known = json.loads(FILE.read_text()) if FILE.exists() else {}
    for each in stored_classes():
        known.setdefault(each.__name__, {}).setdefault(str(each.VERSION), schema(each))
    FILE.write_text(json.dumps(known, indent=1, sort_keys=True) + "\n")
