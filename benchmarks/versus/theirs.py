"""MONAI's side of each stage, with cached data and channels last."""

import json
import math
import time
from collections.abc import Callable
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from monai import metrics as measures
from monai import transforms as t
from monai.inferers import sliding_window_inference
from monai.losses import DiceCELoss
from monai.networks.nets import DynUNet
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from benchmarks.versus import side
from benchmarks.versus.twin import Twin

BOTH = ("image", "label")


def stepper(network: torch.nn.Module, precision: str) -> tuple[Callable, AveragedModel]:
    """A training step with AdamW, segtrial's loss, and averaged weights."""
    network.to(memory_format=torch.channels_last_3d)
    optimiser = torch.optim.AdamW(network.parameters(), betas=(0.9, 0.99), fused=True)
    loss = DiceCELoss(include_background=False, to_onehot_y=True, softmax=True, batch=True)
    average = AveragedModel(network, multi_avg_fn=get_ema_multi_avg_fn(0.98))

    def run(images: torch.Tensor, labels: torch.Tensor, rate: float) -> None:
        optimiser.param_groups[0]["lr"] = rate
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
            logits = network(images.contiguous(memory_format=torch.channels_last_3d))
        optimiser.zero_grad()
        loss(logits.float(), labels).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimiser.step()
        average.update_parameters(network)

    return run, average


def train(data: str, folds: str, filters: list[int], precision: str, minutes: float) -> dict:
    """DynUNet on hippocampus fold 0."""
    torch.manual_seed(0)
    held_out, patch = set(json.loads(Path(folds).read_text())["0"]), side.STEP_PATCH
    read = t.Compose([t.LoadImaged(BOTH, ensure_channel_first=True), t.NormalizeIntensityd("image")])
    cases = {
        path.name.removesuffix(".nii.gz"): read({"image": Path(data, "imagesTr", path.name), "label": path})
        for path in sorted(Path(data, "labelsTr").glob("[!.]*.nii.gz"))
    }
    cases = {name: {key: case[key].as_tensor() for key in BOTH} for name, case in cases.items()}
    pool = [t.SpatialPadd(BOTH, patch)(case) for name, case in cases.items() if name not in held_out]
    warp = t.RandAffined(
        BOTH, patch, 0.3, (0.26,) * 3, scale_range=(0.15,) * 3, mode=("bilinear", "nearest"), cache_grid=True
    )
    changes = [t.RandSpatialCropd(BOTH, patch), warp, t.RandScaleIntensityd("image", 0.2, 0.5)]
    augment = t.Compose([*changes, t.RandShiftIntensityd("image", 0.2, prob=0.5)]).set_random_state(0)
    depth = len(filters)
    network = DynUNet(3, 1, 3, [3] * depth, [1] + [2] * (depth - 1), [2] * (depth - 1), filters=filters)
    (run, average), rng = stepper(network, precision), np.random.default_rng(0)
    started, steps = time.perf_counter(), 0
    while (progress := (time.perf_counter() - started) / (60 * minutes)) < 1:
        batch = [augment(pool[index]) for index in rng.integers(len(pool), size=side.STEP_BATCH)]
        steps += 1
        rate = 4e-3 * min(1, steps / 50) * (1 + math.cos(math.pi * progress)) / 2
        run(*(torch.stack([torch.as_tensor(np.asarray(case[key])) for case in batch]) for key in BOTH), rate)
    seconds, overlaps = time.perf_counter() - started, []
    with torch.inference_mode():
        for case in (cases[name] for name in held_out):
            found = sliding_window_inference(case["image"][None], patch, 4, average.eval(), 0.5, "gaussian").argmax(1)
            pairs = [(found == value, case["label"] == value) for value in (1, 2)]
            overlaps += [float(2 * (a & b).sum() / (a.sum() + b.sum())) for a, b in pairs]
    return {"dice": float(np.mean(overlaps)), "seconds": seconds, "steps": steps}


def step(precision: str) -> dict:
    levels = [{"channels": count, "stride": [2] * 3, "kernel": [3] * 3} for count in side.STEP_CHANNELS]
    run, _ = stepper(Twin(levels, side.STEP_CLASSES), precision)
    images = torch.randn(side.STEP_BATCH, 1, *side.STEP_PATCH)
    labels = torch.randint(side.STEP_CLASSES, images.shape)
    return {"seconds": side.median_seconds(lambda: run(images, labels, 1e-3), 40)}


def reader(spacing: tuple[float, ...]) -> t.Compose:
    steps = [t.LoadImage(ensure_channel_first=True), t.Orientation("RAS"), t.Spacing(spacing, dtype=np.float32)]
    return t.Compose(steps)


def prepare(scan: str) -> dict:
    read = reader(side.SPACING_MM)
    return {"seconds": side.median_seconds(lambda: read(scan), 2)}


def predict(model: str, scan: str, out: str) -> dict:
    """Like segtrial, it takes the scores back to the original grid, and only then picks the class."""
    imports_mb = side.peak_mb()
    card, stored = json.loads(Path(model, "model.json").read_text()), np.load(Path(model, "weights.npz"))
    (stage,) = card["stages"]
    network = Twin(stage["plan"]["network"]["levels"], len(card["labels"]["foreground"]) + 1)
    network.load(list(stored.values()))
    network.to(memory_format=torch.channels_last_3d).eval()
    read, (window,) = reader(stage["plan"]["resampling"]["spacing"]), stage["normalisation"]
    values = np.array([0, *(label["values"][0] for label in card["labels"])], np.uint8)

    def work() -> None:
        image = read(scan)
        volume = (image.as_tensor().clamp(window["low"], window["high"]) - window["mean"]) / window["deviation"]
        with torch.no_grad():
            scores = sliding_window_inference(
                volume[None], stage["plan"]["patch"], 4, lambda x: network(x).softmax(1), 0.5, "gaussian"
            )
        image.array = scores[0]
        restored = read.inverse(image)
        nib.save(nib.Nifti1Image(values[restored.as_tensor().max(0).indices.numpy()], restored.affine.numpy()), out)

    return side.time_and_memory(work, imports_mb)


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
