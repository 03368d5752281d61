"""Open a `.keras` or `.onnx` file without running any code from it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from segtrial.errors import FileError
from segtrial.machine import usable_cores
from segtrial.networks.runtime import keras, tf

SUFFIXES = (".keras", ".onnx")
MAX_MODEL_BYTES = 4 * 2**30


@dataclass(frozen=True)
class Runtime:
    shape: tuple[int | None, ...]
    """The shape of its one input, with None for any size."""
    run: Callable[[np.ndarray], np.ndarray]
    """Returns the first output. In a deeply supervised network, that is the one with the highest resolution."""


def open_runtime(path: Path) -> Runtime:
    if not path.is_file():
        raise FileError(path, "does not exist. Check the path.")
    if path.stat().st_size > MAX_MODEL_BYTES:
        raise FileError(path, f"is over the limit of {MAX_MODEL_BYTES // 2**30} GB for a model. Check the path.")
    try:
        shapes, run = _keras(path) if path.suffix.lower() == ".keras" else _onnx(path)
    except FileError:
        raise
    except Exception as error:  # Each runtime has exceptions of its own.
        raise FileError(
            path,
            f"cannot be loaded ({str(error)[:200]}). segtrial runs no code from a model file: save it with "
            "built-in layers only, and no Lambda layer, or export it to ONNX.",
        ) from error
    if len(shapes) != 1 or len(shapes[0]) != 5:
        raise FileError(path, f"takes {shapes}. segtrial needs a 3D model with one input of five axes.")
    shape = tuple(side if isinstance(side, int) and side > 0 else None for side in shapes[0])
    return Runtime(shape, _in_batches_of(shape[0], run) if shape[0] else run)


def _keras(path: Path) -> tuple[list, Callable]:
    model = keras.saving.load_model(path, compile=False, safe_mode=True)
    traced = tf.function(lambda windows: tf.nest.flatten(model(windows, training=False))[0], autograph=False)
    return [tuple(tensor.shape) for tensor in model.inputs], lambda windows: traced(windows).numpy()


def _onnx(path: Path) -> tuple[list, Callable]:
    try:
        import onnxruntime
    except ImportError:
        raise FileError(path, "needs ONNX Runtime. Install segtrial with its `onnx` extra.") from None
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = usable_cores(), 4
    local = [name for name in onnxruntime.get_available_providers() if name.startswith(("CUDA", "CPU"))]
    session = onnxruntime.InferenceSession(path, options, local)
    inputs, output = session.get_inputs(), session.get_outputs()[0].name
    return [tuple(each.shape) for each in inputs], lambda windows: session.run([output], {inputs[0].name: windows})[0]


def _in_batches_of(size: int, run: Callable) -> Callable:
    """Let a model with a fixed batch size take any number of windows. The last batch is filled with repeats."""

    def predict(windows: np.ndarray) -> np.ndarray:
        batches = math.ceil(len(windows) / size)
        filled = np.resize(windows, (batches * size, *windows.shape[1:]))
        return np.concatenate([run(part) for part in np.split(filled, batches)])[: len(windows)]

    return predict
