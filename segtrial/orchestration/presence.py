"""Which flow runs are at work in a workspace. Each holds a lock, which the system frees if it dies."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from uuid import UUID

from prefect import get_client
from prefect.exceptions import ObjectNotFound
from prefect.runtime import flow_run
from prefect.states import Crashed

from segtrial.workspace import Workspace

_UUID = "-".join("[0-9a-f]" * digits for digits in (8, 4, 4, 4, 12))


@contextmanager
def flow_workspace() -> Iterator[Workspace]:
    """The workspace, marked as in use by the current flow run."""
    workspace = Workspace.open()
    with workspace.in_use(str(flow_run.id)):
        yield workspace


def reconcile_flows(workspace: Workspace) -> None:
    """Mark the flow runs of dead processes Crashed, which also frees their places in the queue."""
    for marker in workspace.flows.glob(_UUID):
        if workspace.is_locked(f"flow-{marker.name}"):
            continue
        with suppress(ObjectNotFound), get_client(sync_client=True) as client:
            state = client.read_flow_run(UUID(marker.name)).state
            if state and not state.is_final():
                client.set_flow_run_state(marker.name, Crashed(message="Its process died."), force=True)
        marker.unlink(missing_ok=True)
