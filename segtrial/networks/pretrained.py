"""The pretrained weights of the ResNet-18 encoder. This module needs no TensorFlow."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from segtrial.errors import FileError, InputError
from segtrial.networks.spec import Pretrained
from segtrial.storage.records import file_hash

REPOSITORY, REVISION = "timm/resnet18.tv_in1k", "bbd144b3e5565108aad885f145491d11bc6ce807"
_FILE, _LICENCE = "model.safetensors", "BSD-3-Clause"
_SHA256 = "694f673df6520a3158624e8a89af086f59923ee4cd7436fe5bc3bc71d295ad81"
_HUB = f"https://huggingface.co/{REPOSITORY}/resolve/{REVISION}/{_FILE}"
_MOST_BYTES = 2**28
_NORM = {"scale": "weight", "offset": "bias", "mean": "running_mean", "variance": "running_var"}


def find_pretrained(file: str | None) -> Pretrained:
    """Describe the weights in `file`, or else those on the hub, which are downloaded once."""
    path = Path(file).expanduser().absolute() if file else _downloaded()
    _encoder_weights(path, channels=1)
    sha256 = file_hash(path)
    return Pretrained(
        source=str(path) if file else _HUB, sha256=sha256, licence=_LICENCE if sha256 == _SHA256 else None
    )


def encoder_weights(pretrained: Pretrained, channels: int) -> dict[str, np.ndarray]:
    """The weights under the names that `ResNet18` gives them, for images with this many channels."""
    path = _downloaded() if pretrained.source == _HUB else Path(pretrained.source)
    weights = _encoder_weights(path, channels)
    if file_hash(path) != pretrained.sha256:
        raise FileError(path, "has changed since this run was planned. Restore it, or start a new run.")
    return weights


def _downloaded() -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(REPOSITORY, _FILE, revision=REVISION))
    except Exception as error:  # The hub's client passes on those of its HTTP library, which differs between versions.
        raise InputError(
            f"The weights of resnet18 are not on this machine, and cannot be downloaded ({type(error).__name__}). "
            f"Fetch {_HUB} on another machine, and give that file as network.weights."
        ) from error


def _encoder_weights(path: Path, channels: int) -> dict[str, np.ndarray]:
    remedy = f"Give timm's or torchvision's ResNet-18 as a safetensors file, such as {_HUB}."
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise FileError(path, f"is over {_MOST_BYTES // 2**20} MiB, which is too large for ResNet-18. {remedy}")
        stored = load_file(path)
    except (OSError, TypeError, SafetensorError) as error:
        raise FileError(path, f"cannot be read ({error}). {remedy}") from error
    weights = {}
    for ours, convolution, norm, shape in _layers():
        names = {"kernel": f"{convolution}.weight"} | {part: f"{norm}.{theirs}" for part, theirs in _NORM.items()}
        for part, name in names.items():
            if name not in stored or stored[name].shape != (shape if part == "kernel" else shape[:1]):
                raise FileError(path, f"lacks ResNet-18's '{name}'. {remedy}")
            # PyTorch's kernels are (out, in, height, width).
            value = stored[name].transpose(2, 3, 1, 0) if part == "kernel" else stored[name]
            weights[f"encoder/{ours}/{part}"] = value.astype(np.float32)
    # Equal channels then give what a grey picture gave in pretraining.
    grey = weights["encoder/stem/kernel"].sum(axis=2, keepdims=True)
    return weights | {"encoder/stem/kernel": np.repeat(grey / channels, channels, axis=2)}


def _layers() -> Iterator[tuple[str, str, str, tuple[int, ...]]]:
    """Our name of each convolution with its norm, the file's names of the two, and the kernel's shape in the file."""
    yield "stem", "conv1", "bn1", (64, 3, 7, 7)
    for level, (inputs, width) in enumerate([(64, 64), (64, 128), (128, 256)], start=1):
        for index, letter in enumerate("ab"):
            ours, theirs = f"layer{level}{letter}", f"layer{level}.{index}"
            yield f"{ours}/first", f"{theirs}.conv1", f"{theirs}.bn1", (width, width if index else inputs, 3, 3)
            yield f"{ours}/second", f"{theirs}.conv2", f"{theirs}.bn2", (width, width, 3, 3)
            if not index and inputs != width:
                yield f"{ours}/shortcut", f"{theirs}.downsample.0", f"{theirs}.downsample.1", (width, inputs, 1, 1)
