"""Paths as callers give them."""

from pathlib import Path

Place = Path | str


def absolute(path: Place) -> str:
    return str(Path(path).expanduser().resolve())
