"""Correct the absolute artifact paths in MLflow's database after a workspace was moved or copied."""

import sqlite3
from contextlib import closing

from segtrial.storage.workspace import Workspace, WorkspaceMarker

_PATH_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def relocate(workspace: Workspace) -> None:
    old = Workspace(WorkspaceMarker.read(workspace.marker).root)
    if old == workspace:
        return
    # MLflow has no call for this. The columns are those of the pinned minor version.
    with closing(sqlite3.connect(workspace.database, timeout=30)) as database, database:
        for table, column in _PATH_COLUMNS:
            database.execute(
                f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                f"WHERE substr({column} || '/', 1, length(:old) + 1) = :old || '/'",
                {"old": old.artifacts.as_uri(), "new": workspace.artifacts.as_uri()},
            )
    WorkspaceMarker(root=workspace.root).write(workspace.marker)


def adopt_default_experiment(workspace: Workspace) -> None:
    """Keep the artifacts of MLflow's `Default` experiment in the workspace, instead of under the current folder."""
    with closing(sqlite3.connect(workspace.database, timeout=30)) as database, database:
        location = workspace.artifacts.as_uri()
        database.execute("UPDATE experiments SET artifact_location = ? WHERE experiment_id = 0", [location])
