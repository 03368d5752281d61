"""Read text files in the encodings that people save them in, and format values for messages."""

import ipaddress
import math
import re
from collections.abc import Iterable
from pathlib import Path

import charset_normalizer

from segtrial.errors import FileError

MAX_TEXT_BYTES = 16 * 2**20


def is_model_uri(model: str) -> bool:
    """Whether `model` is an MLflow URI. Anything else is a path."""
    return model.startswith(("models:/", "runs:/"))


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def read_text(path: Path) -> str:
    """Decode UTF-8, UTF-16 or Windows-1252, with plain newlines and no byte-order mark."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise FileError(path, f"cannot be read ({error.strerror}). Check the path.") from error
    if len(raw) > MAX_TEXT_BYTES:
        raise FileError(path, f"is over the limit of {MAX_TEXT_BYTES // 2**20} MB for text. Check the path.")
    # Without this limit, the library mistakes some short files for UTF-16, and some valid UTF-8 for Windows-1252.
    encodings = ["utf_16_le", "utf_16_be"] if b"\0" in raw else ["utf_8", "cp1252"]
    readings = charset_normalizer.from_bytes(raw, cp_isolation=["utf_16", *encodings], threshold=1)
    decoded = min(readings, key=lambda reading: reading.encoding != "utf_8", default=None)
    if decoded is None or "\0" in str(decoded):
        raise FileError(path, "is not a text file. Save it as plain text in UTF-8.")
    # Old Windows tools end a file with Ctrl-Z.
    return str(decoded).replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff").rstrip("\x1a")


def format_size(values: Iterable[float | None]) -> str:
    """Sizes for a message: `format_size((96, 96, 2.5))` is '96x96x2.5'."""
    return "x".join("native" if value is None else f"{value:.6g}" for value in values)


def three_figures(value: float) -> float:
    return float(f"{value:.3g}")


def decimals_for(value: float | None, least: int, figures: int = 2) -> int:
    """How many decimals show a length or a volume with this many significant figures, however small it is."""
    return max(least, figures - 1 - math.floor(math.log10(abs(value)))) if value else least


def format_amount(value: float, least_decimals: int) -> str:
    return f"{value:,.{decimals_for(value, least_decimals)}f}"


def shown_path(text: str) -> str:
    """Text in which the bytes of a file's name that are not UTF-8 are escapes, which can be stored and printed."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def first_few(names: list[str], most: int = 5) -> str:
    """The first few names of a list, for a message."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def quoted(names: Iterable[str]) -> str:
    """Like `first_few`, for names that may hold spaces or commas."""
    return first_few([f"'{name}'" for name in names])


def without_passwords(text: str) -> str:
    """Text with the password of every URI in it masked."""
    return re.sub(r"(://[^/\s:]*):\S*@", r"\1:***@", text)


def without_credentials(url: str) -> str:
    """The URL without its user, password and trailing slash, for use in a link."""
    return re.sub(r"//[^/]*@", "//", url).rstrip("/")


def markdown_text(text: object) -> str:
    """Escape all characters that could act as Markdown or HTML."""
    return re.sub(r"[\\`*_\[\]|!~\n#]|:(?=//)|^[-+]|[&<>\"']", lambda found: f"&#{ord(found[0])};", str(text))
