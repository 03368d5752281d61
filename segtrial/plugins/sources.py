"""The source code behind a plug-in's function. It is logged with a run, and is part of the run's identity."""

import ast
import dis
import functools
import importlib.util
import inspect
import linecache
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from segtrial.errors import FileError
from segtrial.plugins.faults import is_library

_SOURCES, _RECEIVED = "segtrial_sources", "segtrial_received"

_imported_texts: dict[str, tuple[ModuleSpec, str]] = {}
"""Each imported file's text when it was first seen. `importlib.reload` gives its module a new spec."""


def sources(function: Callable[..., Any]) -> dict[str, str]:
    """Return the source of a function's module, and of the user's own modules that it imports, by file name.

    A function of a script, a notebook or another function has no module to itself. It is represented by its own
    text, with the functions, classes and values that it refers to.
    """
    # Kept on the function, so that they travel with it to other processes, and no later edit changes them.
    if not hasattr(function, _SOURCES):
        refresh_sources(function)
    return getattr(function, _SOURCES)


def refresh_sources(function: Callable[..., Any]) -> None:
    """Read a function's sources again, since a notebook's cell may have been run again, or a module reloaded."""
    if hasattr(function, _RECEIVED):
        return
    collector = _SourceCollector(function.__module__.partition(".")[0])
    collector.add(function.__name__, function)
    if collector.definitions:
        collector.files[f"{function.__name__}.py"] = "\n".join(collector.definitions.values())
    setattr(function, _SOURCES, collector.files)


def mark_received(function: Callable[..., Any]) -> None:
    """Keep the texts that came with a script's function. This process cannot read a notebook's cells for itself."""
    if not _is_importable(function):
        setattr(function, _RECEIVED, True)


class _SourceCollector:
    """Collects the source of all that a function refers to. Libraries are left out, but for the plug-in's `package`."""

    def __init__(self, package: str) -> None:
        self.package = package
        self.files: dict[str, str] = {}
        self.definitions: dict[str, str] = {}
        """The text of each thing that no importable file defines, by the name under which it is used."""
        self._entered: list[Any] = []

    def add(self, name: str, thing: Any) -> None:
        if isinstance(thing, ModuleType):
            self._add_module(thing)
        elif _is_importable(thing):
            self._add_module(sys.modules[thing.__module__])
        elif not any(thing is each for each in self._entered):
            text, parts = _text_and_parts(name, thing)
            self.definitions.setdefault(f"{name} {text}", text)
            if parts:
                self._entered.append(thing)
            for part_name, part in parts.items():
                self.add(part_name, part)

    def _add_module(self, module: ModuleType) -> None:
        file = vars(module).get("__file__") or ""
        own_package = module.__name__.partition(".")[0] == self.package
        if not file.lower().endswith(".py") or (is_library(file) and not own_package):
            return
        folders = module.__name__.count(".")
        if Path(file).name == "__init__.py":
            folders += 1
        name = Path(file).relative_to(Path(file).parents[folders]).as_posix()
        if name not in self.files:
            self.files[name] = _text_of_module(module, file)
            for imported in _imported(self.files[name], module):
                self._add_module(imported)


def _is_importable(thing: Any) -> bool:
    """Whether it is a function or class at the top of a module other than the running script."""
    if not (inspect.isclass(thing) or inspect.isroutine(inspect.unwrap(thing))):
        return False
    module = getattr(thing, "__module__", None)
    return module != "__main__" and module in sys.modules and "<" not in getattr(thing, "__qualname__", "")


def _text_and_parts(name: str, thing: Any) -> tuple[str, dict[str, Any]]:
    """Return an object's own text, and the objects that it is made of or refers to, by name."""
    if inspect.isfunction(function := inspect.unwrap(thing)):
        return _text_of_function(function), _referred_to(function)
    if isinstance(thing, property):
        return "", {name: thing.fget}
    if inspect.ismethod(thing):
        return "", {name: thing.__func__, f"{name}.self": thing.__self__}
    if inspect.isclass(thing):
        members = {key: value for key, value in vars(thing).items() if inspect.isfunction(value) or key[0] != "_"}
        text, parts = f"class {thing.__name__}:\n", members | {"bases": thing.__bases__}
    elif isinstance(thing, functools.partial):
        text, parts = f"{name} = partial\n", {"func": thing.func, "args": thing.args, **thing.keywords}
    elif type(thing).__repr__ is object.__repr__:
        text, parts = f"{name} = {type(thing).__name__}()\n", {"class": type(thing), **getattr(thing, "__dict__", {})}
    else:
        text = f"{name} = {re.sub(r' at 0x[0-9a-f]+', '', repr(thing))}\n"
        if isinstance(thing, dict | list | tuple):
            items = thing.items() if isinstance(thing, dict) else enumerate(thing)
            parts = {str(key): item for key, item in items if not isinstance(item, int | float | str)}
        else:
            parts = {} if type(thing).__module__ == "builtins" else {"class": type(thing)}
    return text, {f"{name}.{key}": part for key, part in parts.items()}


def _text_of_module(module: ModuleType, file: str) -> str:
    if module.__spec__ is None:
        # A plug-in's own file, whose text was put there when it was run.
        return "".join(linecache.getlines(file))
    text = importlib.util.decode_source(Path(file).read_bytes()) if Path(file).exists() else None
    spec, first_text = _imported_texts.get(file, (None, ""))
    if spec is not module.__spec__:
        _imported_texts[file] = (module.__spec__, text or "")
    elif text not in (None, first_text):
        raise FileError(
            file, "has changed since Python imported it. Restart Python, or reload it with importlib.reload."
        )
    return _imported_texts[file][1]


def _imported(text: str, module: ModuleType) -> Iterator[ModuleType]:
    for node in ast.parse(text).body:
        for statement in ast.walk(node) if isinstance(node, ast.If | ast.Try) else [node]:
            if isinstance(statement, ast.Import):
                names = [alias.name for alias in statement.names]
            elif isinstance(statement, ast.ImportFrom):
                relative = "." * statement.level + (statement.module or "")
                base = importlib.util.resolve_name(relative, module.__package__) if module.__package__ else relative
                names = [base, *(f"{base}.{alias.name}" for alias in statement.names)]
            else:
                names = []
            yield from (sys.modules[name] for name in names if name in sys.modules)


def _referred_to(function: Any) -> dict[str, Any]:
    used = _global_names(function.__code__)
    found = {name: function.__globals__[name] for name in used if name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell is still empty.
            found[name] = cell.cell_contents
    # The value of a default such as `weight=weight` is not in the text.
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.default is not parameter.empty:
            found[f"{function.__name__}.{name}"] = parameter.default
    return found


def _global_names(code: CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


def _text_of_function(function: Any) -> str:
    try:
        return inspect.getsource(function)
    except OSError:
        # Python keeps no text of what is typed at its prompt. Without the bytecode in its place, an edited function
        # would count as unchanged, and the old function's run would be reused.
        return f"# {function.__name__}, as compiled: {_compiled(function.__code__)}\n"


def _compiled(code: CodeType) -> tuple:
    constants = [_compiled(each) if isinstance(each, CodeType) else each for each in code.co_consts]
    return code.co_code.hex(), code.co_names, constants
