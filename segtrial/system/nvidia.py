"""What the system and NVIDIA's management library, NVML, say of this machine's GPUs. It needs no TensorFlow."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

DEVICE_FILES, PCI_DEVICES = Path("/dev"), Path("/sys/bus/pci/devices")
_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]


@dataclass(frozen=True)
class Driver:
    version: str
    cuda: tuple[int, int]
    """The newest version of CUDA that it serves."""
    cards: tuple[Card, ...]


def has_device_files() -> bool:
    """Whether a driver offers a GPU here. Under WSL 2, all GPUs are behind one device file."""
    under_wsl = (DEVICE_FILES / "dxg").exists() and Path("/usr/lib/wsl/lib/libcuda.so.1").exists()
    return under_wsl or any(DEVICE_FILES.glob("nvidia[0-9]*"))


def has_card() -> bool:
    """Whether an NVIDIA GPU is plugged in, with or without a driver."""
    return any(
        vendor.read_text().strip() == _NVIDIA_VENDOR
        and (vendor.parent / "class").read_text().startswith(_DISPLAY_CLASS)
        for vendor in PCI_DEVICES.glob("*/vendor")
    )


def why_hidden() -> str | None:
    """The cause and the remedy, if this process was told to use no GPU."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    # A SLURM job that asked for no GPU can see the device files of the node's GPUs, but may not use them.
    if "SLURM_JOB_ID" in os.environ and visible in (None, "NoDevFiles"):
        return "This SLURM job was given no GPU. Ask for one with --gres=gpu:1."
    if visible in ("", "-1", "NoDevFiles"):
        return f"CUDA_VISIBLE_DEVICES is '{visible}', which hides every GPU. Unset it to use them."
    return None


def gpu_offered() -> bool:
    return has_device_files() and not why_hidden()


def read_driver() -> Driver:
    """Raises ImportError without the `cuda` extra, and NVML's own errors without a working driver."""
    import pynvml

    pynvml.nvmlInit()
    handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
    cards = [Card(pynvml.nvmlDeviceGetName(each), pynvml.nvmlDeviceGetCudaComputeCapability(each)) for each in handles]
    # CUDA 12.4 is given as 12040.
    major, rest = divmod(pynvml.nvmlSystemGetCudaDriverVersion(), 1000)
    return Driver(pynvml.nvmlSystemGetDriverVersion(), (major, rest // 10), tuple(cards))


def utilisation_readers(count: int) -> list[Callable[[], float]]:
    """For each of the first `count` visible GPUs, a function that reads the percentage of time that it was busy.

    Raises as `read_driver` does, and also for a partitioned GPU, which does not report it.
    """
    import pynvml

    pynvml.nvmlInit()
    # NVML counts all the machine's GPUs, and TensorFlow only the visible ones.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")[:count]
    handles = [
        pynvml.nvmlDeviceGetHandleByIndex(int(name)) if name.isdecimal() else pynvml.nvmlDeviceGetHandleByUUID(name)
        for name in visible
    ]
    readers = [lambda handle=handle: float(pynvml.nvmlDeviceGetUtilizationRates(handle).gpu) for handle in handles]
    for read in readers:
        read()
    return list(readers)
