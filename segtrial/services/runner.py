"""Serve the deployments. Each run gets a process of its own, so that this one's memory does not grow."""

import asyncio
import logging
import os
import sys
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from http import HTTPStatus
from pathlib import Path
from typing import Any
from uuid import UUID

import httpx
from prefect import get_client
from prefect._internal import _observation_delivery
from prefect.client.orchestration import PrefectClient
from prefect.client.schemas.responses import DeploymentResponse
from prefect.deployments.runner import RunnerDeployment
from prefect.runner import Runner, _scheduled_run_poller
from prefect.states import Cancelled
from prefect.utilities.services import critical_service_loop

from segtrial.orchestration.flow_states import prefect_answers, reconcile_flows
from segtrial.plugins.loading import load_served
from segtrial.services.deployments import (
    SCHEDULED_TAG,
    claim,
    is_own_schedule,
    make_deployments,
    owner_tag,
    with_users_schedules,
)
from segtrial.services.environment import OWN_SERVER
from segtrial.services.schedules import load_service
from segtrial.storage.workspace import Workspace
from segtrial.system.processes import in_own_process

logger = logging.getLogger(__name__)
_POLL_SECONDS, _TIDY_SECONDS = 2, 15


async def serve(ready: Path, file: Path | None) -> None:
    """Create `ready` once the deployments exist, then serve them until SIGTERM."""
    workspace, sole = Workspace.open(), bool(os.environ.get(OWN_SERVER))
    # The flows and the plug-ins import TensorFlow, so another process loads them and this long-lived one stays small.
    concurrent_runs, deployments = in_own_process(_read_service, file)
    while not prefect_answers():
        await asyncio.sleep(_POLL_SECONDS)
    reconcile_flows(workspace)
    runner = Runner("segtrial", query_seconds=_POLL_SECONDS, prefetch_seconds=0, limit=concurrent_runs)
    async with get_client() as client:
        tag, known = owner_tag(workspace), await _all_deployments(client)
        own = [with_users_schedules(claim(deployment, tag, known, sole), known) for deployment in deployments]
        served = [await _add(runner, deployment) for deployment in own]
        for deployment in known:
            if is_own_schedule(deployment, tag, sole) and deployment.id not in served:
                await client.delete_deployment(deployment.id)
        await cancel_overdue(client, served, keep_last=False)
        ready.touch()
        tidying = asyncio.create_task(_keep_tidy(client, served, workspace))
        try:
            await runner.start()
        finally:
            tidying.cancel()


async def _add(runner: Runner, deployment: RunnerDeployment) -> UUID:
    try:
        return await runner.aadd_deployment(deployment)
    except httpx.HTTPStatusError as error:
        if error.response.status_code != HTTPStatus.CONFLICT or SCHEDULED_TAG in deployment.tags:
            raise
    # They can be corrected only while `up` runs. The schedules stay, and their runs fail for want of parameters.
    logger.warning("The default parameters of '%s' no longer fit its form. Give them again.", deployment.name)
    return await runner.aadd_deployment(deployment.model_copy(update={"parameters": {}}))


async def cancel_overdue(client: PrefectClient, deployments: Sequence[UUID], keep_last: bool) -> None:
    """Cancel the runs that schedules made and whose time has passed. With `keep_last`, each schedule keeps one."""
    waiting = await client.get_scheduled_flow_runs_for_deployments(list(deployments), datetime.now(UTC))
    by_schedule = defaultdict(list)
    for run in (run for run in waiting if run.auto_scheduled):
        by_schedule[run.deployment_id, run.created_by and run.created_by.id].append(run)
    for due in by_schedule.values():
        due.sort(key=lambda run: run.expected_start_time or datetime.now(UTC))
        reason = "A later run of this schedule is due." if keep_last else "It was due while `segtrial up` was stopped."
        for run in due[:-1] if keep_last else due:
            await client.set_flow_run_state(run.id, Cancelled(message=reason))


async def _keep_tidy(client: PrefectClient, deployments: Sequence[UUID], workspace: Workspace) -> None:
    while True:
        await asyncio.sleep(_TIDY_SECONDS)
        with suppress(httpx.HTTPError):
            await asyncio.to_thread(reconcile_flows, workspace)
            await cancel_overdue(client, deployments, keep_last=True)


async def _all_deployments(client: PrefectClient) -> list[DeploymentResponse]:
    known: list[DeploymentResponse] = []
    while page := await client.read_deployments(offset=len(known)):
        known += page
    return known


def _read_service(file: Path | None) -> tuple[int, list[RunnerDeployment]]:
    load_served()
    service = load_service(file)
    return service.concurrent_runs, make_deployments(service)


async def _poll_through_outages(workload: Callable[[], Awaitable], *arguments: Any, **options: Any) -> None:
    """Poll as Prefect's own loop does, but outlast an outage of the server.

    That loop gives up after three failed polls, and Prefect's runner then kills the trainings.
    """

    async def poll() -> None:
        try:
            await workload()
        except httpx.HTTPError as error:
            if isinstance(error, httpx.HTTPStatusError) and not error.response.is_server_error:
                raise
            logger.warning("Prefect does not answer (%s). Runs go on, and new ones wait.", type(error).__name__)

    await critical_service_loop(poll, *arguments, **options)


if __name__ == "__main__":
    # Prefect has no setting for this. The modules are those of the pinned minor version.
    for module in (_scheduled_run_poller, _observation_delivery):
        vars(module)["critical_service_loop"] = _poll_through_outages
    asyncio.run(serve(Path(sys.argv[1]), Path(sys.argv[2]) if sys.argv[2:] else None))
