"""MONAI's side of each stage, with cached data and channels last."""

import json
import time
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from monai import metrics as measures
from monai import transforms as t
from monai.inferers import sliding_window_inference

from benchmarks.versus import side
from benchmarks.versus.training_theirs import stepper
from benchmarks.versus.twin import Twin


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
