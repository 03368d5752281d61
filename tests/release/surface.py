"""What a release offers to programs, as a set of lines. A later release may add lines, but must keep them all."""

import ast
import importlib
import inspect
import io
import json
from contextlib import redirect_stdout
from pathlib import Path
from typing import get_args

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

import segtrial
from segtrial import api
from segtrial.cli import main
from segtrial.settings.files import load_settings, to_yaml
from segtrial.storage.workspace import Workspace
from segtrial.tracking.store import Store
from tests.support import tiny

FLOWS = ("train", "compare", "validate", "tune", "predict", "retrain")
RESULTS = {
    "segtrial.data.summary": ["CheckResult"],
    "segtrial.evaluation.results": [
        *("Champion", "CompareResult", "RetrainResult", "ScoreResult", "TrainResult", "ValidateResult"),
    ],
    "segtrial.evaluation.sweep": ["TuneResult"],
    "segtrial.prediction.predict": ["Predictions"],
}


def importable_names():
    """`module name` for each public name that a module defines."""
    root = Path(segtrial.__file__).parent
    for path in sorted(root.rglob("*.py")):
        module = ".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__")
        for node in ast.parse(path.read_text(encoding="utf-8")).body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                names = [node.name]
            elif isinstance(node, ast.Assign | ast.AnnAssign):
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                stored = [part for target in targets for part in ast.walk(target) if isinstance(part, ast.Name)]
                names = [part.id for part in stored if isinstance(part.ctx, ast.Store)]
            else:
                names = []
            # Loggers and type variables are each module's own affair.
            private = ("logger", "T", "Item", "Result")
            yield from (f"{module} {name}" for name in names if not name.startswith("_") and name not in private)


def declared():
    """The functions of `api`, the flows, the flags, the settings with their defaults, and the results' fields."""
    for name in api.__all__:
        yield f"api {name}"
        if inspect.isfunction(offered := getattr(api, name)):
            yield from _parameters(f"api {name}", offered)
    for name in FLOWS:
        flow = getattr(importlib.import_module(f"segtrial.flows.{name}"), f"{name}_flow")
        yield from _parameters(f"flow {flow.name}", flow.fn)
    yield from _flags(main.app, "flag")
    settings = load_settings()
    yield from (f"setting {key}" for key in _fields(type(settings)))
    yield from (f"default {key} = {value}" for key, value in _leaves(to_jsonable_python(settings)))
    for kind in (api.WindowChange, *(getattr(importlib.import_module(m), n) for m in RESULTS for n in RESULTS[m])):
        yield from (f"field {kind.__name__} {key}" for key in _fields(kind))


def observed(data, root):
    """Run the commands, and list the keys that they print and that they log. It leaves the champion `kept`."""
    (file := root / "settings.yaml").write_text(to_yaml(tiny(steps=100, epoch_steps=50, batch=2, name="kept")))
    champion, one_window = "models:/kept@champion", ["--roi", "16,16,16", "--overlap", "0.5", "--window-batch", "4"]
    commands = {
        "check": [data],
        "init": [data, "-c", file, "--out", root / "plan.yaml"],
        "retrain": [data, "-c", file, "retrain.minimum_dice=0", "retrain.settle_seconds=0"],
        "train": [data, "-c", file],
        "compare": [data, "-c", file, "--labelled", "2", "--methods", "mean-teacher,supervised", "--name", "other"],
        "validate": [champion, data],
        "tune": [champion, data, *one_window],
        "predict": [champion, data / "images", root / "masks"],
        "score": [root / "masks", data / "labels"],
        "export": [champion, root / "export"],
        "clean": ["--dry-run"],
    }
    printed = {}
    for command, arguments in commands.items():
        with redirect_stdout(io.StringIO()) as out:
            code = main.run([command, *map(str, arguments), "--workspace", str(root / "workspace"), "--json"])
        assert code == 0, out.getvalue()
        printed[command] = json.loads(out.getvalue())
        yield from (f"json {command} {key}" for key, _ in _leaves(printed[command]))
    client = Store.open(Workspace(root / "workspace")).client
    runs = {command: printed[command] for command in ("train", "compare", "validate", "tune")}
    for kind, result in (runs | {"semi-supervised": printed["compare"]["runs"][0]}).items():
        logged = client.get_run(result["run_id"]).data
        for part in ("params", "metrics", "tags"):
            # Only a checkout has a commit, and only a run of over a second is sure to be sampled.
            keys = [key for key in getattr(logged, part) if key != "mlflow.source.git.commit"]
            yield from (f"mlflow {kind} {part} {key}" for key in keys if kind == "train" or "system/" not in key)
        yield from (f"mlflow {kind} artifact {file.path}" for file in client.list_artifacts(result["run_id"]))
    yield from (f"mlflow version tag {key}" for key in client.get_model_version("kept", "1").tags)


def _flags(app, prefix):
    for name in (name for name in app if not name.startswith("-")):
        if app[name].default_command is None:
            yield from _flags(app[name], f"{prefix} {name}")
            continue
        for argument in app[name].assemble_argument_collection():
            yield from (f"{prefix} {name} {flag}" for flag in argument.names if flag.startswith("-"))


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


def _fields(kind, prefix=""):
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        for name, field in kind.model_fields.items():
            yield prefix + name
            yield from _fields(field.annotation, f"{prefix}{name}.")
    for argument in get_args(kind):
        yield from _fields(argument, prefix)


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
