"""A network's variables by name."""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from segtrial.errors import InputError
from segtrial.networks.runtime import keras
from segtrial.text import first_few

Variables = dict[str, keras.Variable]


def sublayers(layer: keras.Layer, recursive: bool = True) -> list[keras.Layer]:
    # Keras has no public call for the layers inside a layer that is not a model.
    return layer._flatten_layers(include_self=False, recursive=recursive)


def named_variables(network: keras.Layer) -> Variables:
    """The weights and the random states, under names such as `first0/kernel`."""
    named: Variables = {}
    seen: set[int] = set()
    uses: Counter[str] = Counter()
    for name, variable in _walk(network, ""):
        # A layer may be used in two places, and two may have one name.
        if id(variable) not in seen:
            seen.add(id(variable))
            uses[name] += 1
            named[name if uses[name] == 1 else f"{name}#{uses[name]}"] = variable
    return named


def named_weights(network: keras.Layer) -> Variables:
    weights = set(map(id, network.weights))
    return {name: variable for name, variable in named_variables(network).items() if id(variable) in weights}


def values_of(variables: Variables) -> dict[str, np.ndarray]:
    return {name: np.asarray(variable.numpy()) for name, variable in variables.items()}


def assign(variables: Variables, values: Mapping[str, np.ndarray]) -> None:
    expected = {f"{name} {tuple(variable.shape)}" for name, variable in variables.items()}
    received = {f"{name} {value.shape}" for name, value in values.items()}
    if expected != received:
        raise InputError(
            f"The stored weights do not fit the network. Only the network has: "
            f"{first_few(sorted(expected - received), 3) or 'nothing'}. Only the file has: "
            f"{first_few(sorted(received - expected), 3) or 'nothing'}. If a plug-in builds it, give the version that "
            "trained these weights. Otherwise copy the file again."
        )
    for name, variable in variables.items():
        variable.assign(values[name])


def _walk(layer: keras.Layer, prefix: str) -> Iterator[tuple[str, keras.Variable]]:
    """Inner layers come first, so that a variable is met first under the layer that owns it."""
    for inner in sublayers(layer, recursive=False):
        yield from _walk(inner, f"{prefix}{inner.name}/")
    yield from ((prefix + variable.name, variable) for variable in layer.variables)
