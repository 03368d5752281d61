"""The floating-point type in which this machine convolves fastest."""

import functools
import math
import time

from segtrial.networks.runtime import tf
from segtrial.networks.spec import Abilities
from segtrial.system.machine import processor_flags

_INSTRUCTIONS = {"avx512_bf16", "amx_bf16"}
_TRIES = 12


def training_precision(asked: str, abilities: Abilities) -> str:
    """The number type to train in, for the `precision` setting."""
    if asked != "auto":
        return asked
    return fastest_precision() if abilities.half_precision else "float32"


@functools.cache
def fastest_precision() -> str:
    if gpus := tf.config.get_visible_devices("GPU"):
        details = [tf.config.experimental.get_device_details(gpu) for gpu in gpus]
        return gpu_precision(min(each.get("compute_capability", (0, 0)) for each in details))
    # Without these instructions bfloat16 is emulated, so it is not worth timing.
    if not _INSTRUCTIONS & processor_flags():
        return "float32"
    operands = {
        name: (tf.ones([2, 12, 12, 12, 64], name), tf.ones([3, 3, 3, 64, 64], name)) for name in ("float32", "bfloat16")
    }
    fastest = dict.fromkeys(operands, math.inf)
    # Time the two types alternately and keep the best of many short tries, so that other programs cannot skew this.
    for _ in range(_TRIES):
        for name, (images, kernel) in operands.items():
            started = time.perf_counter()
            tf.nn.conv3d(images, kernel, [1] * 5, "SAME").numpy()
            fastest[name] = min(fastest[name], time.perf_counter() - started)
    return min(fastest, key=fastest.__getitem__)


def gpu_precision(capability: tuple[int, int]) -> str:
    """Tensor cores came with NVIDIA's compute capability 7.0, and bfloat16 with 8.0."""
    if capability >= (8, 0):
        return "bfloat16"
    if capability >= (7, 0):
        return "float16"
    return "float32"


def full_precision_product(a: tf.Tensor, b: tf.Tensor, transpose_a: bool = False) -> tf.Tensor:
    """`tf.matmul` of two float32 matrices that a GPU may not round to TF32. It works only in code that XLA compiles.

    TensorFlow's own switch is for the whole process, and would slow down users' float32 networks.
    """
    from tensorflow.compiler.tf2xla.python import xla
    from tensorflow.compiler.xla.xla_data_pb2 import DotDimensionNumbers, PrecisionConfig

    axes = DotDimensionNumbers(lhs_contracting_dimensions=[0 if transpose_a else 1], rhs_contracting_dimensions=[0])
    product = xla.dot_general(a, b, axes, PrecisionConfig(operand_precision=[PrecisionConfig.HIGHEST] * 2))
    return tf.ensure_shape(product, [a.shape[1 if transpose_a else 0], b.shape[1]])
