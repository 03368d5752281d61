"""The releases that `write.py` has recorded, and how to unpack what they stored."""

import json
import tarfile
from pathlib import Path
from types import SimpleNamespace

FOLDER = Path(__file__).parent
RELEASES = ["1014cda"]
FIRST_RELEASE = "060086c"
"""Its archive holds only a workspace, an export and a stopped run. The next release still offered all that it had."""


def recorded(kind):
    """The lines of all releases' `surface` or `commands`."""
    return {line for name in RELEASES for line in (FOLDER / f"{name}-{kind}.txt").read_text("utf-8").splitlines()}


def unpack(name, folder):
    """Put a release's files into `folder`, and return the results that it had."""
    with tarfile.open(FOLDER / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    expected = json.loads((folder / "expected.json").read_text())
    return SimpleNamespace(**expected, data=folder / "phantoms", at={"workspace": folder / "workspace"})
