"""Registered models, and models by URI."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mlflow.artifacts import download_artifacts
from mlflow.exceptions import MlflowException

from segtrial.errors import InputError
from segtrial.text import without_passwords
from segtrial.tracking.store import Store, is_missing, is_taken
from segtrial.workspace import Workspace

MLFLOW_SCHEMES = ("models:/", "runs:/")


def register_model(store: Store, name: str, run_id: str) -> None:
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


@contextmanager
def model_folder(model: str, workspace: Workspace) -> Iterator[Path]:
    """MODEL as a folder: itself, or a temporary copy of what an MLflow URI names."""
    if not model.startswith(MLFLOW_SCHEMES):
        yield Path(model).expanduser()
        return
    store = Store.open(workspace)
    with tempfile.TemporaryDirectory() as folder:
        try:
            local = download_artifacts(model, dst_path=folder, tracking_uri=store.uri, registry_uri=store.uri)
        except MlflowException as error:
            if not is_missing(error) and error.error_code != "INVALID_PARAMETER_VALUE" and "URI" not in error.message:
                raise
            raise InputError(
                f"{model} is not a model in {without_passwords(store.uri)} ({error.message}). Check --workspace, "
                "and give models:/NAME/VERSION, models:/NAME@ALIAS or an exported folder."
            ) from error
        yield Path(local)
