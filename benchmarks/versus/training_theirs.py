"""MONAI's DynUNet, trained for a budget of minutes on cached data, with channels last."""

import copy
import json
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from monai import transforms as t
from monai.inferers import sliding_window_inference
from monai.losses import DiceCELoss
from monai.networks.nets import DynUNet
from scipy import ndimage
from torch.optim.swa_utils import get_ema_multi_avg_fn

from benchmarks.versus import side

BOTH = ("image", "label")
HEAD_NECK_CLASSES = 6


def autocast(device: str, precision: str) -> torch.autocast:
    half = torch.float16 if precision == "float16" else torch.bfloat16
    return torch.autocast(device, half, enabled=precision != "float32")


def stepper(
    network: torch.nn.Module, precision: str, device: str = "cpu", compiled: bool = False
) -> tuple[Callable, torch.nn.Module]:
    """A training step with AdamW and segtrial's loss, and the network that holds the averaged weights.

    The step returns its loss without waiting for the device.
    """
    network.to(device, memory_format=torch.channels_last_3d)
    optimiser = torch.optim.AdamW(network.parameters(), betas=(0.9, 0.99), fused=True)
    scaler = torch.amp.GradScaler(device, enabled=precision == "float16")
    dice_ce = DiceCELoss(include_background=False, to_onehot_y=True, softmax=True, batch=True)
    # Not `AveragedModel`, which copies its counter to a GPU at each step, and so waits for it.
    average, update_average = copy.deepcopy(network), get_ema_multi_avg_fn(0.98)
    weights, averaged = list(network.parameters()), list(average.parameters())

    def loss_of(images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        with autocast(device, precision):
            logits = network(images.contiguous(memory_format=torch.channels_last_3d))
        return dice_ce(logits.float(), labels)

    forward = torch.compile(loss_of) if compiled else loss_of

    def run(images: torch.Tensor, labels: torch.Tensor, rate: float) -> torch.Tensor:
        optimiser.param_groups[0]["lr"] = rate
        optimiser.zero_grad()
        loss = forward(images, labels)
        scaler.scale(loss).backward()
        scaler.unscale_(optimiser)
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        scaler.step(optimiser)
        scaler.update()
        update_average(averaged, weights, None)
        return loss.detach()

    return run, average


def fit(
    pool: Sequence[dict],
    crop: t.Transform,
    patch: Sequence[int],
    network: DynUNet,
    precision: str,
    rate: float,
    minutes: float,
) -> tuple[torch.nn.Module, dict]:
    """The averaged weights, and the run's seconds and steps."""
    warp = t.RandAffined(
        BOTH, patch, 0.3, (0.26,) * 3, scale_range=(0.15,) * 3, mode=("bilinear", "nearest"), cache_grid=True
    )
    changes = [crop, warp, t.RandScaleIntensityd("image", 0.2, 0.5), t.RandShiftIntensityd("image", 0.2, prob=0.5)]
    augment = t.Compose(changes).set_random_state(0)
    (run, average), rng = stepper(network, precision), np.random.default_rng(0)
    started, steps = time.perf_counter(), 0
    while (progress := (time.perf_counter() - started) / (60 * minutes)) < 1:
        drawn = [augment(pool[index]) for index in rng.integers(len(pool), size=side.STEP_BATCH)]
        # A crop round a label gives a list of one.
        batch = [each[0] if isinstance(each, list) else each for each in drawn]
        steps += 1
        now = rate * min(1, steps / 50) * (1 + math.cos(math.pi * progress)) / 2
        run(*(torch.stack([torch.as_tensor(np.asarray(case[key])) for case in batch]) for key in BOTH), now)
    return average.eval(), {"seconds": time.perf_counter() - started, "steps": steps}


def dynunet(filters: list[int], classes: int) -> DynUNet:
    torch.manual_seed(0)
    depth = len(filters)
    return DynUNet(3, 1, classes, [3] * depth, [1] + [2] * (depth - 1), [2] * (depth - 1), filters=filters)


def files(data: str) -> dict[str, dict]:
    return {
        path.name.removesuffix(".nii.gz"): {"image": Path(data, "imagesTr", path.name), "label": path}
        for path in sorted(Path(data, "labelsTr").glob("[!.]*.nii.gz"))
    }


def dice(found: np.ndarray, reference: np.ndarray) -> float:
    return float(2 * (found & reference).sum() / (found.sum() + reference.sum()))


def hippocampus(data: str, folds: str, filters: list[int], precision: str, minutes: float) -> dict:
    held_out, patch = set(json.loads(Path(folds).read_text())["0"]), side.STEP_PATCH
    read = t.Compose([t.LoadImaged(BOTH, ensure_channel_first=True), t.NormalizeIntensityd("image")])
    cases = {
        name: {key: value.as_tensor() for key, value in read(paths).items()} for name, paths in files(data).items()
    }
    pool = [t.SpatialPadd(BOTH, patch)(case) for name, case in cases.items() if name not in held_out]
    network, run = fit(pool, t.RandSpatialCropd(BOTH, patch), patch, dynunet(filters, 3), precision, 4e-3, minutes)
    overlaps = []
    with torch.inference_mode():
        for case in (cases[name] for name in held_out):
            found = sliding_window_inference(case["image"][None], patch, 4, network, 0.5, "gaussian").argmax(1)
            overlaps += [dice(found == value, case["label"] == value) for value in (1, 2)]
    return {"dice": float(np.mean(overlaps)), **run}


def read_head_neck(data: str, held_out: list[str], spacing: list[float], patch: list[int]) -> tuple[list, list]:
    """The training cases on the given grid, and the held-out images with their masks on the original one."""
    read = t.Compose(
        [t.LoadImaged(BOTH, ensure_channel_first=True), t.CropForegroundd(BOTH, "image", lambda hu: hu > -500)]
    )
    window = t.ScaleIntensityRanged("image", -200, 600, -2, 6, clip=True)
    pool, scored = [], []
    for name, paths in files(data).items():
        case = window(read(paths))
        shape = (
            np.rint(np.multiply(case["image"].shape[1:], case["image"].pixdim.numpy()) / spacing).astype(int).tolist()
        )
        image = torch.nn.functional.interpolate(case["image"].as_tensor()[None], shape, mode="trilinear")[0]
        label = case["label"].as_tensor()
        if name in held_out:
            scored.append((image, label[0].numpy()))
            continue
        label = torch.nn.functional.interpolate(label[None], shape, mode="nearest-exact")[0]
        padded = t.SpatialPadd(BOTH, patch, mode=("edge", "constant"))({"image": image, "label": label})
        pool.append(t.ClassesToIndicesd("label", num_classes=HEAD_NECK_CLASSES, max_samples_per_class=1000)(padded))
    return pool, scored


def head_neck(
    data: str,
    held_out: list[str],
    kept: str,
    filters: list[int],
    spacing: list[float],
    patch: list[int],
    rate: float,
    precision: str,
    minutes: float,
) -> dict:
    """Patches are drawn round each organ in turn, and each organ keeps only its largest piece."""
    # Reading is not timed, so the runs of a search share it.
    if not (file := Path(kept, f"{spacing}{patch}.pt")).exists():
        torch.save(read_head_neck(data, held_out, spacing, patch), file)
    pool, scored = torch.load(file, weights_only=False)
    crop = t.RandCropByLabelClassesd(
        BOTH, "label", patch, num_classes=HEAD_NECK_CLASSES, indices_key="label_cls_indices"
    )
    network, run = fit(pool, crop, patch, dynunet(filters, HEAD_NECK_CLASSES), precision, rate, minutes)
    overlaps = []
    with torch.inference_mode(), autocast("cpu", precision):
        for image, label in scored:
            scores = sliding_window_inference(image[None], patch, 4, network, 0.5, "gaussian", cval=-2)
            found = (
                torch.nn.functional.interpolate(scores.float(), label.shape, mode="trilinear")[0].max(0).indices.numpy()
            )
            overlaps += [dice(largest_piece(found == value), label == value) for value in range(1, HEAD_NECK_CLASSES)]
    return {"dice": float(np.mean(overlaps)), **run}


def largest_piece(mask: np.ndarray) -> np.ndarray:
    pieces, count = ndimage.label(mask, np.ones((3, 3, 3)))
    return pieces == 1 + np.bincount(pieces.ravel())[1:].argmax() if count else mask


if __name__ == "__main__":
    side.serve(globals())
