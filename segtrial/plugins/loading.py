"""Run a plug-in's file or import its module, and hand what is loaded on to another process."""

import hashlib
import importlib
import importlib.util
import linecache
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Self

import cloudpickle

from segtrial.errors import FileError, InputError
from segtrial.plugins import catalogue
from segtrial.plugins.faults import faults_of
from segtrial.plugins.sources import mark_received, refresh_sources, sources
from segtrial.text import read_text

SERVED = "SEGTRIAL_PLUGINS"
"""The variable in which `segtrial up` names its plug-ins, one a line, for the runs that it starts."""

_FILE_MODULE = "segtrial_plugin_"

_loaded: dict[str, str | None] = {}
"""Each file with the text that it had when it was run, and each module with None."""
_served_errors: list[InputError] = []


def is_file(plugin: str) -> bool:
    return plugin.lower().endswith(".py") or not all(part.isidentifier() for part in plugin.split("."))


def absolute(plugin: str | Path, folder: Path = Path()) -> str:
    """A file's full path, with a relative one starting at `folder`. A module's name stays as it is."""
    plugin = str(plugin)
    return str((folder / Path(plugin).expanduser()).resolve()) if is_file(plugin) else plugin


def load(*plugins: str | Path) -> tuple[str, ...]:
    """Load Python files or importable modules, and return their full names. A file that has changed is run again."""
    names = tuple(dict.fromkeys(map(absolute, plugins)))
    for name in names:
        if is_file(name):
            _run_file(name, read_text(Path(name)))
        else:
            _import(name)
    for definition in catalogue.from_plugins():
        refresh_sources(definition.function)
    return names


def load_served() -> None:
    """Load the plug-ins of `segtrial up`. An error is kept until `require_loaded` raises it inside a flow.

    A plug-in that was broken after `up` began would otherwise stop the flows from being imported.
    """
    _served_errors.clear()
    for plugin in os.environ.get(SERVED, "").splitlines():
        try:
            load(plugin)
        except InputError as error:
            _served_errors.append(error)


def require_loaded(plugins: Iterable[str]) -> None:
    """Refuse plug-ins that are not loaded yet. Flows load none, as anyone who reaches Prefect can set their names."""
    if _served_errors:
        raise _served_errors[0]
    if missing := [plugin for plugin in plugins if absolute(plugin) not in _loaded]:
        raise InputError(
            f"The plug-in {missing[0]} is not loaded, and a flow never loads code that its settings name. "
            "Start `segtrial up` with --plugin, or in Python call `extend.load` first."
        )


def require_sendable(definitions: Iterable[catalogue.Definition]) -> None:
    """Refuse a definition that a `Snapshot` would leave out."""
    for definition in definitions:
        if error := _pickling_error(definition):
            raise InputError(
                f"The {definition} cannot be sent to another process ({error}). Put it in a file of its own, "
                "and name that in the `plugins` setting."
            ) from error


@dataclass(frozen=True)
class Snapshot:
    """The plug-ins of one process, in a form that another can load. Later edits to their files do not reach it."""

    loaded: dict[str, str | None]
    import_path: list[str]
    definitions: bytes
    """Pickled. Those of a script or notebook, which no other process can import, are in it whole."""

    @classmethod
    def take(cls) -> Self:
        definitions = [each for each in catalogue.from_plugins() if not _pickling_error(each)]
        import_path = [str(Path(entry).absolute()) for entry in sys.path] if definitions else []
        return cls(dict(_loaded), import_path, cloudpickle.dumps(definitions))

    def load(self) -> None:
        sys.path += [entry for entry in self.import_path if entry not in sys.path]
        for name, text in self.loaded.items():
            if text is None:
                _import(name)
            else:
                _run_file(name, text)
        with faults_of("a plug-in", "In another process"):
            definitions = cloudpickle.loads(self.definitions)
        for definition in definitions:
            mark_received(definition.function)
            catalogue.add(definition)


def unload() -> None:
    """Forget what files and scripts have defined. Imported modules stay, as Python would not run them again."""
    for definition in catalogue.from_plugins():
        module = definition.function.__module__
        if module == "__main__" or module.startswith(_FILE_MODULE):
            catalogue.forget(module)
    _loaded.clear()
    _served_errors.clear()


def _pickling_error(definition: catalogue.Definition) -> Exception | None:
    # Read first, so that they are pickled with the function.
    sources(definition.function)
    try:
        cloudpickle.dumps(definition)
    except Exception as error:  # Any object may refuse, in any way.
        return error
    return None


def _run_file(file: str, text: str) -> None:
    if _loaded.get(file) == text:
        return
    # Not under the file's own name, which may be that of a library or of another plug-in.
    module = ModuleType(_FILE_MODULE + hashlib.sha256(os.fsencode(file)).hexdigest()[:12])
    module.__file__ = file
    _loaded.pop(file, None)
    catalogue.forget(module.__name__)
    # As in a script, the modules beside it can be imported. They come last, so that none hides a library.
    if (folder := str(Path(file).parent)) not in sys.path:
        sys.path.append(folder)
    sys.modules[module.__name__] = module
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    before = catalogue.from_plugins()
    try:
        with faults_of("the plug-in", file):
            exec(compile(text, file, "exec", dont_inherit=True), vars(module))
    except FileError:
        catalogue.forget(module.__name__)
        raise
    if catalogue.from_plugins() == before:
        raise FileError(file, "defines no method, loss or network. Decorate a function, as docs/extending.md shows.")
    _loaded[file] = text


def _import(module: str) -> None:
    if module in _loaded:
        return
    if not importlib.util.find_spec(module.partition(".")[0]):
        raise InputError(
            f"The plug-in '{module}' is not an installed module. Install it, or give its file, ending in .py."
        )
    with faults_of("the plug-in", module):
        importlib.import_module(module)
    _loaded[module] = None
