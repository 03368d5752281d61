"""Run a task many times: on the flow's Dask workers if it has any, else here and in turn."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from prefect import Task
from prefect.context import FlowRunContext
from prefect.futures import as_completed
from prefect.task_runners import ThreadPoolTaskRunner

_SCANS_PER_TASK = 8


def has_workers() -> bool:
    context = FlowRunContext.get()
    return context is not None and not isinstance(context.task_runner, ThreadPoolTaskRunner)


def fan_out(task: Task, calls: Mapping[str, tuple]) -> Iterator[tuple[str, Any]]:
    """Call the task once for each named tuple of arguments. Yield each name with its result or exception."""
    named = {name: with_name(task, name) for name in calls}
    if has_workers():
        futures = {named[name].submit(*arguments): name for name, arguments in calls.items()}
        for future in as_completed(list(futures)):
            outcome = _outcome(future.result)
            # Dask would run the task again if the worker that holds its result were lost.
            future.wrapped_future.release()  # type: ignore[attr-defined]
            yield futures[future], outcome
    else:
        # Called directly, since a task on a thread would train on after its flow was cancelled.
        for name, arguments in calls.items():
            yield name, _outcome(named[name], *arguments)


def gather(task: Task, calls: Mapping[str, tuple]) -> list[Any]:
    """Like `fan_out`, but return the results in the order of the calls, and raise the first failure."""
    results = {}
    for name, outcome in fan_out(task, calls):
        if isinstance(outcome, Exception):
            raise outcome
        results[name] = outcome
    return [results[name] for name in calls]


def scan_parts(verb: str, scans: int) -> dict[str, slice]:
    """Divide a list of scans among tasks. Return each task's name, and the slice of the list that it gets."""
    count = max(1, math.ceil(scans / _SCANS_PER_TASK)) if has_workers() else 1
    return {f"{verb} {part + 1} of {count}" if count > 1 else verb: slice(part, None, count) for part in range(count)}


def with_name(task: Task, name: str) -> Task:
    """Return the task with this name for its run. Braces are escaped, since Prefect takes them for placeholders."""
    return task.with_options(task_run_name=name.replace("{", "{{").replace("}", "}}"))


def _outcome(function: Any, *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        return error
