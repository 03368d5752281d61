"""The process that serves the deployments. It starts a process for each run, so its own memory does not grow."""

import asyncio
import sys
from pathlib import Path

from prefect import get_client
from prefect.client.schemas.filters import DeploymentFilter, DeploymentFilterTags
from prefect.deployments.runner import RunnerDeployment
from prefect.runner import Runner

from segtrial.orchestration.presence import reconcile_flows
from segtrial.plugins.loading import load_served
from segtrial.processes import in_own_process
from segtrial.services.deployments import SCHEDULED_TAG, make_deployments
from segtrial.services.schedules import load_service
from segtrial.workspace import Workspace

_POLL_SECONDS = 2


async def serve(ready: Path, file: Path | None) -> None:
    """Create `ready` once the deployments exist, then serve them until SIGTERM."""
    # The flows and the plug-ins import TensorFlow, so another process loads them and this long-lived one stays small.
    concurrent_runs, deployments = in_own_process(_read_service, file)
    runner = Runner("segtrial", query_seconds=_POLL_SECONDS, prefetch_seconds=0, limit=concurrent_runs)
    served = [await runner.aadd_deployment(deployment) for deployment in deployments]
    scheduled = DeploymentFilter(tags=DeploymentFilterTags(all_=[SCHEDULED_TAG]))
    async with get_client() as client:
        known: list = []
        while page := await client.read_deployments(deployment_filter=scheduled, offset=len(known)):
            known += page
        for deployment in known:
            if deployment.id not in served:
                await client.delete_deployment(deployment.id)
    ready.touch()
    await runner.start()


def _read_service(file: Path | None) -> tuple[int, list[RunnerDeployment]]:
    load_served()
    service = load_service(file)
    return service.concurrent_runs, make_deployments(service)


if __name__ == "__main__":
    reconcile_flows(Workspace.open())
    asyncio.run(serve(Path(sys.argv[1]), Path(sys.argv[2]) if sys.argv[2:] else None))
