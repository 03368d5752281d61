"""`api.runs` and `api.models`. They start no server, and import MLflow only for a store outside the workspace."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from segtrial.experiments.listing import ModelList, RunList, Sort, select
from segtrial.tracking.reading import find_run, read_records, read_settings
from segtrial.workspace import Workspace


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
