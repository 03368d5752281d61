"""The Prefect and MLflow servers of a workspace."""

import os
import secrets
import socket
from dataclasses import dataclass
from urllib.parse import quote, urlsplit

from segtrial.errors import InputError
from segtrial.services.passwords import MLFLOW_SECRET, PREFECT_SECRET, USER
from segtrial.services.process import LOOPBACK, Server
from segtrial.storage.records import atomic_write
from segtrial.storage.workspace import Workspace
from segtrial.text import without_credentials

_PREFECT_ORIGINS, _MLFLOW_ORIGINS = "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS", "MLFLOW_SERVER_CORS_ALLOWED_ORIGINS"
_DATABASE_SETTINGS = tuple(
    f"PREFECT_{part}_DATABASE_{key}" for part in ("SERVER", "API") for key in ("CONNECTION_URL", "DRIVER")
)
# Without the cache, hashing the password for every request would use a core that training needs.
_MLFLOW_AUTH = f"[mlflow]\ndefault_permission = READ\nadmin_username = {USER}\nauth_cache_ttl_seconds = 60\n"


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


def prefect_server(workspace: Workspace, address: Address, secret: str | None, embedded: bool = False) -> Server:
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
        _PREFECT_ORIGINS: os.environ.get(_PREFECT_ORIGINS, address.public_url),
        **({PREFECT_SECRET: secret} if secret else {}),
        **({"PREFECT__SERVER_EPHEMERAL": "1"} if embedded else {}),
    }
    workspace.prefect_home.mkdir(exist_ok=True)
    if not any(name.startswith(_DATABASE_SETTINGS) for name in os.environ):
        # SQLite would not let a group write to a file that it makes.
        (database := workspace.prefect_home / "prefect.db").touch()
        # Prefect puts the path into this URL as it is, where a % or a ? would change its meaning.
        path = quote(database.as_posix())
        env["PREFECT_SERVER_DATABASE_CONNECTION_URL"] = f"sqlite+aiosqlite:///{path}"
    name = "prefect-embedded" if embedded else "prefect"
    return Server(name, ["uvicorn", *application, *listening, "--log-level", "warning"], env, workspace)


def mlflow_server(workspace: Workspace, address: Address, database_uri: str, password: str) -> Server:
    arguments = [
        *("mlflow", "server", "--host", address.host, "--port", str(address.port), "--workers", "1"),
        *("--backend-store-uri", database_uri, "--default-artifact-root", workspace.artifacts.as_uri()),
        *("--no-serve-artifacts", "--app-name", "segtrial"),
    ]
    # The user database is made anew at each start, because MLflow would otherwise keep the first password.
    (workspace.root / "mlflow-auth.db").unlink(missing_ok=True)
    (workspace.root / "mlflow-auth.db").touch(0o600)
    users = (database_uri.removesuffix("mlflow.db") + "mlflow-auth.db").replace("%", "%%")
    with atomic_write(workspace.root / "mlflow-auth.ini") as file:
        file.write(f"{_MLFLOW_AUTH}database_uri = {users}\n".encode())
    proxy = urlsplit(without_credentials(os.environ.get("SEGTRIAL_MLFLOW_UI_URL") or address.public_url))
    origins = [f"{proxy.scheme}://{proxy.netloc}", os.environ.get(_MLFLOW_ORIGINS)]
    env = {
        MLFLOW_SECRET: password,
        _MLFLOW_ORIGINS: ",".join(filter(None, origins)),
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_AUTH_CONFIG_PATH": str(workspace.root / "mlflow-auth.ini"),
        "MLFLOW_FLASK_SERVER_SECRET_KEY": secrets.token_hex(),
        # A machine may be reached under many host names, so all are allowed. The password protects the server.
        "MLFLOW_SERVER_ALLOWED_HOSTS": os.environ.get("MLFLOW_SERVER_ALLOWED_HOSTS", "*"),
    }
    return Server("mlflow", arguments, env, workspace)
