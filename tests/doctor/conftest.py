from types import SimpleNamespace

import pynvml
import pytest

from segtrial.system import nvidia


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Stand-ins for /dev, the PCI bus and NVML, which show a working A100 until a test changes them."""
    state = SimpleNamespace(cuda=12040, capability=(8, 0), device_file=tmp_path / "dev/nvidia0", pci=tmp_path / "pci/0")
    for folder in (state.device_file.parent, state.pci):
        folder.mkdir(parents=True)
    state.device_file.touch()
    (state.pci / "vendor").write_text("0x10de\n")
    (state.pci / "class").write_text("0x030200\n")
    monkeypatch.setattr(nvidia, "DEVICE_FILES", state.device_file.parent)
    monkeypatch.setattr(nvidia, "PCI_DEVICES", state.pci.parent)
    for name in ("CUDA_VISIBLE_DEVICES", "SLURM_JOB_ID"):
        monkeypatch.delenv(name, raising=False)
    answers = {
        "nvmlInit": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: "1.2.3",
        "nvmlSystemGetCudaDriverVersion": lambda: state.cuda,
        "nvmlDeviceGetCount": lambda: 1,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetName": lambda handle: "The card",
        "nvmlDeviceGetCudaComputeCapability": lambda handle: state.capability,
        "nvmlDeviceGetUtilizationRates": lambda handle: SimpleNamespace(gpu=10 * handle),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, answer)
    return state
