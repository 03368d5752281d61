"""Real tissue: training sets made from real scans by deforming or thinning them."""

from pathlib import Path

import nibabel as nib
import numpy as np

from segtrial.data.cases import Case
from segtrial.data.formats.nifti import write_nifti
from segtrial.data.layouts import find_cases
from segtrial.data.resampling import Resampling
from segtrial.data.scans import read_image, read_mask
from segtrial.settings import Augment
from segtrial.system.machine import map_scans
from segtrial.training.patches.augment import dense_offsets, draw_control_points
from segtrial.training.patches.interpolation import Warp

PATIENTS = {
    "example": ("example_ct.nii.gz", "example_seg_fast_force_split.nii.gz"),
    "chest": ("chest_ct.nii.gz", "chest_seg.nii.gz"),
}
ORGANS = {"spleen": [1], "kidneys": [2, 3], "liver": [5], "pancreas": [7]}
_DEFORMATION = Augment(spatial_share=1, rotation_degrees=8, scale=0.1, elastic=0.015)


def write_deformed(folder: Path, scans: Path, patient: str, copies: int = 13) -> Path:
    """Deformed copies of one patient to train on, and the other, untouched, to score. Returns the case list."""
    image = read_image([scans / PATIENTS[patient][0]])
    mask = read_mask(scans / PATIENTS[patient][1], like=image)
    resampling = Resampling(spacing=image.grid.spacing[:2] + (min(image.grid.spacing[2], 2.0),))
    centre = (np.array(image.grid.shape, np.float32)[:, None, None, None] - 1) / 2
    header = nib.Nifti1Image(mask.voxels, image.grid.affine).header
    rows = ["image,label,split"]
    for index in range(copies):
        name = f"{patient}_{index}.nii.gz"
        if not (folder / "images" / name).exists():
            control = draw_control_points(np.random.default_rng(index), image.grid.shape, resampling, _DEFORMATION)
            warp = Warp(dense_offsets(control, image.grid.shape) + centre)
            write_nifti(folder / "labels" / name, warp.nearest(mask.voxels, 0), header)
            write_nifti(
                folder / "images" / name, warp.linear(np.float32(image.voxels[..., 0]), -1024).astype(np.int16), header
            )
        rows.append(f"images/{name},labels/{name},train")
    (other,) = (files for name, files in PATIENTS.items() if name != patient)
    rows.append(f"{scans.resolve() / other[0]},{scans.resolve() / other[1]},val")
    (folder / "cases.csv").write_text("\n".join(rows))
    return folder / "cases.csv"


def write_thinned(folder: Path, data: Path, factor: int = 4) -> Path:
    """A data set with `factor` slices averaged into one, and each mask's slice from their middle."""

    def write(case: Case) -> None:
        image, mask = read_image(case.images), read_mask(case.label)
        depth = image.grid.shape[2] // factor
        thick = image.voxels[:, :, : depth * factor, 0].reshape(*image.grid.shape[:2], depth, factor).mean(axis=-1)
        header = nib.Nifti1Image(thick, image.grid.affine @ np.diag([1, 1, factor, 1])).header
        write_nifti(folder / "images" / case.label.name, thick, header)
        write_nifti(
            folder / "labels" / case.label.name,
            mask.voxels[:, :, factor // 2 :: factor][:, :, :depth],
            header,
        )

    map_scans(write, [case for case in find_cases(data).cases if case.label])
    return folder
