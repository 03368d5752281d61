"""Registered models, and models by URI."""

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

_REGISTERED = r"models:/([^/@]+)(?:@([^/]+)|/(\d+|latest))/?"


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
    """Where the files of a model URI lie. MLflow's own look-up would ask its global store, not this one."""
    if run := re.fullmatch(r"runs:/(\w+)/(.+)", uri):
        return f"{store.client.get_run(run[1]).info.artifact_uri}/{run[2]}"
    if not (registered := re.fullmatch(_REGISTERED, uri)):
        raise MlflowException.invalid_parameter_value("it has no version or alias")
    return store.client.get_model_version_download_uri(registered[1], _version(store, *registered.groups()))


def pinned(store: Store, model: str) -> str:
    """An alias as the version that it names now, so that a promotion cannot change the model in mid-run."""
    with suppress(MlflowException):  # Loading the model explains what is wrong with it.
        if registered := re.fullmatch(_REGISTERED, model):
            return f"models:/{registered[1]}/{_version(store, *registered.groups())}"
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
    """MODEL as a folder: itself, or a temporary copy of what an MLflow URI names."""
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
