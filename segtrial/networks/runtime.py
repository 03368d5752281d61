"""TensorFlow and Keras, imported with the settings that they read only once."""

import ctypes
import functools
import os
import platform
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from segtrial.system.machine import usable_cores
from segtrial.system.start_up import without_keras_extras

# TensorFlow leaves oneDNN off on some processors, where convolutions are then several times slower.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Dedicated threads launch the GPU's kernels, so that the input pipeline cannot delay them.
os.environ.setdefault("TF_GPU_THREAD_MODE", "gpu_private")
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
os.environ["KERAS_BACKEND"] = "tensorflow"


@contextmanager
def _without_start_up_notices() -> Iterator[None]:
    """Hide the notices that TensorFlow's libraries write to stderr on import, before any log level applies."""
    saved = os.dup(2)
    with tempfile.TemporaryFile() as held:
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(saved, 2)
            os.close(saved)
            held.seek(0)
            os.write(2, b"".join(line for line in held if not re.match(rb"I\d{4} |WARNING: All log", line)))


with _without_start_up_notices(), without_keras_extras():
    import keras
    import tensorflow as tf

__all__ = ["MEMORY_ERRORS", "fused", "has_gpu", "keras", "tf"]

MEMORY_ERRORS = (tf.errors.ResourceExhaustedError, MemoryError)

# Each run traces its own network once. TensorFlow mistakes that for one function being retraced, and would warn.
tf.get_logger().addFilter(lambda record: "triggered tf.function retracing" not in record.getMessage())

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


def has_gpu() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))


def fused(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a small function with XLA, unless it is called from code that XLA compiles as a whole.

    Inside such code, the gradient of a second compiled function makes TensorFlow take all the inputs for constants,
    and so compile the whole again at every step.
    """
    compiled = tf.function(function, jit_compile=True, autograph=False)

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        inside_xla = tf.inside_function() and tf.__internal__.get_enclosing_xla_context() is not None
        return (function if inside_xla else compiled)(*arguments, **options)

    return call


def _keep_freed_memory() -> None:
    """Make malloc keep freed memory. Each step allocates the same tensors, and new memory costs page faults."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
        libc.mallopt(_M_TOP_PAD, 64 * 2**20)


def release_free_memory() -> None:
    """Give back what malloc has kept, so that later work shows in the process's size."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _fit_threads() -> None:
    """Limit TensorFlow to the usable cores. By itself it counts the affinity mask's cores, and ignores CPU quotas."""
    # If a notebook has already used TensorFlow, the thread count can no longer be changed, and is left as it is.
    with suppress(RuntimeError):
        if "TF_NUM_INTRAOP_THREADS" not in os.environ:
            tf.config.threading.set_intra_op_parallelism_threads(usable_cores())


_keep_freed_memory()
_fit_threads()
