"""Bring a scan to the model's grid, in world coordinates: by its centre, or by an affine fit to a template."""

import logging
from typing import NamedTuple

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage

from segtrial.data.facts import ImageFacts
from segtrial.data.intensity import normalise
from segtrial.errors import FileError
from segtrial.registration.model import RegistrationCard

logger = logging.getLogger(__name__)

OUTSIDE = 255
"""In a placed class map, a voxel of the grid that the scan does not cover."""
_FIT_SIDE = 48
_NEAR_FRACTION, _POOR_CORRELATION = 0.1, 0.3


class Placed(NamedTuple):
    image: np.ndarray
    """(x, y, z, channels) float32, normalised. The scan's edges continue outwards, or they would be matched too."""
    classes: np.ndarray
    """(x, y, z) uint8, with 0 for a scan without a mask, or `OUTSIDE`."""
    to_world: np.ndarray
    """4x4, from the grid's voxels to the scan's own millimetres."""


def place(
    voxels: np.ndarray,
    classes: np.ndarray | None,
    facts: ImageFacts,
    card: RegistrationCard,
    template: np.ndarray | None,
    source: object,
) -> Placed:
    """Normalise a scan and resample it onto the model's grid, with its class map if it has one.

    `voxels` and `classes` already have the grid's spacing, but still lie along the scan's own axes.
    """
    if voxels.shape[3] != len(card.normalisation):
        raise FileError(
            str(source), f"has {voxels.shape[3]} channel(s), but the model takes {len(card.normalisation)}. Give those."
        )
    image, shape = normalise(voxels, facts.channels, card.normalisation), card.plan.patch
    own = facts.grid.affine @ coarser(np.divide(facts.shape, voxels.shape[:3]))
    # The grid's centre is moved to a voxel of the scan, so that an upright scan is copied without blurring.
    first = np.floor(np.subtract(voxels.shape[:3], shape) / 2)
    centre = apply_affine(own, first + np.subtract(shape, 1) / 2)
    to_world = from_matvec(np.diag(card.spacing), centre - card.spacing * np.subtract(shape, 1) / 2)
    if template is not None:
        to_world = own @ _best_fit(image[..., 0], np.linalg.solve(own, to_world), template, source)
    matrix = np.linalg.solve(own, to_world)
    channels = [_sampled(channel, matrix, shape) for channel in np.moveaxis(image, -1, 0)]
    known = np.zeros(voxels.shape[:3], np.uint8) if classes is None else classes
    labels = ndimage.affine_transform(known, matrix, output_shape=shape, order=0, mode="grid-constant", cval=OUTSIDE)
    return Placed(np.stack(channels, axis=-1), labels, to_world)


def coarser(factors: np.ndarray | tuple[int, ...]) -> np.ndarray:
    """4x4, from the voxels of a grid that is coarser by these factors to those of the fine one."""
    return from_matvec(np.diag(np.asarray(factors, float)), (np.asarray(factors) - 1) / 2)


def _sampled(volume: np.ndarray, matrix: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return ndimage.affine_transform(volume, matrix, output_shape=shape, order=1, mode="nearest")


def _best_fit(volume: np.ndarray, centred: np.ndarray, template: np.ndarray, source: object) -> np.ndarray:
    """4x4, from the template's voxels to the matching ones of a whole scan. `centred` is the same without a fit.

    A fit finds only what is near its start, so it also starts from where the centres of mass coincide.
    """
    starts, shifted = [centred], centred.copy()
    shifted[:3, 3] += _centre_of_mass(volume) - apply_affine(centred, _centre_of_mass(template))
    if np.abs(shifted - centred).max() > _NEAR_FRACTION * min(template.shape):
        starts.append(shifted)
    fits = [(*_fitted(_sampled(volume, start, template.shape), template, source), start) for start in starts]
    correlation, matrix, start = max(fits, key=lambda fit: fit[0])
    if correlation < _POOR_CORRELATION:
        logger.warning(
            "%s: fits the other scans poorly, with a correlation of %.2f. Check its result, or crop it like them.",
            source,
            correlation,
        )
    return start @ matrix


def _centre_of_mass(volume: np.ndarray) -> np.ndarray:
    if volume.min() == volume.max():
        return (np.array(volume.shape) - 1) / 2
    return np.array(ndimage.center_of_mass(volume - volume.min()))


def _fitted(volume: np.ndarray, template: np.ndarray, source: object) -> tuple[float, np.ndarray]:
    """The correlation, and the 4x4 from the template's voxels to the matching ones of a volume on the same grid."""
    # Imported here, since a model that aligns by centres may run without it.
    import SimpleITK as sitk

    if min(template.shape) < 4:
        raise FileError(str(source), "has too few slices for an affine fit. Set registration.align=centres.")
    fixed, moving = (sitk.GetImageFromArray(np.ascontiguousarray(each.T, np.float32)) for each in (template, volume))
    finest = max(1, round(max(template.shape) / _FIT_SIDE))
    transform = sitk.AffineTransform(3)
    transform.SetCenter((np.subtract(template.shape, 1) / 2).tolist())
    method = sitk.ImageRegistrationMethod()
    # With one thread the sums, and so the result, are the same on every machine.
    method.SetNumberOfWorkUnits(1)
    method.SetMetricAsCorrelation()
    method.SetInterpolator(sitk.sitkLinear)
    method.SetOptimizerAsRegularStepGradientDescent(1.0, 0.01, 150, 0.8, gradientMagnitudeTolerance=1e-9)
    method.SetOptimizerScalesFromPhysicalShift()
    method.SetShrinkFactorsPerLevel([4 * finest, 2 * finest])
    method.SetSmoothingSigmasPerLevel([2 * finest, finest])
    method.SetInitialTransform(transform, inPlace=True)
    try:
        method.Execute(fixed, moving)
    except RuntimeError as error:
        raise FileError(
            str(source), "could not be fitted to the other scans. Set registration.align=centres."
        ) from error
    matrix, centre = np.reshape(transform.GetMatrix(), (3, 3)), np.array(transform.GetCenter())
    fit = from_matvec(matrix, centre + transform.GetTranslation() - matrix @ centre)
    # ITK's own figure is of the overlap alone, which a fit can improve by sliding off the scan.
    with np.errstate(invalid="ignore"):
        correlation = np.corrcoef(_sampled(volume, fit, template.shape).ravel(), template.ravel())[0, 1]
    return float(np.nan_to_num(correlation)), fit
