"""Random changes of geometry and intensity. Each is a pure function of the generator that it is given."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from segtrial.config import Augment
from segtrial.data.resampling import Resampling, apply_weights

_CONTROL_POINTS = 4


def draw_offsets(
    rng: np.random.Generator, patch: Sequence[int], resampling: Resampling, augment: Augment
) -> np.ndarray | None:
    """Where each voxel of a warped patch is read: (3, x, y, z) voxels from its centre. None for no warp."""
    if rng.random() >= augment.spatial_share:
        return None
    # Nothing moves across thick slices, between which interpolation would invent anatomy.
    free = ~np.array(resampling.thick_axes()) & (np.array(patch) > 1)
    turns = np.array([free[(axis + 1) % 3] and free[(axis + 2) % 3] for axis in range(3)])
    angles = rng.uniform(-1, 1, 3) * augment.rotation_degrees * turns
    zoom = (1 + augment.scale) ** (rng.uniform(-1, 1) + rng.uniform(-0.5, 0.5, 3))
    spacing = np.array([size or 1.0 for size in resampling.spacing])
    in_mm = Rotation.from_euler("xyz", angles, degrees=True).as_matrix() * np.where(free, zoom, 1)
    matrix = in_mm * spacing / spacing[:, None]
    # An affine map is its own linear interpolation, so one coarse grid carries both it and the bending.
    steps = [np.linspace(-1, 1, _CONTROL_POINTS) * (side - 1) / 2 for side in patch]
    control = np.tensordot(matrix, np.stack(np.meshgrid(*steps, indexing="ij")), axes=1)
    control += rng.normal(size=control.shape) * (augment.elastic * free * patch)[:, None, None, None]
    return np.stack([_spread(axis, patch) for axis in control])


def change_intensity(
    rng: np.random.Generator, image: np.ndarray, resampling: Resampling, strength: float
) -> np.ndarray:
    """Blur, gamma, contrast, brightness and noise on a normalised (x, y, z, channels) patch."""
    if not strength:
        return image
    channels = image.shape[-1]
    if rng.random() < 0.15:
        sigma = rng.uniform(0.4, 0.9) * strength * ~np.array(resampling.thick_axes())
        image = ndimage.gaussian_filter(image, (*sigma, 0), truncate=2.5)
    if rng.random() < 0.3:
        low = image.min(axis=(0, 1, 2))
        spread = image.max(axis=(0, 1, 2)) - low + 1e-6
        gamma = np.exp(rng.uniform(-0.3, 0.3, channels) * strength).astype(np.float32)
        image = ((image - low) / spread) ** gamma * spread + low
    contrast = np.exp(rng.uniform(-0.2, 0.2, channels) * strength).astype(np.float32)
    image = image * contrast + np.asarray(rng.uniform(-0.2, 0.2, channels) * strength, np.float32)
    if rng.random() < 0.3:
        image += rng.standard_normal(image.shape, np.float32) * np.float32(rng.uniform(0, 0.2) * strength)
    return image


def _spread(control: np.ndarray, patch: Sequence[int]) -> np.ndarray:
    """Interpolate values at the control points, which include the corners, over the patch."""
    knots = np.arange(_CONTROL_POINTS)
    positions = [np.linspace(0, knots[-1], side)[:, None] for side in patch]
    weights = [np.maximum(0, 1 - np.abs(position - knots)).astype(np.float32) for position in positions]
    return apply_weights(control.T, weights[::-1]).T
