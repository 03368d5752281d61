"""Errors and warnings about single files."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator

from segtrial.errors import FileError
from segtrial.settings.types import Frozen
from segtrial.text import first_few, shown_path

_PARTICULARS = re.compile(r"(?<!\w)/\S+|-?\d[\d.,]*(e[+-]\d+)?")
_MOST_NAMED = 10


class Finding(Frozen):
    file: Annotated[str, BeforeValidator(shown_path)]
    message: Annotated[str, BeforeValidator(shown_path)]

    @classmethod
    def of(cls, error: FileError) -> "Finding":
        return cls(file=error.file, message=error.message)

    def __str__(self) -> str:
        return f"{self.file}: {self.message}"


class LeftOut(Finding):
    """Says why a file that nobody asked for is no case. Unlike an error, it stops nothing."""


def summed(findings: Iterable[Finding], most: int = 1) -> tuple[Finding, ...]:
    """Merge findings that differ only in their files, paths and numbers, where there are more than `most` alike."""
    groups = defaultdict(list)
    for finding in dict.fromkeys(findings):
        groups[_PARTICULARS.sub("", finding.message)].append(finding)
    lines = []
    for first, *others in groups.values():
        files = list(dict.fromkeys(each.file for each in others if each.file != first.file))
        if len(others) < most or not files:
            lines += [first, *others]
        else:
            names = first_few(["/".join(Path(file).parts[-2:]) for file in files], _MOST_NAMED)
            lines.append(Finding(file=first.file, message=f"{first.message} Likewise {len(files):,} more: {names}."))
    return tuple(lines)
