"""Which of a Prefect server's deployments belong to a workspace, when several workspaces share the server."""

import re
import uuid
from collections.abc import Sequence

from prefect.client.schemas.responses import DeploymentResponse
from prefect.deployments.runner import RunnerDeployment

from segtrial.services.deployments import SCHEDULED_TAG
from segtrial.storage.records import Stored, digest
from segtrial.storage.workspace import Workspace

_OWNER = "segtrial-workspace:"


class ServiceId(Stored):
    """Random, since workspaces on two machines may have the same path, and a container's host name changes."""

    VERSION = 1

    value: str


def owner_tag(workspace: Workspace) -> str:
    """It covers the path too, so that a copy of the workspace is another owner."""
    if not (path := workspace.root / "service.json").exists():
        ServiceId(value=uuid.uuid4().hex).write(path)
    name = re.sub(r"[^\w-]", "-", workspace.root.name)
    return f"{_OWNER}{name}-{digest(ServiceId.read(path).value, workspace.root)[:6]}"


def claim(deployment: RunnerDeployment, tag: str, known: Sequence[DeploymentResponse], sole: bool) -> RunnerDeployment:
    """The deployment with its owner. If another workspace has its name, it gets a longer one."""
    name, longer = deployment.name, f"{deployment.name} ({tag.removeprefix(_OWNER)})"
    others = [each.name for each in known if tag not in each.tags and any(t.startswith(_OWNER) for t in each.tags)]
    if not sole and (name in others or any(each.name == longer for each in known)):
        name = longer
    return deployment.model_copy(update={"name": name, "tags": [*deployment.tags, tag]})


def is_own_schedule(deployment: DeploymentResponse, tag: str, sole: bool) -> bool:
    """`sole` says that no other workspace uses the server, so that all of its schedules are this one's."""
    return SCHEDULED_TAG in deployment.tags and (sole or tag in deployment.tags)
