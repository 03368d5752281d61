"""Report errors in users' code at their own file and line."""

import inspect
import re
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from segtrial.errors import FileError, SegtrialError

_LIBRARIES = (
    Path(__file__).parents[1],
    *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")),
)
_MOST_CHARACTERS = 600


def is_library(file: str) -> bool:
    """Whether a file belongs to Python, to segtrial or to an installed package."""
    return file.startswith("<frozen") or any(Path(file).is_relative_to(folder) for folder in _LIBRARIES)


def place_of(function: Callable[..., Any]) -> str:
    code = inspect.unwrap(function).__code__
    return f"{code.co_filename}, line {code.co_firstlineno}"


def fault_at(function: Callable[..., Any], message: str) -> FileError:
    return FileError(place_of(function), message)


def faults_in(function: Callable[..., Any], what: str) -> AbstractContextManager[None]:
    """Report the errors of a block that calls a user's function, or something that the function made."""
    return faults_of(what, place_of(function))


@contextmanager
def faults_of(what: str, place: str) -> Iterator[None]:
    """Report an error at the innermost line of the user's that it passed through, or else at `place`."""
    try:
        yield
    except (SegtrialError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        # The plug-in's own file counts as the user's even when it is installed.
        own_file = place.rpartition(", line ")[0] or place
        frames = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
        if isinstance(error, SyntaxError) and error.filename:
            frames.append((error.filename, error.lineno))
        own = [f"{file}, line {line}" for file, line in frames if file == own_file or not is_library(file)]
        # Keras sets parts of its messages in bold, and lists every argument after them.
        text = re.sub(r"\x1b\[\d+m", "", str(error)).partition("Arguments received by")[0]
        cause = f"{type(error).__name__}: {' '.join(text.split())[:_MOST_CHARACTERS]}"
        raise FileError(own[-1] if own else place, f"{what} raised {cause}") from error
