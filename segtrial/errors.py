"""Failures that segtrial explains in words instead of with a traceback."""

import errno
from collections.abc import Iterator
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


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and those that led to it."""
    while error:
        yield error
        error = error.__cause__ or error.__context__


def is_disk_full(error: BaseException) -> bool:
    """Also for SQLite's own words, and for an error that only wraps such a one."""
    return any(
        getattr(each, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        or "database or disk is full" in str(each)
        or "No space left on device" in str(each)
        for each in causes(error)
    )
