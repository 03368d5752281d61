"""Stored records with their versions and migrations, atomic writes, and digests."""

import hashlib
import json
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, ClassVar, Self

from pydantic import BaseModel, SerializationInfo, ValidationError, ValidationInfo, model_serializer, model_validator

from segtrial.errors import FileError
from segtrial.settings.types import ON_DISK, Frozen

Migration = Callable[[dict[str, Any]], dict[str, Any]]
"""From the JSON values of a record in one format to those of the next."""


def digest(*parts: Any) -> str:
    """A short, stable hash of JSON-like values and settings."""
    text = json.dumps(parts, sort_keys=True, default=_plain)
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _plain(value: Any) -> Any:
    return value.model_dump(mode="json") if isinstance(value, BaseModel) else str(value)


@contextmanager
def atomic_write(path: Path, private: bool = False) -> Iterator[IO[bytes]]:
    """Write under a temporary name, then rename, so that `path` is always whole or absent.

    A `private` file is readable by its owner alone.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.touch(0o600 if private else 0o666)
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def same_values(values: dict[str, Any]) -> dict[str, Any]:
    """Migrate a record unchanged, to a format whose new fields all have defaults."""
    return values


class DamagedRecord(FileError):
    """A file is not the record that it should be, in any format."""


class _NewerFormat(Exception):
    """A record is newer than this segtrial. This is no `ValueError`, which pydantic would report as a bad value."""


class Stored(Frozen):
    """A JSON record on disk. It carries its format's version, also when it lies inside another record.

    Every subclass sets `VERSION`. When its fields change, it raises that by one and adds the step to `MIGRATIONS`.
    """

    VERSION: ClassVar[int] = 1
    MIGRATIONS: ClassVar[Mapping[int, Migration]] = {}
    """By the version that each one reads."""

    @model_serializer(mode="wrap")
    def _with_version(self, plain: Callable[[Self], dict[str, Any]], info: SerializationInfo) -> dict[str, Any]:
        # On disk only, so that a new version changes no digest.
        return {"format": self.VERSION, **plain(self)} if info.context == ON_DISK else plain(self)

    @model_validator(mode="before")
    @classmethod
    def _migrated(cls, values: Any, info: ValidationInfo) -> Any:
        if info.context != ON_DISK:
            return values
        values = dict(values)
        # Format 1 gave no version to a record inside another.
        version = values.pop("format", 1)
        if version > cls.VERSION:
            raise _NewerFormat(f"{cls.__name__} format {version}, but this segtrial reads up to format {cls.VERSION}")
        for older in range(version, cls.VERSION):
            values = cls.MIGRATIONS[older](values)
        return values

    def dumps(self) -> str:
        return json.dumps(self.model_dump(mode="json", context=ON_DISK))

    @classmethod
    def loads(cls, text: str | bytes, source: Path) -> Self:
        try:
            return cls.model_validate(json.loads(text), context=ON_DISK)
        except _NewerFormat as error:
            raise FileError(source, f"holds {error}. Upgrade segtrial.") from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            if isinstance(error, ValidationError) and {each["type"] for each in error.errors()} == {"extra_forbidden"}:
                field = error.errors()[0]["loc"][-1]
                raise FileError(source, f"has the field '{field}' of a newer version. Upgrade segtrial.") from None
            raise DamagedRecord(
                source, f"is not a whole {cls.__name__} record. Restore it from a backup, or delete it."
            ) from error

    def write(self, path: Path, private: bool = False) -> None:
        with atomic_write(path, private) as file:
            file.write(self.dumps().encode())

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.loads(path.read_bytes(), path)
