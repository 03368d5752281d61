"""Variables that Prefect and MLflow read when they are imported."""

import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from segtrial.errors import FileError, InputError
from segtrial.services.process import LOOPBACK
from segtrial.storage.records import Stored
from segtrial.storage.workspace import Workspace

NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
}
OWN_SERVER = "SEGTRIAL_OWN_PREFECT_SERVER"
"""Tells the runner that no other workspace uses its Prefect server."""
_DEFAULTS = {
    # segtrial explains failures itself. Prefect's tracebacks still reach its UI.
    "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL",
    "PREFECT_LOGGING_EXTRA_LOGGERS": "segtrial",
    "PREFECT_LOGGING_TO_API_WHEN_MISSING_FLOW": "ignore",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    "MLFLOW_LOGGING_LEVEL": "WARNING",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_UV_AUTO_DETECT": "false",
    # MLflow's own retries block a call for four minutes; the outbox retries instead.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
}


class Running(Stored):
    """The variables with which clients reach the servers of `segtrial up`. They hold passwords."""

    VERSION = 1

    variables: dict[str, str]
    public: dict[str, str]
    """The variables that have other values for a client on another machine."""
    host: str


def service_variables(workspace: Workspace, public: bool = False) -> dict[str, str]:
    """The variables that reach a running `segtrial up`, except where the environment names another server."""
    if not (workspace.running.exists() and workspace.is_locked("up")):
        return {}
    try:
        running = Running.read(workspace.running)
    except PermissionError as error:
        raise FileError(
            workspace.running, "belongs to another user's `segtrial up`. Start the run in its Prefect UI."
        ) from error
    elsewhere = running.host != socket.gethostname()
    if elsewhere and any(f"//{LOOPBACK}:" in url for url in running.public.values()):
        raise InputError(
            f"`segtrial up` serves {workspace.root} on {running.host}, and to that machine only. "
            "Start it with --host 0.0.0.0, or give another --workspace."
        )
    found = running.variables | (running.public if public or elsewhere else {})
    named = [
        name.split("_")[0]
        for name in ("PREFECT_API_URL", "MLFLOW_TRACKING_URI")
        if (url := os.environ.get(name, "").rstrip("/").replace("//localhost:", f"//{LOOPBACK}:"))
        and url not in (running.variables.get(name), running.public.get(name))
    ]
    return {name: value for name, value in found.items() if not any(server in name for server in named)}


def workspace_variables(workspace: Workspace) -> dict[str, str]:
    defaults = _DEFAULTS | {"PREFECT_HOME": str(workspace.prefect_home)}
    chosen = {name: os.environ.get(name, value) for name, value in defaults.items()}
    if not os.environ.get("PREFECT_API_URL"):
        chosen["PREFECT_HOME"] = str(workspace.prefect_home)
    return chosen | NO_TELEMETRY | _loopback_unproxied() | {"SEGTRIAL_WORKSPACE": str(workspace.root)}


def _loopback_unproxied() -> dict[str, str]:
    """Add this machine to `no_proxy`. Otherwise Prefect and MLflow use `http_proxy` even for local servers."""
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    hosts = dict.fromkeys(filter(None, [*exempt.split(","), LOOPBACK, "localhost"]))
    return {} if exempt == "*" else dict.fromkeys(("no_proxy", "NO_PROXY"), ",".join(hosts))


@contextmanager
def variables(values: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables inside a `with` block only, so that a script can use several workspaces in turn."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
