"""Tidy the text that people type into Prefect's forms, and report a mistake in it with one message."""

import functools
import inspect
import logging
import re
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

from prefect import Flow, flow, get_client
from prefect.context import FlowRunContext
from prefect.states import Cancelled, Failed
from pydantic import create_model

from segtrial.errors import SegtrialError
from segtrial.settings import Comparison, Settings
from segtrial.settings.files import merge_settings, validated
from segtrial.text import without_passwords

logger = logging.getLogger(__name__)
Arguments = ParamSpec("Arguments")
T = TypeVar("T")

_FIELDS = {
    **{name: f"compare.{name}" for name in Comparison.model_fields},
    **{name: f"settings.{name}" for name in Settings.model_fields},
    "roi": "window.roi",
    "probabilities": "probabilities",
    "ensemble": "ensemble",
    "workspace": "the workspace of `segtrial up`",
    "plugin": "`segtrial up --plugin`",
}


class Skipped(SegtrialError):
    """A scheduled run has nothing to do. It ends as Cancelled."""


class _DropRepeats(logging.Filter):
    """Drops Prefect's repeats of an error that segtrial has explained. There is one for task, flow and engine."""

    def filter(self, record: logging.LogRecord) -> bool:
        error = record.exc_info[1] if record.exc_info else None
        explained = isinstance(error, SegtrialError) or type(error).__name__ in ("FailedRun", "CancelledRun")
        return not explained and not record.getMessage().startswith("Finished in state Failed")


def flow_with_form(name: str) -> Callable[[Callable[Arguments, T]], Flow[Arguments, T]]:
    """Declare a flow. It checks its own arguments, since Prefect reports a bad one as a fault of its engine."""
    return lambda function: flow(name=name, persist_result=False, validate_parameters=False)(_from_form(function))


def _from_form(function: Callable[Arguments, T]) -> Callable[Arguments, T]:
    signature = inspect.signature(function)
    fields: dict[str, Any] = {name: each.annotation for name, each in signature.parameters.items()}
    form = create_model("Form", **fields)

    def call(values: dict[str, Any], source: str) -> T:
        return cast(Callable[..., T], function)(**dict(validated(form, values, source)))

    @functools.wraps(function)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        context, given = FlowRunContext.get(), signature.bind(*arguments, **keywords)
        given.apply_defaults()
        if not (context and context.flow_run and context.flow_run.deployment_id):
            return call(given.arguments, "the call")
        for name in ("prefect.flow_runs", "prefect.task_runs"):
            logging.getLogger(name).addFilter(_DropRepeats())
        try:
            values = {name: strip_pasted_text(value) for name, value in given.arguments.items()}
            if is_scheduled():
                with get_client(sync_client=True) as client:
                    values = over_deployment(values, client.read_deployment(context.flow_run.deployment_id).parameters)
            return call(values, "the form")
        except Skipped as reason:
            return Cancelled(message=str(reason))
        except SegtrialError as error:
            logger.error("%s", message := in_form_words(without_passwords(str(error))))
            return Failed(message=message)

    return wrapped


def is_scheduled() -> bool:
    context = FlowRunContext.get()
    return bool(context and context.flow_run and context.flow_run.auto_scheduled)


def over_deployment(scheduled: dict[str, Any], deployed: dict[str, Any]) -> dict[str, Any]:
    """A scheduled run's parameters, with its deployment's values in the fields that the schedule leaves empty.

    Prefect's dialog for a schedule submits None for each empty field, and its server then replaces whole parameters.
    A second schedule of a model would otherwise lose the model's name, settings and gate.
    """
    merged = {
        name: merge_settings(deployed[name], _filled_in(value))
        for name, value in scheduled.items()
        if isinstance(value, dict) and isinstance(deployed.get(name), dict)
    }
    return scheduled | merged


def _filled_in(fields: dict[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in fields.items() if value is not None}
    return {name: _filled_in(value) if isinstance(value, dict) else value for name, value in given.items()}


def strip_pasted_text(value: Any) -> Any:
    """Remove the white space and the quotes that come with a pasted path or URI."""
    if isinstance(value, tuple | list):
        return type(value)(map(strip_pasted_text, value))
    if not isinstance(value, str):
        return value
    quoted = re.fullmatch(r"(['\"])(.*)\1", value.strip(), re.DOTALL)
    return quoted[2] if quoted else value.strip()


def in_form_words(message: str) -> str:
    """Replace flags with the form's fields: 'Give --fold all.' becomes 'Give settings.fold all.'"""

    def field(found: re.Match) -> str:
        # The first alternative is a command in backticks, which stays a command.
        return _FIELDS.get(found[1], found[0]) if found[1] else found[0]

    return re.sub(r"`segtrial [^`]*`|(?<![^\s`(])--([a-z]+)\b(?!-)", field, message)
