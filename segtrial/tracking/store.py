"""The MLflow store that a workspace logs to: a server if one is named, else its own SQLite file."""

import logging
import os
import re
import sqlite3
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Self
from urllib.parse import quote

from mlflow import MlflowClient
from mlflow.entities import LifecycleStage
from mlflow.exceptions import MlflowException

from segtrial.errors import FileError, InputError, SegtrialError
from segtrial.storage.workspace import Workspace, WorkspaceMarker
from segtrial.text import without_credentials, without_passwords

logger = logging.getLogger(__name__)
# MLflow prints the traceback of a database error and then raises it. The code that catches it explains it.
logging.getLogger("mlflow.store.db.utils").addFilter(lambda record: record.exc_info is None)

DEFAULT_UI = "http://127.0.0.1:5000"
EXTRA_REMEDY = "For artifacts on S3, install segtrial with its `s3` extra."
_WAIT_SECONDS, _RETRY_SECONDS = 600, 5
_PATH_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def database_uri(workspace: Workspace) -> str:
    return f"sqlite:///{quote(workspace.database.as_posix())}"


def is_missing(error: MlflowException) -> bool:
    # An unknown alias counts as an invalid value.
    return error.error_code in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE")


def is_taken(error: MlflowException) -> bool:
    return error.error_code == "RESOURCE_ALREADY_EXISTS"


def unusable(uri: str, error: MlflowException) -> InputError:
    return InputError(
        f"MLflow at {without_passwords(uri)} cannot be used ({without_passwords(error.message)[:200]}). Start it, "
        "check MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or unset MLFLOW_TRACKING_URI."
    )


def safe_key(text: str) -> str:
    """Make a user's text safe to use in the name of a metric or parameter."""
    return re.sub(r"[^\w\- ]", "_", text)[:100]


@dataclass(frozen=True)
class Store:
    workspace: Workspace
    uri: str
    client: MlflowClient

    @classmethod
    def open(cls, workspace: Workspace) -> Self:
        if uri := os.environ.get("MLFLOW_TRACKING_URI"):
            return cls(workspace, uri, MlflowClient(uri, uri))
        if not workspace.marker.exists():
            raise FileError(workspace.root, "is not a workspace yet. Give --workspace the one that holds the model.")
        uri = database_uri(workspace)
        # The lock keeps two commands from migrating the database at the same time.
        with workspace.lock("mlflow"):
            new = not workspace.has_database
            client = MlflowClient(uri, uri)
            if new:
                _adopt_default_experiment(workspace)
            _relocate(workspace)
        return cls(workspace, uri, client)

    def create_run(self, experiment: str, name: str, started: float) -> str:
        """Create a run and return its id. `started` is Unix time in seconds."""
        run = self.client.create_run(self._experiment_id(experiment), int(1000 * started), run_name=name)
        return run.info.run_id

    def has_run(self, run_id: str) -> bool:
        try:
            return self.client.get_run(run_id).info.lifecycle_stage == LifecycleStage.ACTIVE
        except MlflowException as error:
            if is_missing(error):
                return False
            raise

    def wait_until_back(self) -> None:
        """Wait until the server answers, so that restarting it delays a long comparison instead of failing its runs."""
        for attempt in range(_WAIT_SECONDS // _RETRY_SECONDS):
            with suppress(MlflowException):
                self.client.search_experiments(max_results=1)
                return
            if not attempt:
                logger.warning("The next run waits for MLflow at %s to answer.", without_passwords(self.uri))
            time.sleep(_RETRY_SECONDS)
        raise SegtrialError(f"MLflow at {without_passwords(self.uri)} did not answer. Start it, and run this again.")

    def ui_url(self) -> str:
        served = self.uri if self.uri.startswith("http") else DEFAULT_UI
        return without_credentials(os.environ.get("SEGTRIAL_MLFLOW_UI_URL") or served)

    def run_url(self, run_id: str, artifact: str = "") -> str:
        """The run's page, or that of one of its artifacts."""
        experiment = self.client.get_run(run_id).info.experiment_id
        # Without the query, MLflow opens its view for generative models.
        page = f"{run_id}/artifacts/{artifact}" if artifact else run_id
        return f"{self.ui_url()}/#/experiments/{experiment}/runs/{page}?workflowType=machine_learning"

    def model_url(self, name: str) -> str:
        return f"{self.ui_url()}/#/models/{quote(name, safe='')}"

    def _experiment_id(self, name: str) -> str:
        experiment = self.client.get_experiment_by_name(name)
        if experiment is None:
            # Any store but the workspace's own database decides for itself where artifacts go.
            own = self.uri == database_uri(self.workspace)
            try:
                return self.client.create_experiment(
                    name,
                    artifact_location=self.workspace.artifacts.as_uri() if own else None,
                    tags={"mlflow.experimentKind": "custom_model_development"},
                )
            except MlflowException as error:
                if not is_taken(error):
                    raise
                return self._experiment_id(name)
        if experiment.lifecycle_stage != LifecycleStage.ACTIVE:
            raise InputError(
                f"The experiment '{name}' was deleted from {without_passwords(self.uri)}. "
                "Restore it there, or give another --experiment."
            )
        return experiment.experiment_id


def _relocate(workspace: Workspace) -> None:
    """Correct the absolute artifact paths in MLflow's database after a workspace was moved or copied."""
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


def _adopt_default_experiment(workspace: Workspace) -> None:
    """Keep the artifacts of MLflow's `Default` experiment in the workspace, instead of under the current folder."""
    with closing(sqlite3.connect(workspace.database, timeout=30)) as database, database:
        location = workspace.artifacts.as_uri()
        database.execute("UPDATE experiments SET artifact_location = ? WHERE experiment_id = 0", [location])
