"""Open a `.keras` or `.onnx` file without running any code from it. Only the runtime that it needs is imported."""

import functools
import io
import logging
import re
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from segtrial.errors import FileError
from segtrial.models.predictors import in_batches_of
from segtrial.settings import Window
from segtrial.system import nvidia
from segtrial.system.machine import usable_cores
from segtrial.text import format_size

logger = logging.getLogger(__name__)

SUFFIXES = (".keras", ".onnx")
MAX_MODEL_BYTES = 4 * 2**30
_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


@dataclass(frozen=True)
class Runtime:
    shape: tuple[int | None, ...]
    """The shape of its one input, with None for any size."""
    run: Callable[..., np.ndarray]
    """Returns the first output. In a deeply supervised network, that is the one with the highest resolution."""
    metadata: Mapping[str, str] = field(default_factory=dict)
    memory_errors: tuple[type[Exception], ...] = (MemoryError,)


def open_runtime(path: Path) -> Runtime:
    if not path.is_file():
        raise FileError(path, "does not exist. Check the path.")
    if path.stat().st_size > MAX_MODEL_BYTES:
        raise FileError(path, f"is over the limit of {MAX_MODEL_BYTES // 2**30} GB for a model. Check the path.")
    try:
        network = _keras(path) if path.suffix.lower() == ".keras" else _onnx(path)
    except FileError:
        raise
    except Exception as error:  # Each runtime has exceptions of its own.
        remedy = "If it is damaged, copy or export it again."
        if path.suffix.lower() == ".keras":
            remedy = (
                "segtrial runs no code from a model file: save it with built-in layers only, and no Lambda layer, "
                "or export it to ONNX."
            )
        raise FileError(path, f"cannot be loaded ({str(error)[:200]}). {remedy}") from error
    return replace(network, run=in_batches_of(batch, network.run)) if (batch := network.shape[0]) else network


def require_window(path: Path, window: Window, fixed_roi: tuple[int, ...] | None) -> None:
    """Refuse the settings that a network in a file cannot follow."""
    if window.roi and fixed_roi and window.roi != fixed_roi:
        raise FileError(path, f"takes only windows of {format_size(fixed_roi)}. Leave --roi out.")
    if window.half_precision:
        raise FileError(path, "runs in the precision that it was saved in. Leave window.half_precision off.")


def _keras(path: Path) -> Runtime:
    from segtrial.networks.runtime import MEMORY_ERRORS, keras, tf

    model = keras.saving.load_model(path, compile=False, safe_mode=True)
    traced = tf.function(lambda windows: tf.nest.flatten(model(windows, training=False))[0], autograph=False)
    shape = _only_shape(path, [tuple(tensor.shape) for tensor in model.inputs])
    return Runtime(shape, lambda windows: traced(windows).numpy(), memory_errors=MEMORY_ERRORS)


def onnx_session(path: Path) -> tuple[Any, str | None]:
    """Open an ONNX Runtime session, on the GPU if this process is meant to use one.

    Returns:
        The session, and the cause and the remedy if it is on the CPU although there is a GPU. Otherwise None.
    """
    if not nvidia.gpu_offered():
        return _session(path, [_CPU]), None
    if not (obstacle := _load_cuda()):
        try:
            # TF32 would round each product to 10 bits, and masks would differ from a CPU's.
            session = _session(path, [(_CUDA, {"use_tf32": "0"}), _CPU])
            if _CUDA in session.get_providers():
                return session, None
            obstacle = "ONNX Runtime could not start CUDA. Run `segtrial doctor`."
        except Exception as error:  # If the file is at fault, the CPU's session fails too, and that error is raised.
            obstacle = f"ONNX Runtime could not start CUDA ({str(error)[-200:].strip()}). Run `segtrial doctor`."
    return _session(path, [_CPU]), obstacle


def _load_cuda() -> str | None:
    """Load NVIDIA's libraries from their wheels, where ONNX Runtime would not look. Returns any obstacle."""
    import onnxruntime

    if _CUDA not in onnxruntime.get_available_providers():
        return (
            "This build of ONNX Runtime has no CUDA. On x86-64 Linux, uninstall both onnxruntime and onnxruntime-gpu, "
            "and install segtrial again with its `cuda` extra."
        )
    # It reports a failure only by printing it.
    with redirect_stdout(io.StringIO()) as printed:
        onnxruntime.preload_dlls()
    if failed := re.search(r"Failed to load (?:\S*/)?(\S+):", printed.getvalue()):
        return f"{failed[1]} cannot be loaded. Install segtrial with its `cuda` extra."
    return None


@functools.cache
def _warn_of_idle_gpu(obstacle: str) -> None:
    logger.warning(
        "This machine has an NVIDIA GPU, but ONNX files run on its CPU. %s "
        "To use the CPU without this warning, set CUDA_VISIBLE_DEVICES=-1.",
        obstacle,
    )


def _session(path: Path, providers: list) -> Any:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = usable_cores(), 4
    # Idle threads would otherwise spin, and take the cores that blend windows and write masks.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Its own fallback would move to the CPU after any error, and say so on stdout, where JSON may be expected.
    return onnxruntime.InferenceSession(path, options, providers, enable_fallback=0)


def _onnx(path: Path) -> Runtime:
    session, obstacle = onnx_session(path)
    if obstacle:
        _warn_of_idle_gpu(obstacle)
    inputs, output = session.get_inputs(), session.get_outputs()[0].name

    def run(windows: np.ndarray, **optional: np.ndarray) -> np.ndarray:
        try:
            return session.run([output], {inputs[0].name: windows, **optional})[0]
        except Exception as error:  # ONNX Runtime has no exception of its own for this.
            if re.search("Failed to allocate|bad.alloc|out of memory", str(error)):
                raise MemoryError(str(error)) from error
            raise

    shape = _only_shape(path, [tuple(each.shape) for each in inputs])
    return Runtime(shape, run, session.get_modelmeta().custom_metadata_map)


def _only_shape(path: Path, shapes: list[tuple]) -> tuple[int | None, ...]:
    if len(shapes) != 1 or len(shapes[0]) != 5:
        raise FileError(path, f"takes {shapes}. segtrial needs a 3D model with one input of five axes.")
    return tuple(side if isinstance(side, int) and side > 0 else None for side in shapes[0])
