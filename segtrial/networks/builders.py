"""From a network's spec to a Keras layer."""

import logging
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from segtrial.errors import InputError
from segtrial.networks import conv3d
from segtrial.networks.description import describe, foreign_parts, rebuild
from segtrial.networks.resnet import resnet18
from segtrial.networks.runtime import has_gpu, keras, tf
from segtrial.networks.spec import NetworkSpec
from segtrial.networks.unet import unet
from segtrial.networks.weights import assign, named_weights, sublayers, values_of
from segtrial.plugins import catalogue
from segtrial.plugins.faults import fault_at, faults_in, place_of
from segtrial.settings import RESNET, UNET
from segtrial.text import first_few

logger = logging.getLogger(__name__)

_SAMPLED_LOGITS = 32

catalogue.network(UNET)(unet)
catalogue.network(RESNET)(resnet18)


def build(
    spec: NetworkSpec,
    shape: Sequence[int],
    classes: int,
    *,
    seed: int = 0,
    sliced: bool = True,
    precision: str = "float32",
) -> keras.Layer:
    """A new network with random weights, for inputs of `shape`, which is (x, y, z, channels)."""
    builder = catalogue.find_network(spec.name)
    if builder.built_in:
        network = builder.function(spec, shape[-1], classes, sliced, precision)
        network.initialise(seed)
        return network
    with _fresh_keras(seed, precision), faults_in(builder.function, f"the {builder}"):
        model = builder.function(shape[-1], classes)
        if not isinstance(model, keras.Layer):
            raise fault_at(builder.function, f"the {builder} must return a keras.Model; it returned {model!r}.")
        # A subclassed model makes its weights at its first call.
        logits = model(tf.zeros([1, *shape]), training=False)
    expected, found = (1, *shape[:3], classes), tuple(logits.shape) if tf.is_tensor(logits) else type(logits).__name__
    if found != expected:
        raise fault_at(
            builder.function,
            f"for images of shape {(1, *shape)}, the {builder} must give one tensor of logits of shape {expected}; "
            f"it gave {found}. Correct its layers, or its `multiple`.",
        )
    return model


def build_trained(spec: NetworkSpec, shape: Sequence[int], classes: int, precision: str) -> keras.Layer:
    """The network of a saved model, ready for its weights. A plug-in's code runs only if the user has loaded it."""
    if spec.layers:
        return rebuild(spec.layers)
    if not catalogue.is_known("network", spec.name):
        raise InputError(
            f"This model's network, '{spec.name}', has layers that a plug-in defines, and segtrial runs no code from "
            "a model. Give that plug-in with --plugin, or in Python call `extend.load` first."
        )
    return build(spec, shape, classes, precision=precision)


def with_layer_description(spec: NetworkSpec, shape: Sequence[int], classes: int) -> NetworkSpec:
    """Try a plug-in's network, warn of its drawbacks, and add its description if that alone can rebuild it."""
    builder = catalogue.find_network(spec.name)
    if builder.built_in:
        return spec
    model = build(spec, shape, classes)
    if not model.trainable_weights:
        raise fault_at(builder.function, f"the {builder} has no trainable weight. Leave some layer unfrozen.")
    if set(map(id, model.weights)) & set(map(id, build(spec, shape, classes).weights)):
        raise fault_at(
            builder.function,
            f"the {builder} returns the same layers each time, so the student and the teacher would be one. "
            "Create or load the layers inside the function.",
        )
    place = f"{place_of(builder.function)}: the {builder}"
    if (slow := _slow_layers(model)) and not has_gpu():
        logger.warning(
            "%s uses Keras's %s, whose gradient is 12 to 50 times slower on processors without AVX-512. Use "
            "`extend.Conv3D`, which takes the same arguments; to upsample, put UpSampling3D before it.",
            place,
            " and ".join(slow),
        )
    if reason := _why_not_portable(model, shape):
        logger.warning("%s %s, so its model will need this plug-in to predict.", place, reason)
        return spec
    return spec.model_copy(update={"layers": describe(model)})


def sample_logits(network: keras.Layer, shape: Sequence[int]) -> tuple[float, ...]:
    """A few of the logits for a fixed image of noise. They show whether code still computes what it did."""
    rng = np.random.default_rng(0)
    logits = np.asarray(network(rng.standard_normal((1, *shape), np.float32), training=False), np.float32)
    return tuple(rng.choice(logits.ravel(), _SAMPLED_LOGITS).tolist())


@contextmanager
def _fresh_keras(seed: int, precision: str) -> Iterator[None]:
    """Seed and name new layers alike each time, then give the caller back its random numbers and dtype policy."""
    python_state, numpy_state, policy = random.getstate(), np.random.get_state(), keras.config.dtype_policy()
    # Keras numbers the layers of all models in a process in turn, and weights are stored under the layers' names.
    # The public `clear_session` would also drop the scope that mirrors the weights over several devices.
    from keras.src.utils.naming import reset_uids

    reset_uids()
    keras.utils.set_random_seed(seed)
    keras.config.set_dtype_policy(precision if precision == "float32" else f"mixed_{precision}")
    try:
        yield
    finally:
        keras.config.set_dtype_policy(policy)
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _slow_layers(model: keras.Layer) -> list[str]:
    kinds = (keras.layers.Conv3D, keras.layers.Conv3DTranspose)
    layers = [layer for layer in sublayers(model) if layer.trainable and not isinstance(layer, conv3d.Conv3D)]
    return [kind.__name__ for kind in kinds if any(isinstance(layer, kind) for layer in layers)]


def _why_not_portable(model: keras.Layer, shape: Sequence[int]) -> str | None:
    images = np.random.default_rng(0).standard_normal((1, *shape), np.float32)
    try:
        description = describe(model)
        if foreign := foreign_parts(description):
            return f"holds {first_few(foreign)}, which segtrial cannot store"
        copy = rebuild(description)
        assign(named_weights(copy), values_of(named_weights(model)))
        same = np.allclose(copy(images, training=False), model(images, training=False), rtol=1e-2, atol=1e-3)
    except Exception as error:  # A layer of the user's may refuse to be described, in any way.
        return f"cannot be stored by Keras ({' '.join(str(error).split())[:100]})"
    return None if same else "computes something else once Keras has stored it"
