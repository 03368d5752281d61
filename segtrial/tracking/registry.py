"""Add versions to MLflow's model registry, and find a model from its URI."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mlflow.artifacts import download_artifacts
from mlflow.entities import LoggedModel, LoggedModelInput, LoggedModelOutput, Run
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from segtrial.errors import FileError, InputError
from segtrial.settings import Settings
from segtrial.storage.workspace import Workspace
from segtrial.text import first_few, is_model_uri, markdown_text, without_passwords
from segtrial.tracking.store import EXTRA_REMEDY, Store, is_missing, is_taken, unusable

_MODELS_URI = r"models:/([^/@]+)(?:@([^/]+)|/(\d+|latest))/?"


def model_name(settings: Settings, data: Path) -> str:
    """The name under which a run's model is logged."""
    data = data.parent if data.name.lower() == "dataset.json" else data
    return settings.name or re.sub(r"[^\w-]", "-", data.name if data.is_dir() else data.stem)


def short_name(model: str) -> str:
    """Shorten a model for use in a run's name: 'pancreas/3' for a version, and the last part of a path."""
    return model.removeprefix("models:/") if is_model_uri(model) else Path(model).name


class MissingModel(InputError):
    """A URI names nothing that the store holds."""


def add_version(store: Store, name: str, run_id: str) -> None:
    """Make the run's model a version of `name`, unless it is one already."""
    try:
        store.client.create_registered_model(name)
    except MlflowException as error:
        if not is_taken(error):
            raise
    if find_version(store, name, run_id) is None:
        run = store.client.get_run(run_id)
        facts = model_facts(run)
        description = markdown_text(", ".join(f"{key} {value}" for key, value in facts.items()))
        store.client.create_model_version(
            name, f"{run.info.artifact_uri}/model", run_id, facts, description=description
        )


def add_output(store: Store, name: str, run_id: str, folder: Path) -> None:
    """Make an MLflow model folder the run's logged model, which fills MLflow's Models column and page."""
    client = store.client
    if live_logged_models(store, run := client.get_run(run_id)):
        return
    # MLflow allows fewer characters here than in the registry.
    model = client.create_logged_model(
        run.info.experiment_id,
        re.sub(r"[^\w -]", "_", name),
        run_id,
        params=model_facts(run),
        model_type="registration" if run.data.params.get("method") == "registration" else "segmentation",
    )
    client.log_model_artifacts(model.model_id, str(folder))
    client.finalize_logged_model(model.model_id, "READY")
    client.log_outputs(run_id, [LoggedModelOutput(model.model_id, 0)])


def add_input(store: Store, run_id: str, uri: str) -> None:
    """Show in MLflow's Models column which model a run scored, if that came from a run of this store."""
    with suppress(MlflowException):
        if parts := re.fullmatch(_MODELS_URI, uri):
            source = store.client.get_model_version(parts[1], _version(store, *parts.groups())).run_id
            models = live_logged_models(store, store.client.get_run(source)) if source else []
            store.client.log_inputs(run_id, models=[LoggedModelInput(model.model_id) for model in models])


def live_logged_models(store: Store, run: Run) -> list[LoggedModel]:
    """Those of the run's logged models that were not deleted."""
    found = []
    for each in run.outputs.model_outputs if run.outputs else ():
        try:
            found.append(store.client.get_logged_model(each.model_id))
        except MlflowException as error:
            if not is_missing(error):
                raise
    return found


def model_facts(run: Run) -> dict[str, str]:
    """The facts of a run that its model's version is tagged with. A run without held-out cases has no Dice."""
    params, dice = run.data.params, run.data.metrics.get("dice")
    facts = {
        "method": params.get("method"),
        "dice": None if dice is None else f"{dice:.4f}",
        "data": Path(run.data.tags.get("data.path", "")).name,
        "labelled": int(params.get("cases.labelled", 0)) + int(params.get("cases.tuning", 0)),
        "fold": params.get("fold"),
        "seed": params.get("seed"),
    }
    return {key: str(value) for key, value in facts.items() if value}


