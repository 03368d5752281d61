"""The versions of what is installed, and why TensorFlow cannot use a GPU. This module does not import TensorFlow."""

import ctypes
import os
import platform
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib import metadata

from segtrial.doctor.results import Check, describe_error
from segtrial.system import nvidia

CUDA = (12, 0)
"""TensorFlow's wheels are built for CUDA 12, which any driver for 12.0 or later runs."""
OLDEST_CARD = (6, 0)
"""The lowest compute capability that TensorFlow's wheels hold code for."""
CUDNN_WITHOUT_VOLTA, TURING = (9, 11), (7, 5)
"""From this version, cuDNN serves no card older than Turing."""
LIBRARIES = {
    "libcudart.so.12": "nvidia-cuda-runtime-cu12",
    "libcublasLt.so.12": "nvidia-cublas-cu12",
    "libcublas.so.12": "nvidia-cublas-cu12",
    "libcufft.so.11": "nvidia-cufft-cu12",
    "libcusparse.so.12": "nvidia-cusparse-cu12",
    "libcusolver.so.11": "nvidia-cusolver-cu12",
    "libcudnn.so.9": "nvidia-cudnn-cu12",
}
"""The libraries without which TensorFlow ignores every GPU, each with the package that holds it."""
_PACKAGES = ("segtrial", "tensorflow", "keras", "numpy", "onnxruntime", "onnxruntime-gpu", "nvidia-cuda-nvcc-cu12")
_INSTALL = "Run `make install EXTRAS=cuda`, or `pip install '.[cuda]'` in segtrial's folder."
_DRIVER = "Install NVIDIA's driver, version 525 or later, restart the machine, and check it with nvidia-smi."


def versions() -> dict[str, str]:
    found = {"system": platform.platform(), "python": platform.python_version()}
    # NVML's errors have no common base but Exception. `check_gpu` reports them where they matter.
    with suppress(Exception):
        driver = nvidia.read_driver()
        found["driver"] = f"{driver.version}, for CUDA {_dotted(driver.cuda)}"
    return found | {name: version for name in (*_PACKAGES, *LIBRARIES.values()) if (version := _installed(name))}


def check_gpu(in_use: Sequence[nvidia.Card]) -> Check:
    """Fail if the machine has an NVIDIA GPU that TensorFlow cannot use, unless it was hidden on purpose."""
    if in_use:
        # TensorFlow lists a card that cuDNN does not serve, and fails only at the first convolution.
        causes = list(_unserved(in_use))
        return Check(name="gpu", ok=not causes, detail=" ".join(causes) or f"TensorFlow uses {len(in_use)} GPU(s).")
    if not (nvidia.has_device_files() or nvidia.has_card()):
        return Check(name="gpu", ok=True, detail="This machine has no NVIDIA GPU, so the CPU is used.")
    if hidden := nvidia.why_hidden():
        return Check(name="gpu", ok=True, detail=f"The CPU is used. {hidden}")
    causes = [*_driver_faults(), *_library_faults()] or [_unknown_cause()]
    return Check(name="gpu", ok=False, detail=" ".join(["TensorFlow cannot use this machine's NVIDIA GPU.", *causes]))


def _driver_faults() -> Iterator[str]:
    if not nvidia.has_device_files():
        yield f"No driver offers it. {_DRIVER} Start a container with --gpus all."
        return
    try:
        driver = nvidia.read_driver()
    except ImportError:
        # NVML comes with the `cuda` extra, whose lack `_library_faults` reports.
        return
    except Exception as error:
        yield f"The driver does not answer ({describe_error(error)}). {_DRIVER}"
        return
    if driver.cuda < CUDA:
        yield f"Driver {driver.version} is too old: it serves CUDA {_dotted(driver.cuda)}, not {CUDA[0]}. {_DRIVER}"
    yield from _unserved(driver.cards)


def _unserved(cards: Sequence[nvidia.Card]) -> Iterator[str]:
    cudnn = _installed("nvidia-cudnn-cu12")
    without_volta = cudnn and tuple(map(int, cudnn.split(".")[:2])) >= CUDNN_WITHOUT_VOLTA
    for card in dict.fromkeys(cards):
        has = f"{card.name} has compute capability {_dotted(card.capability)}"
        if card.capability < OLDEST_CARD:
            yield (
                f"{has}, and TensorFlow needs {_dotted(OLDEST_CARD)}. "
                "Use a newer card, or the CPU with CUDA_VISIBLE_DEVICES=-1."
            )
        elif card.capability < TURING and without_volta:
            yield f"{has}, which cuDNN {cudnn} does not serve. The `cuda` extra has one that does. {_INSTALL}"


def _library_faults() -> Iterator[str]:
    errors = {library: error for library in LIBRARIES if (error := _load_error(library))}
    if errors and not any(_installed(package) for package in LIBRARIES.values()):
        yield f"The `cuda` extra is not installed. {_INSTALL}"
        return
    for library, error in errors.items():
        yield f"{library} fails to load ({error}). Install {LIBRARIES[library]} again."
    if errors:
        yield "Also take any other CUDA out of LD_LIBRARY_PATH."


def _unknown_cause() -> str:
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return f"CUDA_VISIBLE_DEVICES is '{visible}'. Check that `nvidia-smi -L` lists that GPU, or unset it."
    return (
        "No fault was found in the driver or the libraries. For TensorFlow's own reason, run "
        '`TF_CPP_VMODULE=dso_loader=1 python -c "import tensorflow as tf; tf.config.list_physical_devices()"`.'
    )


def _load_error(library: str) -> str | None:
    """Load a library from its wheel, or from the system's folders if the wheel is not installed."""
    package = LIBRARIES[library]
    files = (metadata.files(package) or []) if _installed(package) else []
    try:
        ctypes.CDLL(next((str(file.locate()) for file in files if file.name == library), library))
    except OSError as error:
        return describe_error(error)
    return None


def _installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _dotted(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"
