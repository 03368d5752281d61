"""MONAI's VoxelMorph on the same fold, grid, pairs and kind of loss, with all scans held in memory."""

import json
import math
import time
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from monai import transforms as t
from monai.losses import DiffusionLoss, LocalNormalizedCrossCorrelationLoss
from monai.networks.blocks import Warp
from monai.networks.nets import VoxelMorph, VoxelMorphUNet

from benchmarks.versus import side

GRID = (40, 56, 40)


def _load(path: Path, is_mask: bool) -> torch.Tensor:
    voxels = torch.from_numpy(nib.load(path).get_fdata(dtype=np.float32))[None]
    if not is_mask:
        voxels = (voxels - voxels.mean()) / voxels.std()
    return t.ResizeWithPadOrCrop(GRID, mode="constant" if is_mask else "replicate")(voxels).as_tensor()[None]


def train(data: str, folds: str, minutes: float, learning_rate: float) -> dict:
    torch.manual_seed(0)
    held_out, root = sorted(json.loads(Path(folds).read_text())["0"]), Path(data)
    images = {path.name.split(".")[0]: _load(path, False) for path in sorted(root.glob("images*/[!.]*.nii.gz"))}
    names, rng = [name for name in images if name not in held_out], np.random.default_rng(0)
    backbone = VoxelMorphUNet(3, 2, 32, channels=(16, 32, 32, 32, 32, 32), final_conv_channels=(16, 16))
    network = VoxelMorph(backbone, integration_steps=7, half_res=True).to(memory_format=torch.channels_last_3d)
    optimiser = torch.optim.Adam(network.parameters())
    similarity, roughness = LocalNormalizedCrossCorrelationLoss(kernel_size=9), DiffusionLoss()
    started, steps = time.perf_counter(), 0
    while (progress := (time.perf_counter() - started) / (60 * minutes)) < 1:
        optimiser.param_groups[0]["lr"] = learning_rate * (1 + math.cos(math.pi * progress)) / 2
        moving, fixed = (images[name] for name in rng.choice(names, 2, replace=False))
        warped, field = network(moving, fixed)
        optimiser.zero_grad()
        # MONAI sums the gradient over the three axes, where the paper takes their mean.
        (similarity(warped, fixed) + roughness(field) / 3).backward()
        optimiser.step()
        steps += 1
    seconds, overlaps, nearest = time.perf_counter() - started, [], Warp(mode="nearest", padding_mode="zeros")
    with torch.no_grad():
        for pair in zip(held_out, [*held_out[1:], held_out[0]], strict=True):
            moving, fixed = (_load(root / "labelsTr" / f"{name}.nii.gz", True) for name in pair)
            warped = nearest(moving, network(*(images[name] for name in pair))[1])
            overlaps += [
                2 * ((warped == v) & (fixed == v)).sum() / ((warped == v).sum() + (fixed == v).sum()) for v in (1, 2)
            ]
    return {"dice": float(np.mean(overlaps)), "seconds": seconds, "steps": steps}


if __name__ == "__main__":
    side.serve(globals())
