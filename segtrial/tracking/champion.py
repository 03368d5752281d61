"""The `champion` alias of a model in the registry. Each promoted version remembers the one that it replaced."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from filelock import Timeout
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from segtrial.errors import FileError, InputError
from segtrial.models.saved import SavedModel
from segtrial.retraining.history import History
from segtrial.retraining.results import Champion, Evidence
from segtrial.storage.records import digest
from segtrial.storage.workspace import Workspace
from segtrial.tracking.registry import MissingModel, model_folder
from segtrial.tracking.store import Store, is_missing

ALIAS = "champion"
ROLLED_BACK = "segtrial.rolled_back"
_PREVIOUS = "segtrial.previous_champion"
_PROBE_SECONDS = 0.2
"""`is_being_retrained` holds a free lock for a moment, which must not be taken for work."""


class BeingRetrained(InputError):
    """Another retraining or rollback of the model is at work."""


def current_champion(store: Store, name: str) -> Champion:
    if found := find_champion(store, name):
        return Champion(champion_uri=f"models:/{name}@{ALIAS}", champion_version=str(found.version))
    return Champion(champion_uri=None, champion_version=None)


def find_champion(store: Store, name: str) -> ModelVersion | None:
    try:
        return store.client.get_model_version_by_alias(name, ALIAS)
    except MlflowException as error:
        if is_missing(error):
            return None
        raise


@contextmanager
def sole_access(workspace: Workspace, name: str) -> Iterator[None]:
    """Keep retrainings and rollbacks of one model from overlapping."""
    try:
        held = workspace.lock(_lock_name(name)).acquire(timeout=_PROBE_SECONDS)
    except Timeout:
        raise BeingRetrained(f"'{name}' is being retrained in {workspace.root}. Wait for that, or cancel it.") from None
    with held:
        yield


def is_being_retrained(workspace: Workspace, name: str) -> bool:
    return workspace.is_locked(_lock_name(name))


def _lock_name(name: str) -> str:
    return f"model-{digest(name)}"


def promote(store: Store, name: str, version: str) -> None:
    if (current := find_champion(store, name)) and str(current.version) != version:
        store.client.set_model_version_tag(name, version, _PREVIOUS, str(current.version))
    store.client.set_registered_model_alias(name, ALIAS, version)


def earlier_champions(store: Store, name: str) -> list[str]:
    """The versions that rollbacks could go back to, latest first."""
    version, found = find_champion(store, name), list[str]()
    while version and (previous := version.tags.get(_PREVIOUS)) and previous not in found:
        found.append(previous)
        try:
            version = store.client.get_model_version(name, previous)
        except MlflowException as error:
            if not is_missing(error):
                raise
            break
    return found


def read_version(store: Store, name: str, version: object) -> SavedModel:
    with model_folder(f"models:/{name}/{version}", store.workspace) as folder:
        return SavedModel.read(folder)


def rolled_back(store: Store, name: str) -> set[str]:
    """Return the content hashes of the models that were rolled back, here or from another workspace."""
    history = History(store.workspace, name)
    for version in store.client.search_model_versions(f"tags.`{ROLLED_BACK}` = 'true'"):
        # A version whose files are gone cannot be compared with any other.
        with suppress(FileError, MissingModel):
            if version.name == name:
                history.add_rolled_back([read_version(store, name, version.version).content()])
    return history.rolled_back()


def apply_decision(store: Store, name: str, run_id: str, evidence: Evidence, judged_against: str | None) -> Evidence:
    """Record the evidence and apply its decision. `judged_against` is the version that was the champion then."""
    version, objection = evidence.version, None
    if read_version(store, name, version).content() in rolled_back(store, name):
        objection = f"These data and settings give a model that was rolled back, now version {version}."
    elif current_champion(store, name).champion_version != judged_against:
        objection = "The champion was changed in MLflow during this retraining. The next one compares with it."
    if objection:
        evidence = evidence.model_copy(update={"decision": "rejected", "reason": objection})
    # The evidence is recorded before the promotion, so that every champion has it.
    store.client.log_text(run_id, evidence.model_dump_json(indent=1), "gate.json")
    for key in ("decision", "reason", "left_out", "challenger_dice", "champion_dice"):
        value = getattr(evidence, key)
        store.client.set_model_version_tag(
            name, version, f"segtrial.{key}", value if isinstance(value, str) else json.dumps(value)
        )
    if evidence.decision == "promoted":
        promote(store, name, version)
    return evidence


def roll_back(store: Store, name: str) -> Champion:
    """Restore the previous champion. The model that is rolled back is never promoted or restored again."""
    with sole_access(store.workspace, name):
        if (current := find_champion(store, name)) is None:
            raise InputError(f"'{name}' has no champion. Check the name and --workspace.")
        removed, history = read_version(store, name, current.version).content(), History(store.workspace, name)
        previous, restored = _earlier_champion(store, current, rolled_back(store, name) | {removed})
        history.add_rolled_back([removed])
        store.client.set_model_version_tag(name, str(current.version), ROLLED_BACK, "true")
        store.client.set_registered_model_alias(name, ALIAS, previous)
        history.note_rollback(removed, restored)
    return current_champion(store, name)


def _earlier_champion(store: Store, current: ModelVersion, barred: set[str]) -> tuple[str, str]:
    """Return the version and content hash of the latest earlier champion whose hash is not in `barred`."""
    name = current.name
    for previous in earlier_champions(store, name):
        try:
            content = read_version(store, name, previous).content()
        except MissingModel as error:
            raise InputError(f"Version {previous} of '{name}' was deleted. Set the alias in MLflow.") from error
        if content not in barred:
            return previous, content
    raise InputError(f"Version {current.version} of '{name}' has no earlier champion to go back to.")
