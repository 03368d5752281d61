"""Prefect and MLflow for one command. Neither is imported before the workspace is known."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import httpx

from segtrial.errors import InputError
from segtrial.services.environment import variables, workspace_variables
from segtrial.services.process import LOOPBACK, Server, answers, free_port
from segtrial.text import without_passwords
from segtrial.workspace import Workspace

DEFAULT_PREFECT_UI = "http://127.0.0.1:4200"
_RECORDING_SECONDS = 10


@contextmanager
def tracking_session(workspace: Workspace) -> Iterator[None]:
    """The environment for work that needs MLflow alone."""
    with variables(workspace_variables(workspace)):
        yield


@contextmanager
def flow_session(workspace: Workspace) -> Iterator[None]:
    """Run flows on the Prefect server that the environment names, or on one that lives as long as the block."""
    with tracking_session(workspace), ExitStack() as stack:
        if url := os.environ.get("PREFECT_API_URL"):
            _reconcile(workspace)
        else:
            url = _start_embedded(workspace, stack)
            link = os.environ.get("SEGTRIAL_PREFECT_UI_URL", DEFAULT_PREFECT_UI)
            stack.enter_context(variables({"SEGTRIAL_PREFECT_UI_URL": link}))

        from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, temporary_settings

        auth = os.environ.get("PREFECT_API_AUTH_STRING")
        with temporary_settings({PREFECT_API_URL: url} | ({PREFECT_API_AUTH_STRING: auth} if auth else {})):
            _require_prefect(url)
            try:
                yield
            finally:
                _await_records(embedded=not os.environ.get("PREFECT_API_URL"))


def prefect_server(workspace: Workspace, name: str, host: str, port: int, env: dict[str, str]) -> Server:
    application = ["--factory", "prefect.server.api.server:create_app", "--lifespan", "on"]
    arguments = ["uvicorn", *application, "--host", host, "--port", str(port), "--log-level", "warning"]
    logs = {"PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "WARNING", "PREFECT__SERVER_FINAL": "1"}
    workspace.prefect_home.mkdir(exist_ok=True)
    return Server(name, arguments, logs | env, workspace)


def _start_embedded(workspace: Workspace, stack: ExitStack) -> str:
    # Two first starts would race on Prefect's migrations.
    with workspace.lock("prefect"):
        port = free_port()
        url = f"http://{LOOPBACK}:{port}/api"
        env = {"PREFECT__SERVER_EPHEMERAL": "1"}
        server = stack.enter_context(prefect_server(workspace, "prefect-embedded", LOOPBACK, port, env))
        # This imports MLflow and may migrate its database, while the server starts on another core.
        _reconcile(workspace)
        server.wait_until(lambda: answers(f"{url}/health"))
    return url


def _reconcile(workspace: Workspace) -> None:
    from mlflow.exceptions import MlflowException

    from segtrial.tracking.live import reconcile
    from segtrial.tracking.store import Store

    try:
        store = Store.open(workspace)
        store.client.search_experiments(max_results=1)
    except MlflowException as error:
        uri = os.environ.get("MLFLOW_TRACKING_URI", str(workspace.database))
        raise InputError(
            without_passwords(
                f"MLflow at {uri} cannot be used ({error.message[:200]}). Start it, check MLFLOW_TRACKING_USERNAME "
                "and MLFLOW_TRACKING_PASSWORD, or unset MLFLOW_TRACKING_URI."
            )
        ) from None
    reconcile(store)


def _require_prefect(url: str) -> None:
    from prefect import get_client

    try:
        with get_client(sync_client=True) as client:
            client.read_flows(limit=1)
    except (httpx.HTTPError, RuntimeError) as error:
        raise InputError(
            without_passwords(
                f"Prefect at {url} cannot be used ({str(error)[:200]}). Start it, check PREFECT_API_AUTH_STRING, "
                "or unset PREFECT_API_URL."
            )
        ) from None


def _await_records(embedded: bool) -> None:
    """Task runs reach the server as events, and it records them a moment later. Stopping it sooner loses them."""
    from prefect import get_client
    from prefect.client.schemas.sorting import TaskRunSort
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    EventsWorker.drain_all()
    APILogWorker.drain_all()
    deadline, before = time.monotonic() + _RECORDING_SECONDS, None
    with get_client(sync_client=True) as client:
        while embedded and time.monotonic() < deadline:
            latest = client.read_task_runs(sort=TaskRunSort.EXPECTED_START_TIME_DESC, limit=20)
            states = [(run.id, run.state_name) for run in latest]
            if states == before:
                break
            before = states
            time.sleep(0.5)
