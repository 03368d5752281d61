"""The Prefect and MLflow servers of a workspace."""

import os
import secrets
import socket
from dataclasses import dataclass
from urllib.parse import quote

from segtrial.errors import InputError
from segtrial.services.process import LOOPBACK, Server
from segtrial.storage.records import atomic_write
from segtrial.storage.workspace import Workspace
from segtrial.text import is_loopback

PREFECT_SECRET, MLFLOW_SECRET = "PREFECT_SERVER_API_AUTH_STRING", "MLFLOW_AUTH_ADMIN_PASSWORD"
_MIN_PASSWORD_LENGTH = 12
_DATABASE_SETTINGS = tuple(
    f"PREFECT_{part}_DATABASE_{key}" for part in ("SERVER", "API") for key in ("CONNECTION_URL", "DRIVER")
)
# Without the cache, hashing the password for every request would use a core that training needs.
_MLFLOW_AUTH = "[mlflow]\ndefault_permission = READ\nadmin_username = admin\nauth_cache_ttl_seconds = 60\n"


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @property
    def url(self) -> str:
        """The URL at which this machine reaches the server."""
        return self._url({"0.0.0.0": LOOPBACK, "::": "::1"}.get(self.host, self.host))

    @property
    def public_url(self) -> str:
        """The URL at which other machines reach the server."""
        return self._url(socket.gethostname() if self.host in ("0.0.0.0", "::") else self.host)

    def require_free(self, flag: str) -> None:
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            socket.create_server((self.host, self.port), family=family).close()
        except (OSError, OverflowError) as error:
            raise InputError(
                f"Cannot listen on port {self.port} of {self.host} ({error.args[-1]}). "
                f"Stop what is using it, or give another {flag} or --host."
            ) from error

    def _url(self, host: str) -> str:
        return f"http://{f'[{host}]' if ':' in host else host}:{self.port}"


def require_passwords(host: str) -> None:
    prefect, mlflow = os.environ.get(PREFECT_SECRET), os.environ.get(MLFLOW_SECRET)
    if not is_loopback(host) and not (prefect and mlflow):
        raise InputError(
            f"On {host} others can reach the servers, so both need a password. "
            f"Set {PREFECT_SECRET}=admin:PASSWORD and {MLFLOW_SECRET}=PASSWORD, or leave --host out."
        )
    if prefect is not None and not prefect.partition(":")[2]:
        raise InputError(f"{PREFECT_SECRET} must be USER:PASSWORD. Correct or unset it.")
    if mlflow is not None and len(mlflow) < _MIN_PASSWORD_LENGTH:
        raise InputError(f"{MLFLOW_SECRET} must have {_MIN_PASSWORD_LENGTH} characters or more. Correct or unset it.")


def prefect_server(workspace: Workspace, address: Address, embedded: bool = False) -> Server:
    """Start a Prefect server. An embedded one serves a single command, and has no UI and no scheduler."""
    application = ["--factory", "segtrial.services.prefect_app:create_app", "--lifespan", "on"]
    listening = ["--host", address.host, "--port", str(address.port), "--timeout-graceful-shutdown", "3"]
    env = {
        "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "WARNING",
        "PREFECT__SERVER_FINAL": "1",
        "PREFECT_UI_API_URL": "/api",
        "PREFECT_UI_STATIC_DIRECTORY": str(workspace.prefect_home / "ui"),
        "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "10",
        # By default any web page that the user opens may call the API, and through it start runs.
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": address.public_url,
        **({"PREFECT__SERVER_EPHEMERAL": "1"} if embedded else {}),
    }
    if not any(name.startswith(_DATABASE_SETTINGS) for name in os.environ):
        # Prefect puts the path into this URL as it is, where a % or a ? would change its meaning.
        path = quote((workspace.prefect_home / "prefect.db").as_posix())
        env["PREFECT_SERVER_DATABASE_CONNECTION_URL"] = f"sqlite+aiosqlite:///{path}"
    workspace.prefect_home.mkdir(exist_ok=True)
    name = "prefect-embedded" if embedded else "prefect"
    return Server(name, ["uvicorn", *application, *listening, "--log-level", "warning"], env, workspace)


def mlflow_server(workspace: Workspace, address: Address, database_uri: str) -> Server:
    arguments = [
        *("mlflow", "server", "--host", address.host, "--port", str(address.port), "--workers", "1"),
        *("--backend-store-uri", database_uri, "--default-artifact-root", workspace.artifacts.as_uri()),
        *("--no-serve-artifacts", "--cors-allowed-origins", address.public_url),
    ]
    env = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    if os.environ.get(MLFLOW_SECRET):
        # The user database is made anew at each start, because MLflow would otherwise keep the first password.
        (workspace.root / "mlflow-auth.db").unlink(missing_ok=True)
        users = (database_uri.removesuffix("mlflow.db") + "mlflow-auth.db").replace("%", "%%")
        with atomic_write(workspace.root / "mlflow-auth.ini") as file:
            file.write(f"{_MLFLOW_AUTH}database_uri = {users}\n".encode())
        arguments += ["--app-name", "basic-auth"]
        env["MLFLOW_AUTH_CONFIG_PATH"] = str(workspace.root / "mlflow-auth.ini")
        env["MLFLOW_FLASK_SERVER_SECRET_KEY"] = secrets.token_hex()
    if not is_loopback(address.host):
        # A machine may be reached under many host names, so all are allowed. The password protects the server.
        env["MLFLOW_SERVER_ALLOWED_HOSTS"] = os.environ.get("MLFLOW_SERVER_ALLOWED_HOSTS", "*")
    return Server("mlflow", arguments, env, workspace)
