"""`segtrial up`: run both servers and the deployments until a signal stops them."""

import json
import logging
import os
import signal
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import FrameType

from filelock import Timeout

from segtrial.errors import InputError
from segtrial.plugins.loading import SERVED
from segtrial.retraining.incoming import REVIEW_URLS
from segtrial.services.environment import OWN_SERVER, Running, variables, workspace_variables
from segtrial.services.passwords import USER, kept_passwords, server_secrets
from segtrial.services.prefect_app import SIGN_IN
from segtrial.services.process import Server, answers
from segtrial.services.review_apps import start_review_apps
from segtrial.services.schedules import load_service
from segtrial.services.servers import Address, mlflow_server, prefect_server
from segtrial.services.session import open_store, require_prefect
from segtrial.settings.types import Frozen
from segtrial.storage.workspace import Workspace
from segtrial.system import interrupts
from segtrial.text import without_credentials

logger = logging.getLogger(__name__)

_CHECK_SECONDS = 5
Watched = tuple[Server, Callable[[], bool]]
"""A server, and a test of whether it is ready."""


class Addresses(Frozen):
    prefect_url: str
    mlflow_url: str
    models: tuple[str, ...]
    """The names of the scheduled models."""
    review_urls: dict[str, str]
    """For each of them that has incoming scans, the address of its review app, with the token."""
    user: str = USER
    password: str | None = None
    """The generated one. None if no server uses it. A password that the user chose is never shown."""
    prefect_sign_in_url: str | None = None
    """Opens Prefect's page with the generated password."""


def run_service(
    workspace: Workspace,
    prefect: Address,
    mlflow: Address,
    file: Path | None,
    announce: Callable[[Addresses], None],
    plugins: Sequence[str] = (),
) -> None:
    """Serve until a signal arrives, and call `announce` once everything is ready.

    A server that `PREFECT_API_URL` or `MLFLOW_TRACKING_URI` names is used instead of being started.
    """
    with ExitStack() as stack:
        try:
            stack.enter_context(workspace.lock("up").acquire(timeout=1))
        except Timeout:
            raise InputError(f"`segtrial up` is already running on {workspace.root}. Stop it first.") from None
        workspace.running.unlink(missing_ok=True)
        stack.enter_context(variables(workspace_variables(workspace)))
        service = load_service(file, plugins)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            # `nohup` makes a process ignore SIGHUP, and that must not be undone.
            if (number, signal.getsignal(number)) != (signal.SIGHUP, signal.SIG_IGN):
                stack.callback(signal.signal, number, signal.signal(number, _interrupt))
        try:
            servers, shared = _start_servers(workspace, prefect, mlflow, stack)
            apps = list(start_review_apps(service, prefect.host, workspace, stack))
            servers += [(app.server, app.is_ready) for app in apps]
            # Others may be able to read a run's page, so its links have no token.
            shared[REVIEW_URLS] = json.dumps({app.model: app.address.public_url for app in apps})
            stack.enter_context(variables(shared))
            store = open_store(workspace)
            require_prefect(os.environ["PREFECT_API_URL"])
            public = {"PREFECT_API_URL": f"{prefect.public_url}/api", "MLFLOW_TRACKING_URI": mlflow.public_url}
            public = {name: url for name, url in public.items() if name in shared}
            Running(variables=shared, public=public, host=socket.gethostname()).write(workspace.running, private=True)
            stack.callback(workspace.running.unlink, missing_ok=True)
            servers.append(_start_runner(workspace, file, service.plugins, "PREFECT_API_URL" in shared, stack))

            from segtrial.orchestration.flow_states import ui_of
            from segtrial.tracking.live import reconcile

            prefect_ui = os.environ.get("SEGTRIAL_PREFECT_UI_URL") or ui_of(os.environ["PREFECT_API_URL"])
            names = tuple(model.name for model in service.models)
            links = {"prefect_url": without_credentials(prefect_ui), "mlflow_url": store.ui_url()}
            links |= _login(shared, kept_passwords(workspace).servers)
            announce(Addresses(**links, models=names, review_urls={app.model: app.url for app in apps}))
            while True:
                time.sleep(_CHECK_SECONDS)
                _restart_stopped(servers)
                reconcile(store)
        except KeyboardInterrupt:
            return


