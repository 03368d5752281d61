"""Fetch a task of the Medical Segmentation Decathlon."""

import hashlib
import os
import shutil
import tarfile
from pathlib import Path

import httpx

from segtrial.errors import FileError, InputError, SegtrialError
from segtrial.system.machine import Progress
from segtrial.text import without_passwords

DEFAULT_ADDRESS = "https://msd-for-monai.s3-us-west-2.amazonaws.com"
CHECKSUMS = {
    "Task01_BrainTumour": "240a19d752f0d9e9101544901065d872",
    "Task02_Heart": "06ee59366e1e5124267b774dbd654057",
    "Task03_Liver": "a90ec6c4aa7f6a3d087205e23d4e6397",
    "Task04_Hippocampus": "9d24dba78a72977dbd1d2e110310f31b",
    "Task05_Prostate": "35138f08b1efaef89d7424d2bcc928db",
    "Task06_Lung": "8afd997733c7fc0432f71255ba4e52dc",
    "Task07_Pancreas": "4f7080cfca169fa8066d17ce6eb061e4",
    "Task08_HepaticVessel": "641d79e80ec66453921d997fbf12a29c",
    "Task09_Spleen": "410d4a301da4e5b2f6f86ec3ddba524e",
    "Task10_Colon": "bad7a188931dc2f6acf72b08eb6202d0",
}
"""Each archive's MD5."""


def task_name(text: str) -> str:
    """The full name for `Task07_Pancreas`, `Task07`, `7` or `pancreas`."""
    for number, name in enumerate(CHECKSUMS, start=1):
        if text.lower() in (name.lower(), *name.lower().split("_"), str(number), f"{number:02d}"):
            return name
    raise InputError(f"There is no task '{text}'. Give one of {', '.join(CHECKSUMS)}.")


def download_task(task: str, folder: Path, progress: Progress | None = None) -> Path:
    """Download, verify and unpack into `folder/TASK`, which appears only when it is complete."""
    name = task_name(task)
    target, archive = folder / name, folder / f"{name}.tar.partial"
    if (target / "dataset.json").is_file():
        return target
    if target.exists():
        raise FileError(target, "exists but holds no dataset.json. Move it away, or give another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        archive.touch()
    except (PermissionError, FileExistsError, NotADirectoryError) as error:
        raise FileError(folder, f"cannot be written to ({error.strerror}). Give a writable folder.") from error
    url = f"{os.environ.get('SEGTRIAL_DECATHLON_URL', DEFAULT_ADDRESS).rstrip('/')}/{name}.tar"
    try:
        _fetch(url, archive, progress)
    except httpx.HTTPError as error:
        raise SegtrialError(
            without_passwords(f"{url} could not be fetched ({error}). Run the same command again to resume.")
        ) from error
    with archive.open("rb") as file:
        checksum = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
    if checksum != CHECKSUMS[name]:
        archive.unlink()
        raise SegtrialError(f"{name} arrived with checksum {checksum}, not {CHECKSUMS[name]}. Download it again.")
    _unpack(archive, target)
    archive.unlink()
    return target


def _fetch(url: str, archive: Path, progress: Progress | None) -> None:
    headers = {"Range": f"bytes={archive.stat().st_size}-", "Accept-Encoding": "identity"}
    with httpx.stream("GET", url, headers=headers, follow_redirects=True, timeout=60) as response:
        if response.status_code == httpx.codes.REQUESTED_RANGE_NOT_SATISFIABLE:
            return
        response.raise_for_status()
        # A server that ignores the range sends the whole file again.
        with archive.open("ab" if response.status_code == httpx.codes.PARTIAL_CONTENT else "wb") as file:
            total = file.tell() + int(response.headers.get("Content-Length", 0))
            if (needed := 2 * total - file.tell()) > shutil.disk_usage(archive).free:
                raise FileError(archive.parent, f"needs {needed / 1e9:.1f} GB free for this task. Give another folder.")
            for chunk in response.iter_raw():
                file.write(chunk)
                if progress and file.tell() <= total:
                    progress(file.tell() / total)


def _unpack(archive: Path, target: Path) -> None:
    scratch = target.with_name(f".{target.name}.partial")
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        with tarfile.open(archive) as tar:
            # The archives were made on macOS, and hold its hidden files.
            members = [member for member in tar if not Path(member.name).name.startswith(("._", ".DS_Store"))]
            tar.extractall(scratch, members, filter="data")
        (scratch / target.name).rename(target)
    except tarfile.FilterError as error:
        raise SegtrialError(f"{archive} is not safe to unpack ({error}). Delete it, and check the mirror.") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
