"""Failures that segtrial explains in words instead of with a traceback."""

from pathlib import Path


class SegtrialError(Exception):
    """A failure whose message is all that the user needs. Commands exit 1."""


class InputError(SegtrialError):
    """The user's files or settings are at fault. Commands exit 2."""


class FileError(InputError):
    """One file is at fault. `message` gives the cause and the remedy."""

    def __init__(self, file: Path | str, message: str) -> None:
        super().__init__(file, message)
        self.file, self.message = str(file), message

    def __str__(self) -> str:
        return f"{self.file}: {self.message}"
