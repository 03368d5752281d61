"""The methods, losses and networks that this process knows. Built-in ones and users' own use the same decorators."""

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar, cast

from segtrial.errors import InputError
from segtrial.plugins.faults import fault_at, faults_of, place_of

Kind = Literal["method", "loss", "network"]
Function = TypeVar("Function", bound=Callable[..., Any])

ENTRY_POINTS = "segtrial.plugins"
BUILT_IN: dict[Kind, tuple[str, ...]] = {
    "method": ("supervised", "mean-teacher", "mixmatch", "copy-paste", "self-training"),
    "loss": ("dice-ce", "plain-dice-ce"),
    "network": ("unet", "resnet18"),
}
"""Settings are checked against these names without TensorFlow, which their definitions need.

Those are added when `training.methods` and `networks.builders` are imported.
"""
_TAKEN = "the {} is defined already, in {}. Give it another name."
_NAME = r"[A-Za-z][\w.-]{0,49}"


@dataclass(frozen=True)
class Definition:
    kind: ClassVar[Kind]
    name: str
    function: Callable[..., Any]

    @property
    def built_in(self) -> bool:
        return self.name in BUILT_IN[self.kind]

    def __str__(self) -> str:
        return f"{self.kind} '{self.name}'"


@dataclass(frozen=True)
class Method(Definition):
    kind = "method"
    unlabelled: bool
    teacher: bool
    cost: float
    title: str
    whole_masks: bool = False


@dataclass(frozen=True)
class Loss(Definition):
    kind = "loss"


@dataclass(frozen=True)
class NetworkBuilder(Definition):
    kind = "network"
    multiple: tuple[int, ...]


_definitions: dict[tuple[Kind, str], Definition] = {}


def method(
    name: str,
    *,
    unlabelled: bool = False,
    teacher: bool = True,
    cost: float | None = None,
    title: str | None = None,
    whole_masks: bool = False,
) -> Callable[[Function], Function]:
    """Add a training method: a function `(context, group)` that returns named losses, whose sum is minimised.

    Args:
        name: What `--method` takes.
        unlabelled: Whether it needs unlabelled patches, which then are in `group.views`.
        teacher: Whether the teacher guides it. If so, unlabelled patches are drawn where the teacher finds foreground.
        cost: The time of a step, in supervised steps, for estimates. By default 2 with unlabelled patches, else 1.
        title: Its name in reports. By default `name` with a capital letter.
        whole_masks: Whether the teacher segments whole unlabelled scans between epochs, and `group.pseudo_labels`
            holds those masks after post-processing.
    """
    cost = cost or (2.0 if unlabelled else 1.0)

    def define(function: Callable[..., Any]) -> Definition:
        return Method(name, function, unlabelled, teacher, cost, title or name[0].upper() + name[1:], whole_masks)

    return _adding(name, define)


def loss(name: str) -> Callable[[Function], Function]:
    """Add a loss for labelled patches: a function `(logits, targets, valid)` that returns a scalar, or named ones.

    `logits` and the one-hot `targets` are float32 (batch, x, y, z, classes), with background first. `valid` is
    float32 (batch, x, y, z): 1 where a voxel counts, and 0 where it does not.
    """
    return _adding(name, lambda function: Loss(name, function))


def network(name: str, *, multiple: int | Sequence[int] = 1) -> Callable[[Function], Function]:
    """Add a network: a function `(channels, classes)` that returns a new `keras.Model`.

    The model takes (batch, x, y, z, channels) images and gives (batch, x, y, z, classes) logits.

    Args:
        name: What `network.name` takes.
        multiple: What the sides of a patch must be multiples of, as one number or one for each axis.
    """

    def define(function: Callable[..., Any]) -> Definition:
        sides = tuple(multiple) if isinstance(multiple, Sequence) else (multiple,) * 3
        if len(sides) != 3 or not all(isinstance(side, int) and 1 <= side <= 256 for side in sides):
            raise fault_at(function, f"multiple must be three whole numbers from 1 to 256; received {multiple!r}.")
        return NetworkBuilder(name, function, sides)

    return _adding(name, define)


def add(definition: Definition) -> None:
    """Register a definition. Only the module that defined a name may redefine it, as a notebook's cell does."""
    known = _definitions.get((definition.kind, definition.name))
    if definition.built_in:
        if not definition.function.__module__.startswith("segtrial."):
            raise fault_at(definition.function, _TAKEN.format(definition, "segtrial"))
    elif known and not _same_origin(known.function, definition.function):
        raise fault_at(definition.function, _TAKEN.format(definition, place_of(known.function)))
    _definitions[definition.kind, definition.name] = definition


def forget(module: str) -> None:
    """Remove all that a module has defined."""
    for definition in from_plugins():
        if definition.function.__module__ == module:
            del _definitions[definition.kind, definition.name]


def from_plugins() -> list[Definition]:
    return [definition for definition in _definitions.values() if not definition.built_in]


def names(kind: Kind) -> list[str]:
    """The built-in names, then those of the plug-ins that are loaded."""
    return [*BUILT_IN[kind], *(definition.name for definition in from_plugins() if definition.kind == kind)]


def is_known(kind: Kind, name: str) -> bool:
    if name not in names(kind):
        load_installed()
    return name in names(kind)


def require_known(kind: Kind, name: str) -> None:
    if not is_known(kind, name):
        raise InputError(f"There is no {kind} '{name}'. {choices(kind)}.")


def find(kind: Kind, name: str) -> Definition:
    require_known(kind, name)
    return _definitions[kind, name]


def find_network(name: str) -> NetworkBuilder:
    return cast(NetworkBuilder, find("network", name))


def choices(kind: Kind) -> str:
    return f"Choose {', '.join(map(repr, names(kind)))}, or load the plug-in that defines it with --plugin"


@functools.cache
def load_installed() -> None:
    """Import the plug-ins that installed packages offer as entry points."""
    for entry_point in metadata.entry_points(group=ENTRY_POINTS):
        with faults_of(f"the installed plug-in '{entry_point.name}'", entry_point.value):
            entry_point.load()


def _adding(name: str, define: Callable[[Callable[..., Any]], Definition]) -> Callable[[Function], Function]:
    if callable(name):
        raise fault_at(name, 'the decorator needs a name in brackets, as in @extend.method("mine").')

    def decorate(function: Function) -> Function:
        if not hasattr(inspect.unwrap(function), "__code__"):
            raise InputError(f"'{name}' must be a plain function; received {function!r}. Call it from a function.")
        if not (isinstance(name, str) and re.fullmatch(_NAME, name, re.ASCII)):
            raise fault_at(function, f"{name!r} cannot be a name. Use a letter, then up to 49 letters, digits or _.-")
        if name == "auto":
            raise fault_at(function, "the name 'auto' asks segtrial to choose. Give another name.")
        add(define(function))
        return function

    return decorate


def _same_origin(*functions: Callable[..., Any]) -> bool:
    """Whether the functions share a file or a module. A file may be both loaded as a plug-in and imported."""
    files = {Path(inspect.unwrap(function).__code__.co_filename).resolve() for function in functions}
    return len(files) == 1 or len({function.__module__ for function in functions}) == 1
