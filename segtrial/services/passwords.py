"""The passwords of the servers that `segtrial up` starts. They are generated, unless the environment gives them."""

import os
import secrets

from segtrial.errors import InputError
from segtrial.storage.records import Stored
from segtrial.storage.workspace import Workspace

PREFECT_SECRET, MLFLOW_SECRET = "PREFECT_SERVER_API_AUTH_STRING", "MLFLOW_AUTH_ADMIN_PASSWORD"
USER = "admin"
_MIN_PASSWORD_LENGTH = 12


class Passwords(Stored):
    """They are kept so that a browser's login, bookmarks and the address in Slicer outlast a restart."""

    VERSION = 1

    servers: str
    review: str
    """Reviewers get this one, which cannot start runs."""


def new_password() -> str:
    """Letters and digits only, so that a double click selects it whole."""
    return secrets.token_hex(16)


def kept_passwords(workspace: Workspace) -> Passwords:
    """Each account has its own, also in a workspace that a group shares."""
    if not (path := workspace.root / f"passwords-{os.geteuid()}.json").exists():
        Passwords(servers=new_password(), review=new_password()).write(path, private=True)
    return Passwords.read(path)


def server_secrets(workspace: Workspace) -> tuple[str, str]:
    """Prefect's USER:PASSWORD, and MLflow's password."""
    kept = kept_passwords(workspace).servers
    prefect, mlflow = os.environ.get(PREFECT_SECRET, f"{USER}:{kept}"), os.environ.get(MLFLOW_SECRET, kept)
    if not prefect.partition(":")[2]:
        raise InputError(f"{PREFECT_SECRET} must be USER:PASSWORD. Correct or unset it.")
    if len(mlflow) < _MIN_PASSWORD_LENGTH:
        raise InputError(f"{MLFLOW_SECRET} must have {_MIN_PASSWORD_LENGTH} characters or more. Correct or unset it.")
    return prefect, mlflow
