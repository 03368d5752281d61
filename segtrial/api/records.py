"""The commands that list, export and tidy what a workspace holds."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from segtrial.api.paths import PathOrText
from segtrial.errors import InputError
from segtrial.runs.listing import Deletion, ModelList, RunList, Sort, select
from segtrial.storage.workspace import Workspace
from segtrial.text import is_model_uri
from segtrial.tracking.reading import find_run, read_records, read_settings

if TYPE_CHECKING:
    from segtrial.retraining.results import Champion

_LEAST_ID = 8
"""As many characters as `runs` shows, so that a slip of the finger names no other run."""


def runs(
    run_id: str | None = None,
    *,
    data: str | None = None,
    method: str | None = None,
    name: str | None = None,
    sort: Sort = "newest",
    limit: int | None = None,
    workspace: Path | str | None = None,
) -> RunList:
    """The store's runs, or one run with its settings. `data` and `name` match any part of a name, in any case."""
    with _reachable(Workspace.locate(workspace)) as space:
        found, _ = read_records(space)
        if run_id is None:
            return RunList(runs=select(found, data, method, name, sort, limit))
        run = find_run(found, run_id)
        return RunList(runs=(run,), settings=read_settings(space, str(run.run_id)))


def models(
    *,
    data: str | None = None,
    method: str | None = None,
    name: str | None = None,
    sort: Sort = "newest",
    limit: int | None = None,
    workspace: Path | str | None = None,
) -> ModelList:
    """The versions in the store's model registry, filtered like `runs`."""
    with _reachable(Workspace.locate(workspace)) as space:
        return ModelList(models=select(read_records(space)[1], data, method, name, sort, limit))


@contextmanager
def _reachable(workspace: Workspace) -> Iterator[Workspace]:
    if not os.environ.get("MLFLOW_TRACKING_URI"):
        yield workspace
        return
    from segtrial.services.session import open_store, tracking_session

    with tracking_session(workspace):
        open_store(workspace)
        yield workspace


def rollback(name: str, *, workspace: PathOrText | None = None) -> Champion:
    """Restore a registered model's previous champion."""
    from segtrial.services.session import open_store, tracking_session

    with tracking_session(space := Workspace.open(workspace)):
        from segtrial.tracking.champion import roll_back

        return roll_back(open_store(space), name)


def export(model: PathOrText, folder: PathOrText, *, workspace: PathOrText | None = None) -> Path:
    """Write a model folder that `mlflow.pyfunc.load_model` loads anywhere, or one file if the name ends in .onnx."""
    from segtrial.services.session import tracking_session

    with tracking_session(space := Workspace.locate(workspace)):
        from segtrial.tracking.models import export_model

        return export_model(str(model), Path(folder).expanduser(), space)


def delete(target: str, *, dry_run: bool = False, workspace: PathOrText | None = None) -> Deletion:
    """Delete a run, given by its id or the start of it, or a model, given as models:/NAME/VERSION, with its files.

    A champion is refused, and so is what a rollback, a comparison or a cross-validation needs.
    """
    from segtrial.services.session import open_store, tracking_session

    with tracking_session(space := Workspace.locate(workspace)):
        from segtrial.tracking.deleting import delete_model, delete_run

        store = open_store(space)
        if is_model_uri(target):
            return delete_model(store, target, dry_run)
        if len(target) < _LEAST_ID:
            raise InputError(f"'{target}' is too short to delete by. Give at least {_LEAST_ID} characters of the id.")
        return delete_run(store, str(find_run(read_records(space)[0], target).run_id), dry_run)


def clean(*, dry_run: bool = False, unfinished: bool = False, workspace: PathOrText | None = None) -> int:
    """Free the cache and checkpoints, and return the bytes. With `unfinished`, stopped runs go too."""
    from segtrial.runs.cleaning import clean_workspace

    # Only in a real workspace is a folder named `cache` known to be segtrial's.
    if not Workspace.locate(workspace).marker.exists():
        return 0
    return clean_workspace(Workspace.open(workspace), dry_run, unfinished)
