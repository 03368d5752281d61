"""Keep the states of Prefect's flow runs right, even if a process dies or the server is down.

Each flow run at work in a workspace holds a lock, which the system frees if it dies.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter, TaskRunFilter
from prefect.exceptions import ObjectNotFound
from prefect.runtime import flow_run
from prefect.settings import Settings as PrefectSettings
from prefect.settings import get_current_settings, temporary_settings
from prefect.settings.models.api import APISettings
from prefect.states import Completed, Crashed, State

from segtrial.storage.workspace import Workspace
from segtrial.text import without_credentials

_UUID = "-".join("[0-9a-f]" * digits for digits in (8, 4, 4, 4, 12))
_COMPLETED, _FAILED = ".completed", ".failed"


@contextmanager
def flow_workspace() -> Iterator[Workspace]:
    """The workspace, marked as in use by the current flow run."""
    workspace = Workspace.open()
    completed = False
    with workspace.in_use(str(flow_run.id)) as marker:
        try:
            yield workspace
            completed = True
        finally:
            if not prefect_answers():
                # Prefect cannot be told how the run ended, so `reconcile_flows` tells it later.
                marker.with_suffix(_COMPLETED if completed else _FAILED).touch()


def reconcile_flows(workspace: Workspace) -> None:
    """End the flow runs that could not end themselves: those of dead processes, and those that ended in an outage."""
    for marker in workspace.flows.glob(f"{_UUID}*"):
        if workspace.is_locked(f"flow-{marker.stem}"):
            continue
        ending: State = Crashed(message="Its process died.")
        if marker.suffix == _COMPLETED:
            ending = Completed(message="It finished while Prefect was unreachable. MLflow has its result.")
        elif marker.suffix == _FAILED:
            ending = Crashed(message="It was stopped, or it failed, while Prefect was unreachable.")
        with suppress(ObjectNotFound), get_client(sync_client=True) as client:
            state = client.read_flow_run(UUID(marker.stem)).state
            if state and not state.is_final():
                client.set_flow_run_state(marker.stem, ending, force=True)
                mark_tasks_crashed(marker.stem)
        marker.unlink(missing_ok=True)


def mark_tasks_crashed(flow_run_id: str, name_ending: str = "") -> None:
    """Mark Crashed those of a flow run's tasks that a dead process left Running."""
    running = TaskRunFilter.model_validate({"state": {"type": {"any_": ["RUNNING", "PENDING"]}}})
    of_flow = FlowRunFilter.model_validate({"id": {"any_": [flow_run_id]}})
    with suppress(httpx.HTTPError), get_client(sync_client=True) as client:
        for task_run in client.read_task_runs(flow_run_filter=of_flow, task_run_filter=running):
            if task_run.name.endswith(name_ending):
                client.set_task_run_state(task_run.id, Crashed(message="Its process died."), force=True)


def prefect_answers() -> bool:
    """Whether Prefect's server is up. A new client asks, since the flow's own would retry for a minute."""
    with temporary_settings({"client.max_retries": 0}), get_client(sync_client=True) as client:
        return client.api_healthcheck() is None


def prefect_ui() -> str:
    """The address under which the UI's pages lie."""
    if own := os.environ.get("SEGTRIAL_PREFECT_UI_URL"):
        # On segtrial's own servers, a link without /v2 opens the old UI and its notice of removal.
        return f"{without_credentials(own)}/v2"
    return without_credentials(ui_of(get_current_settings().api.url or ""))


@cache
def ui_of(api_url: str) -> str:
    """Derive the UI's address from the API's, which Prefect does only on import. On Prefect Cloud the two differ."""
    return PrefectSettings(api=APISettings(url=api_url)).ui_url or ""
