"""Run part of a flow in a process of its own.

TensorFlow never frees what it has traced and compiled, about 170 MB for each run. In one process a long comparison
would run out of memory, and each run's peak would count the runs before it.
"""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from prefect.context import hydrated_context, serialize_context
from prefect.runtime import flow_run

from segtrial.orchestration.fan_out import has_workers
from segtrial.orchestration.flow_states import mark_tasks_crashed
from segtrial.system.processes import ProcessDied, in_own_process, sharing_imports

T = TypeVar("T")


def shared_imports(function: Callable, runs: int) -> AbstractContextManager:
    """Import `function`'s module once for all the runs that this process starts inside the block."""
    return sharing_imports(function) if runs > 1 and not has_workers() else nullcontext()


def in_process_with_retry(run_name: str, function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` in a new process, whose tasks belong to this flow run.

    If that process dies, a second one is started, in which the run resumes from its checkpoint.
    """

    def attempt() -> T:
        try:
            return in_own_process(_in_context, serialize_context(), function, arguments)
        except ProcessDied:
            mark_tasks_crashed(str(flow_run.id), f": {run_name}")
            raise

    try:
        return attempt()
    except ProcessDied:
        logging.getLogger(__name__).warning("The process of a run died (%s), so it is started once more.", run_name)
    try:
        return attempt()
    except ProcessDied as error:
        raise ProcessDied(f"{error} If memory ran out, lower batch or patch.") from None


def _in_context(context: dict[str, Any], function: Callable[..., T], arguments: tuple) -> T:
    logger = logging.getLogger("segtrial")
    to_parent = list(logger.handlers)
    with hydrated_context(context):
        # Prefect may have added a handler, but the parent's own sends the log to Prefect already.
        logger.handlers = to_parent
        return function(*arguments)
