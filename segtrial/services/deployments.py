"""The deployments that the Prefect UI offers, and one more for each scheduled model.

Several workspaces may share a Prefect server, so each deployment is tagged with the workspace that owns it.
"""

import re
import uuid
from collections.abc import Sequence
from datetime import timedelta

from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.responses import DeploymentResponse
from prefect.deployments.runner import RunnerDeployment
from prefect.schedules import Cron, Interval
from prefect.types.entrypoint import EntrypointType
from prefect.utilities.callables import ParameterSchema

from segtrial.plugins.catalogue import load_installed
from segtrial.services.schedules import ScheduledModel, Service
from segtrial.storage.records import Stored, digest
from segtrial.storage.workspace import Workspace

SCHEDULED_TAG = "segtrial-schedule"
_OWNER = "segtrial-workspace:"
_FROM_FILE = "from-the-settings-file"
_NAMES_ITS_SCHEDULE = "2"
"""The deployments' version. Those of segtrial 0.2.0 have another, and their file's schedule has no slug."""
_USUAL_FIELDS = {
    "Settings": ("method", "minutes", "steps", "labelled", "fold", "seed", "name", "experiment"),
    "Comparison": ("methods", "labelled", "seeds"),
}


def make_deployments(service: Service) -> list[RunnerDeployment]:
    # Load the installed plug-ins before the flows are defined, so that the flows' forms offer them.
    load_installed()

    # The flows are imported here because they import TensorFlow. The runner imports this module and must stay small.
    from segtrial.flows import registration
    from segtrial.flows.compare import compare_flow
    from segtrial.flows.crossval import crossval_flow
    from segtrial.flows.predict import predict_flow
    from segtrial.flows.retrain import retrain_flow
    from segtrial.flows.train import train_flow
    from segtrial.flows.tune import tune_flow
    from segtrial.flows.validate import validate_flow

    def deployment(flow: object, name: str, **options: object) -> RunnerDeployment:
        made = RunnerDeployment.from_flow(flow, name, entrypoint_type=EntrypointType.MODULE_PATH, **options)  # type: ignore[arg-type]
        arrange_form(made._parameter_openapi_schema, str(made.flow_name))
        return made.model_copy(
            update={"description": (made.description or "").split("\n")[0], "version": _NAMES_ITS_SCHEDULE}
        )

    flows = (
        train_flow,
        compare_flow,
        crossval_flow,
        validate_flow,
        tune_flow,
        predict_flow,
        retrain_flow,
        registration.registration_train_flow,
        registration.registration_validate_flow,
        registration.registration_apply_flow,
    )
    return [
        *(deployment(flow, flow.name) for flow in flows),
        *(deployment(retrain_flow, deployment_name(model), **_scheduled(model)) for model in service.models),
    ]


def arrange_form(schema: ParameterSchema, flow_name: str) -> None:
    """Put the usual fields first, and leave out those that do not apply. The UI sorts by `position`."""
    # The UI submits the default whole, and the server refuses a setting that the form does not list.
    default = schema.properties.get("settings", {}).get("default") or {}
    default.pop("plugins", None)
    if flow_name == "crossval":
        del schema.definitions["Settings"]["properties"]["fold"], default["fold"]
    if flow_name == "compare":
        schema.properties["compare"]["position"], schema.properties["settings"]["position"] = 1, 2
        del schema.definitions["Settings"]["properties"]["method"], default["method"]
    if flow_name == "registration-train":
        _registration_only(schema, default)
    for name, usual in _USUAL_FIELDS.items():
        fields = schema.definitions.get(name, {}).get("properties", {})
        for position, field in enumerate(dict.fromkeys([*usual, *fields])):
            if field in fields:
                fields[field]["position"] = position


def _registration_only(schema: ParameterSchema, default: dict) -> None:
    from segtrial.registration.training import SETTINGS_USED

    schema.properties["registration"]["position"], schema.properties["settings"]["position"] = 1, 2
    for settings in (schema.definitions["Settings"]["properties"], default):
        for name in settings.keys() - set(SETTINGS_USED):
            del settings[name]
    fields = schema.definitions["Settings"]["properties"]
    for network in (schema.definitions["Network"]["properties"], fields["network"]["default"], default["network"]):
        del network["name"], network["weights"]


def deployment_name(model: ScheduledModel) -> str:
    return "retrain " + re.sub(r"[&<>]", "-", model.name)


def _scheduled(model: ScheduledModel) -> dict[str, object]:
    settings = model.settings.training().model_copy(update={"name": model.name})
    interval = timedelta(seconds=model.every_seconds or 0)
    return {
        "schedule": Cron(model.cron, timezone=model.timezone, slug=_FROM_FILE)
        if model.cron
        else Interval(interval, timezone=model.timezone, slug=_FROM_FILE),
        "parameters": {
            "data": str(model.data),
            "settings": settings.model_dump(mode="json", exclude={"plugins"}),
            "retrain": model.settings.retrain.model_dump(mode="json"),
        },
        # No concurrency limit: Prefect loses count of one in an outage. The model's own lock prevents overlap.
        "tags": [SCHEDULED_TAG],
    }


class ServiceId(Stored):
    """A workspace's random id. Paths may be the same on two machines, and a container's host name changes."""

    VERSION = 1

    value: str


def owner_tag(workspace: Workspace) -> str:
    """The tag of a workspace's deployments. It includes the path, so that a copy of the workspace is another owner."""
    if not (path := workspace.root / "service.json").exists():
        ServiceId(value=uuid.uuid4().hex).write(path)
    name = re.sub(r"[^\w-]", "-", workspace.root.name)
    return f"{_OWNER}{name}-{digest(ServiceId.read(path).value, workspace.root)[:6]}"


def claim(deployment: RunnerDeployment, tag: str, known: Sequence[DeploymentResponse], sole: bool) -> RunnerDeployment:
    """Tag the deployment with its owner, and lengthen its name if another workspace's deployment has that name."""
    name, longer = deployment.name, f"{deployment.name} ({tag.removeprefix(_OWNER)})"
    others = [each.name for each in known if tag not in each.tags and any(t.startswith(_OWNER) for t in each.tags)]
    if not sole and (name in others or any(each.name == longer for each in known)):
        name = longer
    return deployment.model_copy(update={"name": name, "tags": [*deployment.tags, tag]})


def with_users_schedules(deployment: RunnerDeployment, known: Sequence[DeploymentResponse]) -> RunnerDeployment:
    """Keep the schedules that people added in Prefect's page, and the default parameters that those run with."""
    earlier = next(
        (each for each in known if each.name == deployment.name and each.entrypoint == deployment.entrypoint), None
    )
    if earlier is None:
        return deployment
    added = sorted((each for each in earlier.schedules if each.slug != _FROM_FILE), key=lambda each: str(each.created))
    if SCHEDULED_TAG in earlier.tags and earlier.version != _NAMES_ITS_SCHEDULE:
        added = added[1:]
    kept = [
        DeploymentScheduleCreate(schedule=each.schedule, active=each.active, parameters=each.parameters, slug=each.slug)
        for each in added
    ]
    parameters = deployment.parameters or (earlier.parameters if kept else {})
    return deployment.model_copy(update={"schedules": [*(deployment.schedules or ()), *kept], "parameters": parameters})


def is_own_schedule(deployment: DeploymentResponse, tag: str, sole: bool) -> bool:
    """Whether this workspace made the schedule. `sole` says that no other workspace uses the server."""
    return SCHEDULED_TAG in deployment.tags and (sole or tag in deployment.tags)
