"""MONAI's side of each stage, with cached data and channels last."""

import json
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import monai
import nibabel as nib
import numpy as np
import torch
from monai import metrics as measures
from monai import transforms as t
from monai.inferers import sliding_window_inference

from benchmarks.versus import side
from benchmarks.versus.training_theirs import autocast, stepper
from benchmarks.versus.twin import Twin


def set_up(device: str, precision: str) -> dict:
    """Let cuDNN choose its fastest kernels, and say what a figure is measured with.

    A `precision` of `auto` is the type that segtrial uses on this GPU, and float32 on a CPU.
    """
    libraries = {"torch": torch.__version__, "monai": monai.__version__}
    if device == "cpu":
        return {"precision": "float32" if precision == "auto" else precision, **libraries}
    torch.backends.cudnn.benchmark = True
    major, _ = torch.cuda.get_device_capability()
    fastest = "bfloat16" if major >= 8 else "float16" if major == 7 else "float32"
    libraries |= {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()}
    return {"precision": fastest if precision == "auto" else precision, **libraries}


def step(
    precision: str,
    patch: Sequence[int] = side.STEP_PATCH,
    levels: Sequence[dict] = side.STEP_LEVELS,
    steps: int = 8,
    device: str = "cpu",
    norm: str = "group",
    compiled: bool = False,
) -> dict:
    """On one batch that is already on the device."""
    used, network = set_up(device, precision), Twin(levels, side.STEP_CLASSES, norm)
    run, _ = stepper(network, used["precision"], device, compiled)
    images = torch.randn(side.STEP_BATCH, 1, *patch, device=device)
    labels = torch.randint(side.STEP_CLASSES, images.shape, device=device)
    # The copy is queued behind the last step's update, and waits for it.
    seconds = side.median_step_seconds(
        lambda: run(images, labels, 1e-3), lambda losses: torch.stack(losses).cpu(), steps
    )
    return {"seconds": seconds, "weights": sum(weight.numel() for weight in network.parameters()), **used}


def reader(spacing: tuple[float, ...]) -> t.Compose:
    steps = [t.LoadImage(ensure_channel_first=True), t.Orientation("RAS"), t.Spacing(spacing, dtype=np.float32)]
    return t.Compose(steps)


def prepare(scan: str) -> dict:
    read = reader(side.SPACING_MM)
    return {"seconds": side.median_seconds(lambda: read(scan), 2)}


def predict(model: str, scan: str, out: str, device: str = "cpu", precision: str = "auto", norm: str = "group") -> dict:
    used = set_up(device, precision)
    return side.time_and_memory(predictor(model, scan, out, device, used["precision"], norm)) | used


def predict_once(model: str, scan: str, out: str) -> dict:
    predictor(model, scan, out, "cpu", "float32", "group")()
    return {}


def predictor(model: str, scan: str, out: str, device: str, precision: str, norm: str) -> Callable[[], None]:
    """It reads the same grid as segtrial, and picks the class only once the scores are back on the original grid.

    All but reading, turning and writing the files is done on the device.
    """
    card, stored = json.loads(Path(model, "model.json").read_text()), np.load(Path(model, "weights.npz"))
    (stage,), labels = card["stages"], card["labels"]["foreground"]
    plan, (window,) = stage["plan"], stage["normalisation"]
    network = Twin(plan["network"]["levels"], len(labels) + 1, norm)
    network.load(list(stored.values()))
    network.to(device, memory_format=torch.channels_last_3d).eval()
    read = t.Compose([t.LoadImage(ensure_channel_first=True), t.Orientation("RAS")])
    values = torch.tensor([0, *(label["values"][0] for label in labels)], dtype=torch.uint8, device=device)
    # MONAI's own Gaussian is cut off at 0.001, which weighs windows equally near the scan's edges.
    x, y, z = (torch.exp(-0.5 * ((torch.arange(n) - (n - 1) / 2) / (n / 8)) ** 2) for n in plan["patch"])
    weights = (x[:, None, None] * y[:, None] * z).to(device)

    def work() -> None:
        image = read(scan)
        shape = image.shape[1:]
        size = np.rint(np.multiply(shape, image.pixdim.numpy()) / plan["resampling"]["spacing"]).astype(int).tolist()
        volume = averaged(image.as_tensor().to(device).clamp(min=-1024), size)
        volume = (volume.clamp(window["low"], window["high"]) - window["mean"]) / window["deviation"]
        roi, overlaps = plan["patch"], list(map(even_overlap, size, plan["patch"]))
        with torch.no_grad(), autocast(device, precision):
            scores = sliding_window_inference(
                volume[None],
                roi,
                4,
                lambda x: network(x).float().softmax(1),
                overlaps,
                roi_weight_map=weights,
                cval=float(volume.min()),
            )
        classes = torch.nn.functional.interpolate(scores, shape, mode="trilinear")[0].max(0, keepdim=True).indices
        image.array = values[classes].cpu()
        restored = read.inverse(image)
        nib.save(nib.Nifti1Image(restored.numpy()[0].astype(np.uint8), restored.affine.numpy()), out)

    return work


def averaged(volume: torch.Tensor, size: list[int]) -> torch.Tensor:
    """Shrink a (1, x, y, z) volume as segtrial does. MONAI's `Spacing` samples points, and keeps all their noise."""
    for source, target in zip(volume.shape[1:], size, strict=True):
        step = source / target
        distance = (torch.arange(source)[:, None] + 0.5 - (torch.arange(target) + 0.5) * step).abs()
        weights = ((max(step, 1) + 1) / 2 - distance).clamp(0, 1)
        volume = torch.tensordot(volume, (weights / weights.sum(0)).to(volume.device), ([1], [0]))
    return volume


def even_overlap(size: int, side: int) -> float:
    """The overlap that spreads MONAI's windows along an axis as segtrial spreads those that overlap by half.

    By itself MONAI steps by half a window and moves only the last one back, which shows each window other anatomy.
    """
    steps = math.ceil((size - side) / (side / 2))
    return 1 - (math.ceil((size - side) / steps) + 0.01) / side if steps > 0 else 0.5


def metrics(predictions: str, references: str) -> dict:
    started, values = time.perf_counter(), []
    for path in sorted(Path(predictions).glob("*.nii.gz"), key=lambda path: path.name.removesuffix(".nii.gz")):
        files = [nib.load(file) for file in (path, Path(references, path.name))]
        pair = [torch.from_numpy(np.asarray(file.dataobj) > 0)[None, None] for file in files]
        options = {"include_background": True, "spacing": [float(size) for size in files[1].header.get_zooms()]}
        found = [
            measures.compute_dice(*pair),
            measures.compute_hausdorff_distance(*pair, percentile=95, **options),
            measures.compute_average_surface_distance(*pair, symmetric=True, **options),
            measures.compute_surface_dice(*pair, [2.0], **options),
        ]
        values.append([float(value) for value in found])
    return {"seconds": time.perf_counter() - started, "values": values}


if __name__ == "__main__":
    side.serve(globals())
