"""Random changes of geometry and intensity. Each is a pure function of the generator that it is given."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from segtrial.data.resampling import Resampling, apply_weights
from segtrial.settings import Augment

CONTROL_POINTS = 4
LEAST_SPAN = 1e-6
_BLUR_SIGMAS, _MOST_BLUR_RADIUS = 2.5, 7
"""A blur reaches this many sigmas, which at the highest `augment.intensity` is this many voxels."""


def draw_control_points(
    rng: np.random.Generator, patch: Sequence[int], resampling: Resampling, augment: Augment
) -> np.ndarray | None:
    """A random warp: where each control point is read, as (3, 4, 4, 4) voxels from the centre. None for no warp."""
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
    control = np.tensordot(matrix, identity_control_points(patch), axes=1)
    return control + rng.normal(size=control.shape) * (augment.elastic * free * patch)[:, None, None, None]


def identity_control_points(patch: Sequence[int]) -> np.ndarray:
    """The control points of a patch that is not warped. They include its corners."""
    steps = [np.linspace(-1, 1, CONTROL_POINTS) * (side - 1) / 2 for side in patch]
    return np.stack(np.meshgrid(*steps, indexing="ij"))


def dense_offsets(control: np.ndarray | None, patch: Sequence[int]) -> np.ndarray | None:
    """Interpolate the offsets at the control points over the patch."""
    if control is None:
        return None
    knots = np.arange(CONTROL_POINTS)
    positions = [np.linspace(0, knots[-1], side)[:, None] for side in patch]
    weights = [np.maximum(0, 1 - np.abs(position - knots)).astype(np.float32) for position in positions]
    return np.stack([apply_weights(along.T, weights[::-1]).T for along in control])


@dataclass(frozen=True)
class IntensityChange:
    """Blur, gamma, contrast, brightness and noise, in that order. What is None is left out."""

    sigma: np.ndarray | None
    """In voxels, for each axis. The next three have a value for each channel."""
    gamma: np.ndarray | None
    contrast: np.ndarray
    brightness: np.ndarray
    noise: np.random.Generator | None
    """The noise is as large as the patch, so it is drawn only where it is added."""
    strength: float

    @classmethod
    def draw(cls, rng: np.random.Generator, channels: int, resampling: Resampling, strength: float) -> Self | None:
        if not strength:
            return None
        sigma = gamma = None
        if rng.random() < 0.15:
            sigma = rng.uniform(0.4, 0.9) * strength * ~np.array(resampling.thick_axes())
        if rng.random() < 0.3:
            gamma = np.exp(rng.uniform(-0.3, 0.3, channels) * strength).astype(np.float32)
        contrast = np.exp(rng.uniform(-0.2, 0.2, channels) * strength).astype(np.float32)
        brightness = np.asarray(rng.uniform(-0.2, 0.2, channels) * strength, np.float32)
        return cls(sigma, gamma, contrast, brightness, rng if rng.random() < 0.3 else None, strength)

    def noise_deviation(self) -> np.float32:
        return np.float32(self.noise.uniform(0, 0.2) * self.strength if self.noise else 0)

    def apply(self, image: np.ndarray) -> np.ndarray:
        """Change a normalised (x, y, z, channels) patch."""
        if self.sigma is not None:
            image = ndimage.gaussian_filter(image, (*self.sigma, 0), truncate=_BLUR_SIGMAS)
        if self.gamma is not None:
            low = image.min(axis=(0, 1, 2))
            span = image.max(axis=(0, 1, 2)) - low + LEAST_SPAN
            image = ((image - low) / span) ** self.gamma * span + low
        image = image * self.contrast + self.brightness
        if self.noise:
            image += self.noise.standard_normal(image.shape, np.float32) * self.noise_deviation()
        return image


def blur_weights(sigmas: np.ndarray) -> np.ndarray:
    """The Gaussian kernels that `IntensityChange.apply` uses, along a new last axis. A sigma of 0 changes nothing."""
    distances, sigmas = np.abs(np.arange(-_MOST_BLUR_RADIUS, _MOST_BLUR_RADIUS + 1)), sigmas[..., None]
    weights = np.exp(-0.5 * (distances / np.maximum(sigmas, 1e-3)) ** 2) * (distances <= _BLUR_SIGMAS * sigmas + 0.5)
    return (weights / weights.sum(axis=-1, keepdims=True)).astype(np.float32)
