"""Keep an MLflow run up to date while a process works on it, and end the run if that process dies."""

import logging
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from filelock import Timeout
from mlflow.exceptions import MlflowException

from segtrial.errors import is_disk_full
from segtrial.text import without_passwords
from segtrial.tracking.outbox import RunLog, Status, deliver
from segtrial.tracking.resources import Meter
from segtrial.tracking.store import Store

logger = logging.getLogger(__name__)
_DELIVERY_SECONDS = 10.0
_UNFINISHED = "unfinished"


@contextmanager
def live_run(store: Store, log: RunLog, meter: Meter, started: float) -> Iterator[None]:
    """Mark the run RUNNING, deliver its messages and resource samples regularly, and end it when the block ends."""
    stop = threading.Event()

    def keep_delivering() -> None:
        failing = False
        while not stop.wait(_DELIVERY_SECONDS):
            # A full disk is reported by the main thread, whose next write fails too.
            with suppress(OSError):
                log.points(meter.take(started))
                error = deliver(store, log.run_id)
                if error and not failing:
                    _warn(store, error)
                failing = bool(error)

    with store.workspace.lock(f"run-{log.run_id}"):
        log.status("RUNNING")
        (log.folder / _UNFINISHED).touch()
        sender = threading.Thread(target=keep_delivering, daemon=True)
        sender.start()
        try:
            try:
                yield
            finally:
                stop.set()
                sender.join()
            log.points(meter.take(started))
            _end(log, "FINISHED")
        except BaseException as error:
            # Ctrl-C and Prefect's cancellation are not `Exception`s. If the disk is full, `reconcile` ends the run.
            with suppress(OSError):
                if isinstance(error, Exception):
                    log.tags({"segtrial.error": without_passwords(str(error))})
                _end(log, "FAILED" if isinstance(error, Exception) else "KILLED")
            raise
        finally:
            if failure := _flush(store, log):
                _warn(store, failure)


def reconcile(store: Store) -> None:
    """Mark the runs of dead processes KILLED, and deliver what earlier commands could not."""
    for folder in sorted(store.workspace.outbox.glob("*")):
        log = RunLog(store.workspace, folder.name)
        with suppress(Timeout), store.workspace.lock(f"run-{log.run_id}").acquire(timeout=0):
            if (folder / _UNFINISHED).exists():
                _end(log, "KILLED")
            # Messages for another store, or for a deleted run, are kept until that store or run is back.
            with suppress(MlflowException):
                if store.has_run(log.run_id) and (error := _flush(store, log)):
                    _warn(store, error)


def _end(log: RunLog, status: Status) -> None:
    log.status(status)
    (log.folder / _UNFINISHED).unlink()


def _flush(store: Store, log: RunLog) -> Exception | None:
    error = deliver(store, log.run_id)
    if not error and not (log.folder / _UNFINISHED).exists():
        shutil.rmtree(log.folder, ignore_errors=True)
    return error


def _warn(store: Store, error: Exception) -> None:
    if is_disk_full(error):
        return  # The command itself says so, without the SQL.
    logger.warning(
        "MLflow at %s did not accept the log (%s). It is kept in %s and delivered when MLflow is back.",
        without_passwords(store.uri),
        without_passwords(str(error))[:200],
        store.workspace.outbox,
    )
