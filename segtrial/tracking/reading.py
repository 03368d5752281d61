"""Read all of a store's runs and model versions, for `segtrial runs` and `segtrial models`.

MLflow takes seconds to import, and its client takes seconds more for every thousand runs, as it builds an object for
each parameter, metric and tag. So the workspace's own database is read with SQL, and the client reads any other store.
"""

import math
import os
import re
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from segtrial.errors import FileError, InputError
from segtrial.runs.listing import ListedModel, ListedRun
from segtrial.storage.workspace import Workspace

_KEYS = {
    "params": ("method", "cases.labelled", "cases.tuning", "fold", "seed", "model"),
    "latest_metrics": ("dice", "steps", "train_seconds"),
    "tags": ("data.path",),
}
_PAGE = 500


@dataclass
class _Run:
    run_id: str
    name: str
    status: str
    started_ms: int
    experiment: str
    values: dict[str, Any] = field(default_factory=dict)
    """Its parameters, metrics and tags, as far as `_KEYS` names them."""


@dataclass
class _Version:
    name: str
    version: int
    created_ms: int
    run_id: str | None
    tags: dict[str, str] = field(default_factory=dict)
    aliases: list[str] = field(default_factory=list)


def read_records(workspace: Workspace) -> tuple[list[ListedRun], list[ListedModel]]:
    """List the runs and the model versions that were not deleted."""
    runs, versions = _from_client(workspace) if _is_elsewhere() else _from_database(workspace)
    by_id = {run.run_id: run for run in runs}
    uris = {each.run_id: f"models:/{each.name}/{each.version}" for each in sorted(versions, key=lambda v: v.created_ms)}
    return [_listed_run(run, uris) for run in runs], [
        _listed_model(each, by_id.get(each.run_id or "")) for each in versions
    ]


def read_settings(workspace: Workspace, run_id: str) -> dict[str, str]:
    if _is_elsewhere():
        return dict(sorted(_client(workspace).get_run(run_id).data.params.items()))
    with closing(_connect(workspace)) as database:
        return dict(database.execute("SELECT key, value FROM params WHERE run_uuid = ? ORDER BY key", [run_id]))


def find_run(runs: list[ListedRun], run_id: str) -> ListedRun:
    """Find a run by its id, or by the start of its id."""
    found = [run for run in runs if run_id and (run.run_id or "").startswith(run_id)]
    if len(found) != 1:
        raise InputError(f"{len(found)} runs have an id that begins with '{run_id}'. Check it, and --workspace.")
    return found[0]


def _is_elsewhere() -> bool:
    return bool(os.environ.get("MLFLOW_TRACKING_URI"))


def _facts(values: dict[str, Any]) -> dict[str, Any]:
    """Parse the values that runs and models both list. Other programs may have logged any text under these keys."""

    def whole(key: str) -> int | None:
        return int(values[key]) if str(values.get(key)).isdecimal() else None

    labelled = whole("cases.labelled")
    return {
        "data": Path(values["data.path"]).name if "data.path" in values else None,
        "method": values.get("method"),
        "labelled": labelled and labelled + (whole("cases.tuning") or 0),
        "fold": values.get("fold"),
        "seed": whole("seed"),
        "dice": _finite(values.get("dice")),
    }


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _listed_run(run: _Run, uris: dict[str | None, str]) -> ListedRun:
    steps = _finite(run.values.get("steps"))
    return ListedRun(
        **_facts(run.values),
        name=run.name or "",
        created=_time(run.started_ms),
        run_id=run.run_id,
        status=run.status,
        experiment=run.experiment,
        steps=None if steps is None else round(steps),
        train_seconds=_finite(run.values.get("train_seconds")),
        model_uri=uris.get(run.run_id) or run.values.get("model"),
    )


