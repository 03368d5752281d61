"""What a release offers to programs, as a set of lines. A later release may add lines, but must keep them all."""

import inspect
import io
import json
import shutil
from contextlib import redirect_stdout
from typing import Literal, get_args, get_origin
from unittest import mock

from pydantic import BaseModel

from segtrial import api, extend, library
from segtrial.cli import main
from segtrial.cli.app import app
from tests.support import TINY

OBSERVED = ("json ", "result ", "mlflow ")
"""How the lines of `observed` begin."""


def declared():
    """The functions, attributes, deployments, flags and settings. Nothing is run."""
    yield from _functions()
    yield from _attributes()
    yield from _deployments()
    yield from _flags(app, "flag")
    yield from _settings()


def observed(data, root):
    """Run the commands, and list the keys that they print and log, and the fields of what `api` returns."""
    printed = {}
    for command, arguments in _commands(data, root, printed):
        printed[command], result = _run(command, arguments, root / "workspace")
        yield from (f"json {command} {key}" for key, _ in _leaves(printed[command]))
        yield from (f"result {command} {key}" for key in _fields(type(result)))
        yield from (f"result {command} {name}()" for name in ("tables", "to_frame") if hasattr(result, name))
    yield from _logged(printed, mlflow_client(root / "workspace"))


def mlflow_client(workspace):
    from mlflow import MlflowClient

    uri = f"sqlite:///{workspace / 'mlflow.db'}"
    return MlflowClient(uri, uri)


def _functions():
    for prefix, module in {"api": api, "library": library, "extend": extend}.items():
        for name in module.__all__:
            yield f"{prefix} {name}"
            if callable(offered := getattr(module, name)) and not inspect.isclass(offered):
                yield from _parameters(f"{prefix} {name}", offered)


def _attributes():
    """Each object has the name that the docs give it."""
    kinds = {
        "context": extend.Context,
        "group": extend.Group,
        "trained": library.TrainedRun,
        "epoch": library.Epoch,
        "listener": library.Listener,
    }
    for owner, kind in kinds.items():
        yield from (f"attribute {owner}.{name}" for name in {*dir(kind), *inspect.get_annotations(kind)})


def _deployments():
    from segtrial.services.deployments import make_deployments
    from segtrial.services.schedules import Service

    for deployment in make_deployments(Service()):
        owner, form = f"deployment {deployment.flow_name}/{deployment.name}", deployment._parameter_openapi_schema
        yield from (f"{owner} has the field {name}" for name in form.properties)
        yield f"{owner} requires only {sorted(form.required)}"


def _flags(app, prefix):
    for name in (name for name in app if not name.startswith("-")):
        if app[name].default_command is None:
            yield from _flags(app[name], f"{prefix} {name}")
            continue
        for argument in app[name].assemble_argument_collection():
            yield from (f"{prefix} {name} {flag}" for flag in argument.names if flag.startswith("-"))


def _settings():
    sections = {
        "": api.Settings,
        "compare.": api.Comparison,
        "cluster.": api.Cluster,
        "tune.": api.Sweep,
        "retrain.": api.Retraining,
        "registration.": api.Registration,
    }
    for prefix, kind in sections.items():
        for key, annotation in _annotations(kind, prefix):
            yield f"setting {key}"
            yield from (f"setting {key} may be {choice}" for choice in _choices(annotation))
        yield from (f"default {prefix}{key} = {value}" for key, value in _leaves(kind().model_dump(mode="json")))
    for kind in (api.WindowChange, api.Reading):
        yield from (f"api {kind.__name__} takes {key}" for key in _fields(kind))


