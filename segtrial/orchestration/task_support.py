"""What every task shares: its declaration, its timing, and its progress in Prefect."""

import contextvars
import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import ParamSpec, TypeVar, cast
from uuid import UUID

import httpx
from prefect import Task, task
from prefect.artifacts import create_progress_artifact, update_progress_artifact
from prefect.cache_policies import NO_CACHE
from prefect.utilities.annotations import opaque

from segtrial.orchestration.fan_out import with_name
from segtrial.system.machine import Progress
from segtrial.system.progress import show_progress
from segtrial.text import markdown_text
from segtrial.tracking.outbox import RunLog

logger = logging.getLogger(__name__)
Arguments = ParamSpec("Arguments")
T = TypeVar("T")
_LONG_SECONDS, _UPDATE_SECONDS = 5.0, 15.0

# The workspace knows what can be reused. Prefect's cache would return paths whose files are gone.
uncached_task = task(cache_policy=NO_CACHE, persist_result=False)


_member = contextvars.ContextVar("member", default="")


@contextmanager
def as_comparison_run(name: str) -> Iterator[None]:
    """Name the block's tasks and artifacts after one of a comparison's runs, as they all share one flow run."""
    token = _member.set(name)
    try:
        yield
    finally:
        _member.reset(token)


def comparison_run_name() -> str:
    """The name of the comparison's run that is in progress. It is empty outside a comparison."""
    return _member.get()


class TaskTimer:
    """Calls a run's tasks, and logs the seconds of each under the task's name."""

    def __init__(self, log: RunLog, check_seconds: float | None) -> None:
        self.log, self.seconds = log, dict[str, float]()
        if check_seconds is not None:
            self._note("check", check_seconds)

    def run(self, work: Task[Arguments, T], *arguments: Arguments.args, **keywords: Arguments.kwargs) -> T:
        if member := comparison_run_name():
            work = with_name(work, f"{work.name}: {member}")
        started = time.perf_counter()
        # Prefect would search every case of every record for futures, which takes a millisecond a case.
        outcome = cast(Callable[..., T], work)(*map(opaque, arguments), **keywords)
        self._note(work.name, time.perf_counter() - started)
        return outcome

    def _note(self, name: str, seconds: float) -> None:
        self.seconds[name] = seconds
        self.log.metrics({f"stage/{name}_seconds": seconds})


@contextmanager
def timed(log: RunLog, name: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    log.metrics({f"stage/{name}_seconds": time.perf_counter() - started})


@contextmanager
def progress(title: str, figures: Mapping[str, str] | None = None) -> Iterator[Progress]:
    """Show progress in the terminal and, once the work proves long, in Prefect."""
    done, stop, shown = 0.0, threading.Event(), ": ".join(filter(None, [title, comparison_run_name()]))

    def publish() -> None:
        if stop.wait(_LONG_SECONDS):
            return
        try:
            artifact = cast(UUID, create_progress_artifact(100 * done, description=markdown_text(shown)))
            while not stop.wait(_UPDATE_SECONDS):
                update_progress_artifact(artifact, 100 * done)
            update_progress_artifact(artifact, 100 * done)
        except httpx.HTTPError as error:
            logger.warning("Prefect did not take the progress (%s); the work goes on without it.", error)

    # On a thread, since Prefect's retries would hold up the work, and count towards its minutes.
    publisher = threading.Thread(target=contextvars.copy_context().run, args=[publish], daemon=True)
    publisher.start()
    with show_progress(title, figures) as show:

        def update(fraction: float) -> None:
            nonlocal done
            show(done := fraction)

        try:
            yield update
        finally:
            stop.set()
            # Also after an error, since the task's end closes the client that the thread uses.
            publisher.join(_LONG_SECONDS)
