"""The `champion` alias of a model in the registry. Each promoted version remembers the one that it replaced."""

from collections.abc import Iterator
from contextlib import contextmanager

from filelock import Timeout
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from segtrial.errors import InputError
from segtrial.experiments.results import Champion, Evidence
from segtrial.storage import digest
from segtrial.tracking.store import Store, is_missing
from segtrial.workspace import Workspace

ALIAS = "champion"
ROLLED_BACK = "segtrial.rolled_back"
_PREVIOUS = "segtrial.previous_champion"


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
        held = workspace.lock(f"model-{digest(name)}").acquire(timeout=0)
    except Timeout:
        raise InputError(f"'{name}' is being retrained in {workspace.root}. Wait for that, or cancel it.") from None
    with held:
        yield


def promote(store: Store, name: str, version: str) -> None:
    if (current := find_champion(store, name)) and str(current.version) != version:
        store.client.set_model_version_tag(name, version, _PREVIOUS, str(current.version))
    store.client.set_registered_model_alias(name, ALIAS, version)


def apply_decision(store: Store, name: str, run_id: str, evidence: Evidence) -> Evidence:
    """Record the evidence and apply its decision. A version that was rolled back is never promoted."""
    version = evidence.version
    if store.client.get_model_version(name, version).tags.get(ROLLED_BACK):
        reason = f"These data and settings give version {version}, which was rolled back."
        evidence = evidence.model_copy(update={"decision": "rejected", "reason": reason})
    # The evidence is recorded before the promotion, so that every champion has it.
    store.client.log_text(run_id, evidence.model_dump_json(indent=1), "gate.json")
    for key in ("decision", "reason", "left_out", "challenger_dice", "champion_dice"):
        store.client.set_model_version_tag(name, version, f"segtrial.{key}", str(getattr(evidence, key)))
    if evidence.decision == "promoted":
        promote(store, name, version)
    return evidence


def roll_back(store: Store, name: str) -> Champion:
    """Restore the previous champion. The version that is rolled back is never promoted again."""
    with sole_access(store.workspace, name):
        if (current := find_champion(store, name)) is None:
            raise InputError(f"'{name}' has no champion. Check the name and --workspace.")
        if (previous := current.tags.get(_PREVIOUS)) is None:
            raise InputError(f"Version {current.version} is the first champion of '{name}'. There is no earlier one.")
        try:
            store.client.set_registered_model_alias(name, ALIAS, previous)
        except MlflowException as error:
            if is_missing(error):
                raise InputError(f"Version {previous} of '{name}' was deleted. Set the alias in MLflow.") from error
            raise
        store.client.set_model_version_tag(name, str(current.version), ROLLED_BACK, "true")
    return current_champion(store, name)