def _commands(data, root, printed):
    """Each command with its arguments. `printed` holds the JSON of those that have run."""
    (file := root / "settings.yaml").write_text(
        json.dumps(TINY | {"steps": 100, "epoch_steps": 50, "batch": 2, "name": "kept"})
    )
    champion, one_window = "models:/kept@champion", ["--roi", "16,16,16", "--overlap", "0.5", "--window-batch", "4"]
    any_dice = ["retrain.minimum_dice=0", "retrain.settle_seconds=0"]
    scans = sorted((data / "images").iterdir())
    (incoming := root / "incoming").mkdir()
    shutil.copy(scans[0], incoming)
    yield "check", [data]
    yield "init", [data, "-c", file, "--out", root / "plan.yaml"]
    yield "retrain", [data, "-c", file, "--steps", "2", *any_dice]
    yield "retrain", [data, "-c", file, *any_dice, "retrain.tolerance=1", f"retrain.incoming={incoming}"]
    yield "train", [data, "-c", file]
    yield "compare", [data, "-c", file, "--labelled", "2", "--methods", "mean-teacher,supervised", "--name", "other"]
    yield "report", [printed["compare"]["run_id"]]
    yield "validate", [champion, data]
    yield "tune", [champion, data, *one_window]
    yield "predict", [champion, data / "images", root / "masks"]
    yield "score", [root / "masks", data / "labels"]
    yield "export", [champion, root / "export"]
    yield "registration train", [data, "--steps", "2", "network.levels=[{channels: 8}]"]
    yield "registration validate", [aligner := printed["registration train"]["model_uri"], data]
    yield "registration apply", [aligner, *scans[:2], root / "aligned"]
    yield "runs", []
    yield "models", []
    yield "rollback", ["kept"]
    yield "clean", ["--dry-run"]


def _run(command, arguments, workspace):
    """The command's JSON, and what its function in `api` returned."""
    name, results = command.replace(" ", "_"), []
    function = getattr(api, name)

    def noting(*given, **named):
        results.append(function(*given, **named))
        return results[-1]

    with redirect_stdout(io.StringIO()) as out, mock.patch.object(api, name, noting):
        code = main.run([*command.split(), *map(str, arguments), "--workspace", str(workspace), "--json"])
    assert code == 0, out.getvalue()
    assert results, f"`segtrial {command}` did not call api.{name}"
    return json.loads(out.getvalue()), results[0]


def _logged(printed, client):
    commands = ("train", "compare", "validate", "tune", "registration train", "registration validate")
    runs = {command: printed[command] for command in commands}
    for kind, result in (runs | {"semi-supervised": printed["compare"]["runs"][0]}).items():
        logged = client.get_run(result["run_id"]).data
        for part in ("params", "metrics", "tags"):
            # Only a checkout has a commit, and only a run of over a second is sure to be sampled.
            keys = [key for key in getattr(logged, part) if not key.startswith("mlflow.source.git.")]
            yield from (f"mlflow {kind} {part} {key}" for key in keys if kind == "train" or "system/" not in key)
        yield from (f"mlflow {kind} artifact {file.path}" for file in client.list_artifacts(result["run_id"]))
    judged = printed["retrain"]["challenger"]["run_id"]
    yield from (f"mlflow retrain artifact {file.path}" for file in client.list_artifacts(judged))
    yield from (f"mlflow version tag {key}" for key in client.get_model_version("kept", "2").tags)


def _parameters(owner, function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = "by keyword" if parameter.kind == parameter.KEYWORD_ONLY else f"at {position}"
        if parameter.default is parameter.empty:
            yield f"{owner} takes {parameter.name} {place}"
        else:
            default = (
                type(parameter.default).__name__ if isinstance(parameter.default, BaseModel) else parameter.default
            )
            yield f"{owner} takes {parameter.name} {place}, by default {default}"
    required = [p.name for p in inspect.signature(function).parameters.values() if p.default is p.empty]
    yield f"{owner} requires only {required}"


def _fields(kind):
    return [key for key, _ in _annotations(kind)]


def _annotations(kind, prefix=""):
    """The dotted key and the type of each field of a model, and of the models inside it."""
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        for name, field in kind.model_fields.items():
            yield prefix + name, field.annotation
            yield from _annotations(field.annotation, f"{prefix}{name}.")
    for argument in get_args(kind):
        yield from _annotations(argument, prefix)


def _choices(annotation):
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return [choice for argument in get_args(annotation) for choice in _choices(argument)]


def _leaves(value, key=""):
    """Dotted keys and their values. The objects of a list share its key."""
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _leaves(inner, f"{key}.{name}" if key else name)
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for inner in value:
            yield from _leaves(inner, key)
    else:
        yield key, value