def find_version(store: Store, name: str, run_id: str) -> str | None:
    # Only the run id goes into the filter, since a name may hold quotes.
    versions = store.client.search_model_versions(f"run_id = '{run_id}'")
    return next((str(version.version) for version in versions if version.name == name), None)


def find_model_version(store: Store, uri: str) -> ModelVersion:
    if not (parts := re.fullmatch(_MODELS_URI, uri)):
        raise InputError(f"{uri} names no version in the registry. Give models:/NAME/VERSION, or a run's id.")
    try:
        return store.client.get_model_version(parts[1], _version(store, *parts.groups()))
    except MlflowException as error:
        if not is_missing(error):
            raise
        raise _missing(store, uri) from error


def _missing(store: Store, uri: str) -> MissingModel:
    """Say that a URI names nothing, and what there is instead."""
    start = f"{uri} is not a model in {without_passwords(store.uri)}."
    name, alias = parts.groups() if (parts := re.match(r"models:/([^/@]+)(?:@([^/]+))?", uri)) else ("", None)
    # The name is not put into a filter, since it may hold quotes.
    versions = sorted(int(each.version) for each in store.client.search_model_versions() if each.name == name)
    if not versions:
        return MissingModel(
            f"{start} Check --workspace, and give models:/NAME/VERSION, models:/NAME@ALIAS or an exported folder. "
            "`segtrial models` lists what there is."
        )
    how = "A model becomes the champion by passing the gate of `segtrial retrain`, or by that alias in MLflow. "
    return MissingModel(
        f"{start} {how if alias == 'champion' else ''}'{name}' has the version(s) "
        f"{first_few([*map(str, reversed(versions))], 10)}, so you can give models:/{name}/{versions[-1]}."
    )


def locate_model(store: Store, uri: str) -> str:
    """The location of a model's files. MLflow's own look-up would ask its global store, not this one."""
    if run := re.fullmatch(r"runs:/(\w+)/(.+)", uri):
        return f"{store.client.get_run(run[1]).info.artifact_uri}/{run[2]}"
    if logged := re.fullmatch(r"models:/(m-[0-9a-f]{32})", uri):
        return store.client.get_logged_model(logged[1]).artifact_location
    if not (parts := re.fullmatch(_MODELS_URI, uri)):
        raise MlflowException.invalid_parameter_value("it has no version or alias")
    return store.client.get_model_version_download_uri(parts[1], _version(store, *parts.groups()))


def pinned(store: Store, model: str) -> str:
    """Replace an alias with the version that it names now, so that a promotion cannot change the model during a run."""
    with suppress(MlflowException):  # Loading the model explains what is wrong with it.
        if parts := re.fullmatch(_MODELS_URI, model):
            return f"models:/{parts[1]}/{_version(store, *parts.groups())}"
    return model


def _version(store: Store, name: str, alias: str | None, version: object) -> str:
    if alias:
        version = store.client.get_model_version_by_alias(name, alias).version
    elif version == "latest":
        versions = store.client.get_registered_model(name).latest_versions
        version = max((int(found.version) for found in versions), default=1)
    return str(version)


@contextmanager
def model_folder(model: str, workspace: Workspace) -> Iterator[Path]:
    """Yield the model's local path. A model that is given as an MLflow URI is first copied to a temporary folder."""
    if not is_model_uri(model):
        yield Path(model).expanduser()
        return
    store = Store.open(workspace)
    with tempfile.TemporaryDirectory() as folder:
        try:
            local = download_artifacts(locate_model(store, model), dst_path=folder, tracking_uri=store.uri)
        except MlflowException as error:
            if not is_missing(error):
                raise unusable(store.uri, error) from None
            raise _missing(store, model) from error
        except ImportError as error:
            raise InputError(f"{model} cannot be fetched ({error}). {EXTRA_REMEDY}") from error
        try:
            yield Path(local)
        except FileError as error:
            # The copy's path would mean nothing to the user.
            if Path(error.file).is_relative_to(folder):
                raise FileError(model, error.message) from error
            raise
