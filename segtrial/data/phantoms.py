"""Seeded synthetic scans for the demo and the tests.

Each holds an elongated organ (label 1) with a darker lesion (label 2). Round distractors have the same two
intensities, and brightness drifts across the scan, so no threshold finds either label.
"""

import json
from pathlib import Path

import nibabel as nib
import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from segtrial.data.formats.nifti import write_nifti
from segtrial.settings import FOLDS
from segtrial.storage.records import atomic_write

_FIELD_MM = 64.0
_ORGAN, _LESION = 1.0, 0.45
_MOST_TURN, _MOST_BEND = 1.2, 0.02
"""In radians about each axis, and in mm sideways for each square mm along the organ."""
_RIPPLE_MM = (8, 20)
_FAINT_RIPPLE, _ANY_RIPPLE = (0.0, 0.02), (0.15, 0.6)
_DEMO_TRAINING, _DEMO_FOLD, _DEMO_UNLABELLED = 24, 8, 30


def make_phantom(
    seed: int | tuple[int, ...], ripple: tuple[float, float] | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """An (x, y, z) image, its mask and their affine, with voxels of 1.6 to 2.6 mm.

    `ripple` is the range of the height of a wave like that of a spike in MRI's k-space, as a fraction of the organ's
    contrast. With one, phantoms also differ widely in the organ's direction, bend and size, and in noise and shading.
    """
    rng = np.random.default_rng(seed)
    spacing = np.array([*[rng.uniform(1.6, 2.2)] * 2, rng.uniform(1.8, 2.6)])
    shape = np.rint(_FIELD_MM * rng.uniform(1.0, 1.15, 3) / spacing).astype(int)
    points = (np.moveaxis(np.indices(shape), 0, -1) - (shape - 1) / 2) * spacing
    turned = Rotation.from_rotvec(rng.normal(0, 0.25, 3)).as_matrix()
    local = (points - rng.uniform(-6, 6, 3)) @ turned
    radii = np.array([23.0, 13.0, 11.0]) * rng.uniform(0.9, 1.15, 3)
    noise, shading = 0.1, 0.003
    if ripple:
        local = local @ Rotation.from_rotvec(rng.uniform(-1, 1, 3) * _MOST_TURN).as_matrix() / rng.uniform(0.75, 1.1)
        local[..., 1] += rng.uniform(-1, 1) * _MOST_BEND * local[..., 0] ** 2
        noise, shading = rng.uniform(0.05, 0.2), 0.01
    reach = np.linalg.norm(local / radii, axis=-1)
    lesion = np.linalg.norm(local - [rng.uniform(-8, 8), 0, 0], axis=-1) < rng.uniform(7, 8.5)
    mask = np.where(lesion, 2, reach < 1).astype(np.uint8)

    image = np.choose(mask, [0.0, _ORGAN, _LESION])
    free = points[reach > 1.9]
    for brightness in (_ORGAN, _LESION) * 4:
        ball = np.linalg.norm(points - free[rng.integers(len(free))], axis=-1) < rng.uniform(5, 7.5)
        image[ball & (reach > 1.2)] = brightness
    image = ndimage.gaussian_filter(image, 0.5) + points @ rng.normal(0, shading, 3) + rng.normal(0, noise, shape)
    if ripple:
        wave = Rotation.random(rng=rng).apply([2 * np.pi / rng.uniform(*_RIPPLE_MM), 0, 0])
        image = image + rng.uniform(*ripple) * np.sin(points @ wave + rng.uniform(0, 7))
    # A magnitude, as in MRI. With negative values, a noisy phantom would be taken for CT.
    return (np.abs(image + 1) * rng.uniform(200, 600)).astype(np.float32), mask, np.diag([*spacing, 1.0])


def write_phantoms(folder: Path, labelled: int, unlabelled: int = 0, seed: int = 0) -> Path:
    """Fill `images/` and `labels/`, leaving files that are already there."""
    for index in range(labelled + unlabelled):
        _write_phantom(folder, seed, index, None, has_mask=index < labelled)
    return folder


def write_demo_phantoms(folder: Path, seed: int = 0) -> Path:
    """A cohort whose labelled training scans are all from a good scanner, while the others have any ripple.

    No augmentation imitates the ripple, so only the unlabelled scans can teach a model to ignore it.
    """
    labelled = _DEMO_TRAINING + FOLDS * _DEMO_FOLD
    names = [
        _write_phantom(folder, seed, index, _FAINT_RIPPLE if index < _DEMO_TRAINING else _ANY_RIPPLE, index < labelled)
        for index in range(labelled + _DEMO_UNLABELLED)
    ]
    training, held_out = names[:_DEMO_TRAINING], names[_DEMO_TRAINING:labelled]
    if not (split := folder / "splits_final.json").exists():
        with atomic_write(split) as file:
            file.write(
                json.dumps([{"train": training, "val": held_out[fold::FOLDS]} for fold in range(FOLDS)]).encode()
            )
    return folder


def _write_phantom(folder: Path, seed: int, index: int, ripple: tuple[float, float] | None, has_mask: bool) -> str:
    """Returns the case's name."""
    name = f"phantom_{index:03d}"
    if not (path := folder / "images" / f"{name}.nii.gz").exists():
        image, mask, affine = make_phantom((seed, index), ripple)
        header = nib.Nifti1Image(image, affine).header
        if has_mask:
            write_nifti(folder / "labels" / path.name, mask, header)
        write_nifti(path, image, header)
    return name
