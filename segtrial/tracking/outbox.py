"""All logging goes through files, so that training never waits for MLflow and an outage loses nothing."""

import logging
import shutil
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any, Literal

from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from segtrial.errors import causes
from segtrial.storage.records import Stored, atomic_write
from segtrial.storage.workspace import Workspace
from segtrial.text import without_passwords
from segtrial.tracking.registry import add_output, add_version
from segtrial.tracking.store import Store

logger = logging.getLogger(__name__)
Status = Literal["RUNNING", "FINISHED", "FAILED", "KILLED"]
Point = tuple[str, float, int, int]
"""A metric's key, value, Unix time in milliseconds, and step."""
_MAX_VALUE_CHARACTERS = 6000
_REFUSALS = (HTTPStatus.FORBIDDEN, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
_delivering = threading.Lock()


class Message(Stored):
    """One batch of logs for a run. Delivering it twice is harmless. A folder of the same name holds its files."""

    VERSION = 1

    metrics: tuple[Point, ...] = ()
    params: dict[str, str] = {}
    tags: dict[str, str] = {}
    register_as: str | None = None
    status: Status | None = None


@dataclass(frozen=True)
class RunLog:
    """Writes a run's messages. `attempt` counts resumptions; it is the step of one-off metrics."""

    workspace: Workspace
    run_id: str
    attempt: int = 0

    @property
    def folder(self) -> Path:
        return self.workspace.outbox / self.run_id

    def metrics(self, values: Mapping[str, float], step: int | None = None, when: float | None = None) -> None:
        moment, step = int(1000 * (when or time.time())), self.attempt if step is None else step
        self.points([(key, value, moment, step) for key, value in values.items()])

    def points(self, points: Sequence[Point]) -> None:
        if points:
            self._post(Message(metrics=tuple(points)))

    def params(self, values: Mapping[str, Any]) -> None:
        self._post(Message(params=_texts(values)))

    def tags(self, values: Mapping[str, Any]) -> None:
        self._post(Message(tags=_texts(values)))

    def status(self, status: Status) -> None:
        self._post(Message(status=status))

    def files(self, contents: Mapping[str, str | bytes]) -> None:
        """Log artifacts. The keys are their paths within the run."""
        path = self._next_path()
        for name, content in contents.items():
            with atomic_write(path.with_suffix("") / name) as file:
                file.write(content.encode() if isinstance(content, str) else content)
        Message().write(path)

    def model(self, folder: Path, name: str | None) -> None:
        """Log an MLflow model folder as the run's `model` artifact, and register it if it has a `name`."""
        path = self._next_path()
        shutil.copytree(folder, path.with_suffix("") / "model")
        Message(register_as=name).write(path)

    def _post(self, message: Message) -> None:
        message.write(self._next_path())

    def _next_path(self) -> Path:
        return self.folder / f"{time.time_ns()}-{threading.get_ident()}.json"


def deliver(store: Store, run_id: str) -> Exception | None:
    """Send a run's messages in order. Return the error that held some back; those stay on disk for the next try.

    Files often go to another server than metrics do, so a file that is stuck holds back only the later files.
    """
    stuck = None
    with _delivering:
        for path in sorted((store.workspace.outbox / run_id).glob("*.json")):
            message, files = Message.read(path), path.with_suffix("")
            if stuck and files.is_dir():
                continue
            try:
                _send(store, run_id, message, files)
            except Exception as error:  # Each kind of store and transport has exceptions of its own.
                if _is_permanent(error):
                    _set_aside(path, store.workspace, error)
                elif files.is_dir():
                    stuck = error
                    continue
                else:
                    return error
            path.unlink(missing_ok=True)
            shutil.rmtree(files, ignore_errors=True)
    return stuck


def _is_permanent(error: Exception) -> bool:
    """Whether sending the same again would only be refused again."""
    for each in causes(error):
        if isinstance(each, ImportError):
            return True
        # MLflow, requests and botocore each keep the status in a place of their own.
        response = getattr(each, "response", None)
        if isinstance(each, MlflowException):
            refused = each.error_code in ("INVALID_PARAMETER_VALUE", "PERMISSION_DENIED")
        elif isinstance(response, dict):
            refused = response.get("ResponseMetadata", {}).get("HTTPStatusCode") in _REFUSALS
        else:
            refused = getattr(response, "status_code", None) in _REFUSALS
        if refused:
            return True
    return False


def _set_aside(message: Path, workspace: Workspace, error: Exception) -> None:
    refused = workspace.logs / "refused" / message.parent.name
    refused.mkdir(parents=True, exist_ok=True)
    for part in filter(Path.exists, (message.with_suffix(""), message)):
        shutil.move(part, refused)
    logger.warning(
        "MLflow refused a log entry (%s). It is kept in %s. To try again, move that folder into %s.",
        without_passwords(str(error))[:200],
        refused,
        workspace.outbox,
    )


def _send(store: Store, run_id: str, message: Message, files: Path) -> None:
    client = store.client
    if message.metrics or message.params or message.tags:
        client.log_batch(
            run_id,
            metrics=[Metric(*point) for point in message.metrics],
            params=[Param(*item) for item in message.params.items()],
            tags=[RunTag(*item) for item in message.tags.items()],
            synchronous=True,
        )
    if files.is_dir():
        client.log_artifacts(run_id, str(files))
    if message.register_as:
        add_output(store, message.register_as, run_id, files / "model")
        add_version(store, message.register_as, run_id)
    if message.status == "RUNNING":
        client.update_run(run_id, "RUNNING")
    elif message.status:
        client.set_terminated(run_id, message.status, end_time=int(files.name.split("-")[0]) // 10**6)


def _texts(values: Mapping[str, Any]) -> dict[str, str]:
    return {key: str(value)[:_MAX_VALUE_CHARACTERS] for key, value in values.items()}