def _listed_model(version: _Version, run: _Run | None) -> ListedModel:
    """Describe a model version. If its run was deleted, its own tags stand in for the run's values."""
    tags = version.tags
    own = {"data.path": "data", "cases.labelled": "labelled", "method": "method", "fold": "fold", "seed": "seed"}
    values: dict[str, Any] = run.values if run else {key: tags[tag] for key, tag in own.items() if tag in tags}
    if not run and re.fullmatch(r"[01]\.\d+", tags.get("dice", "")):
        values["dice"] = float(tags["dice"])
    return ListedModel(
        **_facts(values),
        name=version.name,
        created=_time(version.created_ms),
        run_id=version.run_id,
        version=version.version,
        model_uri=f"models:/{version.name}/{version.version}",
        aliases=tuple(sorted(version.aliases)),
        decision="rolled back" if "segtrial.rolled_back" in tags else tags.get("segtrial.decision"),
    )


def _time(milliseconds: int | None) -> datetime:
    return datetime.fromtimestamp((milliseconds or 0) / 1000, UTC)


def _connect(workspace: Workspace) -> sqlite3.Connection:
    return sqlite3.connect(f"{workspace.database.as_uri()}?mode=ro", uri=True, timeout=30)


def _from_database(workspace: Workspace) -> tuple[list[_Run], list[_Version]]:
    """The tables are those of the pinned minor version of MLflow."""
    if not workspace.marker.exists():
        raise FileError(workspace.root, "is not a workspace yet. Give --workspace the one that holds your runs.")
    if not workspace.has_database:
        return [], []
    with closing(_connect(workspace)) as database:
        rows = database.execute(
            "SELECT run_uuid, runs.name, status, start_time, experiments.name FROM runs JOIN experiments "
            "USING (experiment_id) WHERE runs.lifecycle_stage = 'active' AND experiments.lifecycle_stage = 'active'"
        )
        runs = {row[0]: _Run(*row) for row in rows}
        for table, keys in _KEYS.items():
            for key in keys:
                for run_id, value in database.execute(f"SELECT run_uuid, value FROM {table} WHERE key = ?", [key]):
                    if run_id in runs:
                        runs[run_id].values[key] = value
        rows = database.execute(
            "SELECT name, version, creation_time, run_id FROM model_versions WHERE current_stage != 'Deleted_Internal'"
        )
        versions = {(row[0], row[1]): _Version(*row) for row in rows}
        for name, version, key, value in database.execute("SELECT name, version, key, value FROM model_version_tags"):
            if (name, version) in versions:
                versions[name, version].tags[key] = value
        for name, version, alias in database.execute("SELECT name, version, alias FROM registered_model_aliases"):
            if (name, version) in versions:
                versions[name, version].aliases.append(alias)
    return list(runs.values()), list(versions.values())


def _client(workspace: Workspace) -> Any:
    from segtrial.tracking.store import Store

    return Store.open(workspace).client


def _from_client(workspace: Workspace) -> tuple[list[_Run], list[_Version]]:
    client, runs = _client(workspace), []
    for experiment in _pages(client.search_experiments):
        for run in _pages(partial(client.search_runs, [experiment.experiment_id])):
            logged = zip(_KEYS.values(), (run.data.params, run.data.metrics, run.data.tags), strict=True)
            values = {key: found[key] for keys, found in logged for key in keys if key in found}
            info = run.info
            runs.append(_Run(info.run_id, info.run_name, info.status, info.start_time, experiment.name, values))
    aliases = defaultdict(list)
    for model in _pages(client.search_registered_models):
        for alias, version in model.aliases.items():
            aliases[model.name, int(version)].append(alias)
    return runs, [
        _Version(
            v.name, int(v.version), v.creation_timestamp, v.run_id or None, v.tags, aliases[v.name, int(v.version)]
        )
        for v in _pages(client.search_model_versions)
    ]


def _pages(search: Callable[..., Any]) -> Iterator[Any]:
    page = search(max_results=_PAGE)
    yield from page
    while page.token:
        page = search(max_results=_PAGE, page_token=page.token)
        yield from page
