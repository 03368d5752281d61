"""Connect one command to Prefect and MLflow. Neither is imported before the workspace is known."""

import errno
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING

import httpx

from segtrial.errors import InputError
from segtrial.services.environment import service_variables, variables, workspace_variables
from segtrial.services.passwords import USER, new_password
from segtrial.services.process import LOOPBACK, answers, free_port
from segtrial.services.servers import Address, prefect_server
from segtrial.storage.workspace import Workspace
from segtrial.system.progress import show_messages
from segtrial.text import without_passwords

if TYPE_CHECKING:
    from segtrial.tracking.store import Store

DEFAULT_PREFECT_UI = "http://127.0.0.1:4200"
_RECORDING_SECONDS = 10
_LEAST_FREE_BYTES = 20 * 10**6


@contextmanager
def tracking_session(workspace: Workspace) -> Iterator[None]:
    """Set the environment for work that needs MLflow but not Prefect."""
    show_messages()
    with variables(workspace_variables(workspace) | service_variables(workspace)):
        yield


@contextmanager
def flow_session(workspace: Workspace) -> Iterator[None]:
    """Run flows on the Prefect server that the environment names, or on that of `segtrial up`.

    If there is neither, start a server that stops when the block ends.
    """
    if shutil.disk_usage(workspace.root).free < _LEAST_FREE_BYTES:
        # The servers' databases would fail first, and with pages of SQL.
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(workspace.root))
    with tracking_session(workspace), ExitStack() as stack:
        named = os.environ.get("PREFECT_API_URL")
        url = named or _start_embedded(workspace, stack)

        from segtrial.orchestration.flow_states import reconcile_flows
        from segtrial.tracking.live import reconcile

        reconcile(open_store(workspace))
        require_prefect(url)
        stack.enter_context(_prefect_settings(url))
        reconcile_flows(workspace)
        stack.callback(_await_records, embedded=not named)
        yield


def open_store(workspace: Workspace) -> "Store":
    """Open the MLflow store, and check that it answers."""
    from mlflow.exceptions import MlflowException

    from segtrial.tracking.store import Store, unusable

    try:
        store = Store.open(workspace)
        store.client.search_experiments(max_results=1)
    except MlflowException as error:
        raise unusable(os.environ.get("MLFLOW_TRACKING_URI", str(workspace.database)), error) from None
    return store


def require_prefect(url: str) -> None:
    from prefect import get_client

    try:
        with _prefect_settings(url), get_client(sync_client=True) as client:
            client.read_flows(limit=1)
    except (httpx.HTTPError, RuntimeError) as error:
        # Only Prefect Cloud has accounts.
        secret = "PREFECT_API_KEY" if "/accounts/" in url else "PREFECT_API_AUTH_STRING"
        raise InputError(
            f"Prefect at {without_passwords(url)} cannot be used ({without_passwords(str(error))[:200]}). "
            f"Start it, check {secret}, or unset PREFECT_API_URL."
        ) from None


def _prefect_settings(url: str) -> AbstractContextManager:
    """Point Prefect at `url`. It reads the environment only on import, which a notebook may have done long ago."""
    from prefect.settings import temporary_settings

    secret = os.environ.get("PREFECT_API_AUTH_STRING")
    return temporary_settings({"api.url": url, "api.auth_string": secret} if secret else {"api.url": url})


def _start_embedded(workspace: Workspace, stack: ExitStack) -> str:
    shared = {"SEGTRIAL_PREFECT_UI_URL": os.environ.get("SEGTRIAL_PREFECT_UI_URL", DEFAULT_PREFECT_UI)}
    shared["SEGTRIAL_PREFECT_EMBEDDED"] = "1"
    shared["PREFECT_API_AUTH_STRING"] = secret = f"{USER}:{new_password()}"
    stack.enter_context(variables(shared))
    # The lock keeps two commands from migrating Prefect's database at the same time.
    with workspace.lock("prefect"):
        address = Address(LOOPBACK, free_port())
        server = stack.enter_context(prefect_server(workspace, address, secret, embedded=True))
        # While the server starts on another core, migrate MLflow's database and import what the flows need.
        open_store(workspace)
        import segtrial.networks.runtime
        import segtrial.orchestration.runs  # noqa: F401

        server.wait_until(lambda: answers(f"{address.url}/api/health"))
    return f"{address.url}/api"


def _await_records(embedded: bool) -> None:
    """Wait until the server has recorded the task runs.

    They reach it as events and are recorded a moment later, so stopping the server too soon would lose them.
    """
    from prefect import get_client
    from prefect.client.schemas.sorting import TaskRunSort
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    EventsWorker.drain_all()
    APILogWorker.drain_all()
    deadline, before = time.monotonic() + _RECORDING_SECONDS, None
    with suppress(httpx.HTTPError), get_client(sync_client=True) as client:
        while embedded and time.monotonic() < deadline:
            latest = client.read_task_runs(sort=TaskRunSort.EXPECTED_START_TIME_DESC, limit=20)
            states = [(run.id, run.state_name) for run in latest]
            if states == before:
                break
            before = states
            time.sleep(0.5)
