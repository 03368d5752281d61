"""A Keras model as plain data, from which it is rebuilt without the code that made it."""

import json
from collections.abc import Iterator
from typing import Any

from segtrial.errors import InputError
from segtrial.networks import conv3d
from segtrial.networks.runtime import keras
from segtrial.text import first_few

_MODELS = {("keras", "Sequential"), ("keras", "DTypePolicy"), ("keras.src.models.functional", "Functional")}
_MODULES = {
    *(f"keras.{name}" for name in ("layers", "initializers", "regularizers", "constraints")),
    # What `x + y` and the functions of `keras.ops` leave in a model.
    *(f"keras.src.ops.{name}" for name in ("numpy", "nn", "math", "image", "linalg", "core")),
}
_REFUSED = {
    *("Lambda", "TorchModuleWrapper", "JaxLayer", "FlaxLayer", "TFSMLayer"),
    *("StringLookup", "IntegerLookup", "TextVectorization"),
    *("Map", "Scan", "AssociativeScan", "WhileLoop", "ForiLoop", "Switch", "Cond", "VectorizedMap"),
}
"""These are Keras's own, but they call functions or open files that the description names."""
_VALUES = {f"__{name}__" for name in ("keras_tensor", "tuple", "slice", "ellipsis", "numpy", "tensor")}


def describe(model: keras.Model) -> dict[str, Any]:
    """Serialise a model's layers without their weights. `foreign_parts` tells whether it can be rebuilt."""
    text = json.dumps(keras.saving.serialize_keras_object(model))
    return json.loads(text, object_hook=_as_built_in)


def foreign_parts(description: Any) -> list[str]:
    """The names of all that is in it besides Keras's built-in layers."""
    return sorted({_name(part) for part in _parts(description) if not _is_built_in(part)})


def rebuild(description: dict[str, Any]) -> keras.Model:
    """Rebuild a model from built-in layers only. Keras's safe mode alone would still import the modules named."""
    if foreign := foreign_parts(description):
        raise InputError(
            f"The model's network names {first_few(foreign)}, and segtrial runs no code from a model. "
            "Its model.json was altered; copy the model again."
        )
    try:
        # Keras changes what it is given.
        return keras.saving.deserialize_keras_object(json.loads(json.dumps(description)), safe_mode=True)
    except Exception as error:  # Each layer has checks of its own.
        raise InputError(
            f"Keras {keras.__version__} cannot rebuild the model's network ({str(error)[:200]}). "
            "Copy the model again, or install the Keras that its requirements.txt names."
        ) from error


def _as_built_in(part: dict[str, Any]) -> dict[str, Any]:
    if (part.get("module"), part.get("class_name")) == (conv3d.__name__, "Conv3D"):
        part = part | {"module": "keras.layers", "registered_name": None}
    # The first is a memory address, which would differ from run to run. segtrial compiles no model.
    return {key: value for key, value in part.items() if key not in ("shared_object_id", "compile_config")}


def _parts(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        if "class_name" in value:
            yield value
        value = list(value.values())
    if isinstance(value, list):
        for inner in value:
            yield from _parts(inner)


def _is_built_in(part: dict[str, Any]) -> bool:
    module, name = str(part.get("module")), str(part["class_name"])
    if name in _VALUES:
        return True
    # Keras looks a registered name up first, and takes the name of a function from the part's settings.
    plain = part.get("registered_name") in (None, name) and name.isidentifier() and name[0].isupper()
    return plain and name not in _REFUSED and (module in _MODULES or (module, name) in _MODELS)


def _name(part: dict[str, Any]) -> str:
    return str(part.get("config") if part["class_name"] == "function" else part["class_name"]).strip("_")