def _login(shared: dict[str, str], generated: str) -> dict[str, str]:
    """Those fields of `Addresses` that show the generated password."""
    if shared.get("PREFECT_API_AUTH_STRING") == (secret := f"{USER}:{generated}"):
        page = without_credentials(shared["SEGTRIAL_PREFECT_UI_URL"])
        return {"password": generated, "prefect_sign_in_url": f"{page}{SIGN_IN}#{secret}"}
    return {"password": generated} if shared.get("MLFLOW_TRACKING_PASSWORD") == generated else {}


def _restart_stopped(servers: Sequence[Watched]) -> None:
    """Restart the servers that have stopped. If one cannot start, the error shows the end of its log."""
    for server, ready in servers:
        if server.process.poll() is not None:
            logger.warning("%s stopped, and is started again. See %s.", server.name, server.log)
            server.restart()
            server.wait_until(ready)


def _interrupt(received: int, frame: FrameType | None) -> None:
    # A second signal would cut the shutdown short.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    interrupts.interrupt(received, frame)


def _start_servers(
    workspace: Workspace, prefect: Address, mlflow: Address, stack: ExitStack
) -> tuple[list[Watched], dict[str, str]]:
    """The servers that were started, and the variables with which clients reach them."""
    own_prefect, own_mlflow = (not os.environ.get(name) for name in ("PREFECT_API_URL", "MLFLOW_TRACKING_URI"))
    prefect_secret, mlflow_password = server_secrets(workspace)
    if own_prefect:
        prefect.require_free("--prefect-port")
    if own_mlflow:
        mlflow.require_free("--mlflow-port")
    if own_prefect and own_mlflow and prefect == mlflow:
        raise InputError("Prefect and MLflow cannot use the same port. Give another --mlflow-port.")
    logger.info("Starting, which can take a minute. The logs are in %s.", workspace.logs)
    starting, shared = [], {}
    with workspace.lock("prefect"):
        if own_prefect:
            server = prefect_server(workspace, prefect, prefect_secret)
            starting.append((stack.enter_context(server), f"{prefect.url}/api/health"))
            shared["PREFECT_API_URL"] = f"{prefect.url}/api"
            shared["SEGTRIAL_PREFECT_UI_URL"] = os.environ.get("SEGTRIAL_PREFECT_UI_URL", prefect.public_url)
            shared["PREFECT_API_AUTH_STRING"] = prefect_secret
        if own_mlflow:
            server = mlflow_server(workspace, mlflow, open_store(workspace).uri, mlflow_password)
            starting.append((stack.enter_context(server), f"{mlflow.url}/health"))
            shared["MLFLOW_TRACKING_URI"] = mlflow.url
            shared["SEGTRIAL_MLFLOW_UI_URL"] = os.environ.get("SEGTRIAL_MLFLOW_UI_URL", mlflow.public_url)
            shared |= {"MLFLOW_TRACKING_USERNAME": USER, "MLFLOW_TRACKING_PASSWORD": mlflow_password}
        for server, health in starting:
            server.wait_until(partial(answers, health))
    return [(server, partial(answers, health)) for server, health in starting], shared


def _start_runner(
    workspace: Workspace, file: Path | None, plugins: Sequence[str], own_prefect: bool, stack: ExitStack
) -> Watched:
    ready = workspace.root / "locks" / "runner-ready"
    ready.unlink(missing_ok=True)
    arguments = ["segtrial.services.runner", str(ready)]
    if file:
        arguments.append(str(file))
    env = {"PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "INFO", "PYTHONSAFEPATH": "1", SERVED: "\n".join(plugins)}
    if own_prefect:
        env[OWN_SERVER] = "1"
    runner = stack.enter_context(Server("runner", arguments, env, workspace))
    stack.callback(ready.unlink, missing_ok=True)
    runner.wait_until(ready.exists)
    return runner, ready.exists
