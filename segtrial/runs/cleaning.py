"""Free a workspace's space. MLflow's database and artifacts, and with them every model, are never touched."""

import logging
import shutil
from contextlib import suppress
from pathlib import Path

from filelock import Timeout

from segtrial.errors import FileError
from segtrial.runs.folder import RunFolder
from segtrial.storage.workspace import Workspace
from segtrial.training.records import LOCATOR_FOLDER

logger = logging.getLogger(__name__)

# By name, since a folder that became a workspace may have had a `cache` of its own.
_CACHE_PARTS = ("facts", "masks", "prepared", "surveys", "ancestors", "placed")


def clean_workspace(workspace: Workspace, dry_run: bool = False, unfinished: bool = False) -> int:
    """Remove the cache and finished runs' checkpoints; with `unfinished`, stopped runs too. Returns the bytes."""
    freed = 0
    with workspace.lock("cache"):
        if any(workspace.is_locked(f"flow-{marker.name}") for marker in workspace.flows.glob("*")):
            logger.warning("The cache stays, as a run is using it. Run clean again when that has ended.")
        else:
            freed += sum(_remove(workspace.cache / part, dry_run) for part in _CACHE_PARTS)
    kept = 0
    for run in RunFolder.all_in(workspace):
        folder = run.path
        with suppress(Timeout), run.lock().acquire(timeout=0):
            try:
                finished = run.finished
            except FileError as error:
                logger.warning("%s Its run was left as it is.", error)
                continue
            if finished:
                leftovers = (run.checkpoint, folder / LOCATOR_FOLDER, *folder.glob(".*.partial"), *folder.glob("tmp*"))
                freed += sum(_remove(path, dry_run) for path in leftovers)
            elif unfinished:
                freed += _remove(folder, dry_run)
            else:
                kept += 1
    if kept:
        logger.info("Kept %d stopped run(s) that can still resume. --unfinished removes them.", kept)
    return freed


def _remove(path: Path, dry_run: bool) -> int:
    size = sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
    if not dry_run:
        if path.is_dir():
            # Entry by entry, since users put the cache on another disk behind a link.
            for entry in path.iterdir():
                if entry.is_dir() and not entry.is_symlink():
                    shutil.rmtree(entry)
                else:
                    entry.unlink()
        else:
            path.unlink(missing_ok=True)
    return size
