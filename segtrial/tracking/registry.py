"""Add versions to MLflow's model registry, and find a model from its URI."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mlflow.artifacts import download_artifacts
from mlflow.exceptions import MlflowException

from segtrial.config import Settings
from segtrial.errors import InputError
from segtrial.text import is_model_uri, without_passwords
from segtrial.tracking.store import Store, is_missing, is_taken, unusable
from segtrial.workspace import Workspace

_MODELS_URI = r"models:/([^/@]+)(?:@([^/]+)|/(\d+|latest))/?"


def model_name(settings: Settings, data: Path) -> str:
    """The name under which a run's model is logged."""
    data = data.parent if data.name.lower() == "dataset.json" else data
    return settings.name or re.sub(r"[^\w-]", "-", data.name if data.is_dir() else data.stem)


def add_version(store: Store, name: str, run_id: str) -> None:
    """Make the run's model a version of `name`, unless it is one already."""
    try:
        store.client.create_registered_model(name)
    except MlflowException as error:
        if not is_taken(error):
            raise
    if find_version(store, name, run_id) is None:
        source = f"{store.client.get_run(run_id).info.artifact_uri}/model"
        store.client.create_model_version(name, source, run_id)


def find_version(store: Store, name: str, run_id: str) -> str | None:
    # Only the run id goes into the filter, since a name may hold quotes.
    versions = store.client.search_model_versions(f"run_id = '{run_id}'")
    return next((str(version.version) for version in versions if version.name == name), None)


def locate_model(store: Store, uri: str) -> str:
    """The location of a model's files. MLflow's own look-up would ask its global store, not this one."""
    if run := re.fullmatch(r"runs:/(\w+)/(.+)", uri):
        return f"{store.client.get_run(run[1]).info.artifact_uri}/{run[2]}"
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
            raise InputError(
                f"{model} is not a model in {without_passwords(store.uri)} ({error.message}). Check --workspace, "
                "and give models:/NAME/VERSION, models:/NAME@ALIAS or an exported folder."
            ) from error
        yield Path(local)
