"""Paths as callers give them."""

from pathlib import Path

PathOrText = Path | str


def absolute(path: PathOrText) -> str:
    return str(Path(path).expanduser().resolve())
