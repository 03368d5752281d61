"""The source code behind a plug-in's function. It is logged with a run, and is part of the run's identity."""

import ast
import importlib.util
import inspect
import linecache
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from segtrial.plugins.faults import is_library

_KEPT = "segtrial_sources"


def sources(function: Callable[..., Any]) -> dict[str, str]:
    """Texts by file name: the function's module, and the user's own modules that it imports.

    A function of a script, a notebook or another function has no module to itself. It is represented by its own
    text, with the functions, classes and values that it refers to.
    """
    # Kept on the function, so that they travel with it to other processes, and no later edit changes them.
    if not hasattr(function, _KEPT):
        setattr(function, _KEPT, _read(function))
    return getattr(function, _KEPT)


def refresh_sources(function: Callable[..., Any]) -> None:
    """Read them now. For a notebook's function that is again, since the cells that it refers to may have changed."""
    if _is_loose(function):
        vars(function).pop(_KEPT, None)
    sources(function)


def _is_loose(thing: Any) -> bool:
    return getattr(thing, "__module__", "") == "__main__" or "<" in getattr(thing, "__qualname__", "")


def _read(function: Callable[..., Any]) -> dict[str, str]:
    package = function.__module__.partition(".")[0]
    texts: dict[str, str] = {}
    if _is_loose(function):
        parts: dict[str, str] = {}
        _add_thing(function.__name__, function, parts, texts)
        texts[f"{function.__name__}.py"] = "\n".join(parts.values())
    else:
        _add_module(sys.modules[function.__module__], package, texts)
    return texts


def _add_module(module: ModuleType, package: str, texts: dict[str, str]) -> None:
    """Libraries are left out, but not the rest of the plug-in's own package when that is installed."""
    file = vars(module).get("__file__") or ""
    if not file.lower().endswith(".py") or (is_library(file) and module.__name__.partition(".")[0] != package):
        return
    name = "/".join(Path(file).parts[-1 - module.__name__.count(".") - file.endswith("__init__.py") :])
    if name not in texts:
        texts[name] = "".join(linecache.getlines(file))
        for imported in _imported(texts[name], module):
            _add_module(imported, package, texts)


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


def _add_thing(name: str, thing: Any, parts: dict[str, str], texts: dict[str, str]) -> None:
    """Add what a loose function refers to by `name`: its text to `parts`, or the files of its module to `texts`."""
    if name in parts:
        return
    if isinstance(thing, ModuleType):
        _add_module(thing, "", texts)
    elif not (inspect.isclass(thing) or inspect.isroutine(inspect.unwrap(thing))):
        shown = getattr(thing, "__dict__", thing) if type(thing).__repr__ is object.__repr__ else thing
        parts[name] = f"{name} = {re.sub(r' at 0x[0-9a-f]+', '', repr(shown))}\n"
    elif not _is_loose(thing := inspect.unwrap(thing)):
        if module := sys.modules.get(getattr(thing, "__module__", "")):
            _add_module(module, "", texts)
    elif inspect.isclass(thing):
        parts[name] = f"class {thing.__name__}:\n"
        for member, value in vars(thing).items():
            if inspect.isfunction(value) or not member.startswith("_"):
                _add_thing(f"{name}.{member}", value, parts, texts)
    elif inspect.isfunction(thing):
        parts[name] = _text_of(thing)
        for used, value in _referred_to(thing).items():
            _add_thing(used, value, parts, texts)


def _referred_to(function: Any) -> dict[str, Any]:
    found = {name: function.__globals__[name] for name in _names(function.__code__) if name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell is still empty.
            found[name] = cell.cell_contents
    # Defaults such as `weight=weight` are not in the text.
    return found | {f"{function.__name__}_default_{i}": value for i, value in enumerate(function.__defaults__ or ())}


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _text_of(function: Any) -> str:
    try:
        return inspect.getsource(function)
    except OSError:
        # Python keeps no text of what is typed at its prompt, so the compiled form must stand for it.
        return f"# {function.__name__}, as compiled: {_compiled(function.__code__)}\n"


def _compiled(code: CodeType) -> tuple:
    constants = [_compiled(each) if isinstance(each, CodeType) else each for each in code.co_consts]
    return code.co_code.hex(), code.co_names, constants
