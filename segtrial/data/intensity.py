"""What a scan's intensities are like, and how they are normalised for a network."""

import statistics
from collections.abc import Sequence

import numpy as np

from segtrial.settings.types import Frozen

AIR_HU = -1024.0
MOST_HU = 4096
"""Only padding and metal lie further from 0."""
_CONTEXT_HU, _LEAST_DEVIATION_HU = 200.0, 80.0
_MOST_DEVIATIONS = 5.0
_SAMPLE_VOXELS = 200_000
LEAST_CT_SPREAD = 50.0
"""A scan whose intensities span less is not in Hounsfield units."""


class Intensity(Frozen):
    """One channel of one scan. `low` and `high` are its 0.5 and 99.5 percentiles."""

    low: float
    high: float
    mean: float
    deviation: float
    ct: bool
    shifted: bool = False
    """If it is CT, it lacks the intercept, so that air is near 0 and soft tissue near 1000."""

    @property
    def not_hounsfield(self) -> bool:
        """Whether it is plainly in other units. A crop of soft tissue does not look like CT either, but may be."""
        if self.ct:
            return False
        soft_tissue = self.low > 10 and self.high < 400
        rescaled = self.high - self.low < LEAST_CT_SPREAD or self.low >= 0
        return self.shifted or self.high > 10_000 or (rescaled and not soft_tissue)


class CtWindow(Frozen):
    """Clip to `low`..`high` Hounsfield units, then subtract `mean` and divide by `deviation`."""

    low: float
    high: float
    mean: float
    deviation: float


Normalisation = tuple[CtWindow | None, ...]
"""For each channel, one window for all scans, or None to z-score each scan by itself."""


def describe(voxels: np.ndarray, modalities: Sequence[str] = ()) -> tuple[Intensity, ...]:
    """The intensities of each channel of (x, y, z, channels) voxels, from an even sample.

    `modalities` are what DICOM says of the channels.
    """
    step = max(1, int((voxels[..., 0].size / _SAMPLE_VOXELS) ** (1 / 3)))
    channels = []
    for channel in range(voxels.shape[3]):
        sampled = voxels[::step, ::step, ::step, channel].astype(np.float64)
        modality, padding = "".join(modalities[channel : channel + 1]), sampled < -MOST_HU
        if padding.any() and _is_padded_ct(sampled, padding, modality):
            sampled[padding] = AIR_HU
        sample = sampled.ravel()
        low, high = np.percentile(sample, [0.5, 99.5])
        shifted = _is_shifted(sample)
        ct = not shifted and _is_ct(sampled, low, high, modality)
        mean, deviation = sample.mean(), sample.std()
        channels.append(Intensity(low=low, high=high, mean=mean, deviation=deviation, ct=ct, shifted=shifted))
    return tuple(channels)


def _is_ct(sampled: np.ndarray, low: float, high: float, modality: str) -> bool:
    if modality in ("MR", "PT") or low < -MOST_HU:
        return False
    if modality == "CT" and low < -30 and high - low >= LEAST_CT_SPREAD:
        return True
    # Fat and air are negative even in a soft-tissue window; most MRI is positive, or z-scored and small.
    return bool(np.mean(sampled < -30) > 0.03 and -30 < high < MOST_HU and not _is_signed_mri(sampled, high - low))


def _is_padded_ct(sampled: np.ndarray, padding: np.ndarray, modality: str) -> bool:
    """Whether the very low values are mostly one, such as -32768, and the rest is CT by itself."""
    if padding.all() or np.mean(sampled[padding] == sampled.min()) < 0.5:
        return False
    rest = sampled[~padding]
    low, high = np.percentile(rest, [0.5, 99.5])
    return not _is_shifted(rest) and _is_ct(rest.reshape(1, 1, -1), low, high, modality)


def _is_shifted(sample: np.ndarray) -> bool:
    # The lowest value may be the scanner's padding, unless it is that of air.
    inside = sample if AIR_HU <= sample.min() <= -1000 else sample[sample > sample.min()]
    return bool(inside.size and np.mean(inside < -100) < 0.005 and np.mean((inside > 800) & (inside < 1250)) > 0.1)


def _is_signed_mri(sampled: np.ndarray, spread: float) -> bool:
    """Whether the scan is MRI with negative values: it is near 0 outside the body, and lacks CT's peaks.

    Those peaks are at the Hounsfield units of air and of soft tissue.
    """
    corners = sampled[np.ix_([0, -1], [0, -1])]
    empty = np.abs(np.median(corners, axis=2)).max() <= 0.01 * spread
    air, below_air = (np.mean(np.abs(sampled - level) < 50) for level in (-1000, -1200))
    # CT that was padded or masked with 0 still has its soft tissue.
    soft = np.sum((sampled > 10) & (sampled < 90)) / (np.sum(sampled != 0) + 1)
    return bool(empty and air < max(0.03, 3 * below_air) and soft < 0.1)


def fit_window(foreground: np.ndarray) -> CtWindow:
    """The window for a sample of labelled voxels in Hounsfield units.

    It is widened round an organ of even density, since the fat, vessels and bone near it tell where it is.
    """
    low, high = np.percentile(foreground, [0.5, 99.5])
    clipped = np.clip(foreground, low, high)
    mean = clipped.mean()
    return CtWindow(
        low=min(low, mean - _CONTEXT_HU),
        high=max(high, mean + _CONTEXT_HU),
        mean=mean,
        deviation=max(clipped.std(), _LEAST_DEVIATION_HU),
    )


def shared_window(windows: Sequence[CtWindow]) -> CtWindow:
    """One window for several labels, from the window of each. It suits the typical label, and reaches them all.

    A window fitted to all labelled voxels at once would follow the largest label. Beside a bone, soft organs would
    then have almost no contrast.
    """
    means = [window.mean for window in windows]
    mean, deviation = statistics.median_low(means), statistics.median_low(window.deviation for window in windows)
    low, high = min(window.low for window in windows), max(window.high for window in windows)
    return CtWindow(
        low=max(low, min(mean - _MOST_DEVIATIONS * deviation, *means)),
        high=min(high, max(mean + _MOST_DEVIATIONS * deviation, *means)),
        mean=mean,
        deviation=deviation,
    )


def normalise(voxels: np.ndarray, own: Sequence[Intensity], normalisation: Normalisation) -> np.ndarray:
    """(..., channels) raw voxels to float32 near zero. `own` describes the whole scan that they are from."""
    result = np.array(voxels, np.float32)
    for channel, (scan, window) in enumerate(zip(own, normalisation, strict=True)):
        values = result[..., channel]
        if window:
            np.clip(values, window.low, window.high, out=values)
        values -= (window or scan).mean
        values /= (window or scan).deviation or 1.0
    return result


def background(own: Sequence[Intensity]) -> np.ndarray:
    """The raw value of each channel with which a scan is padded."""
    return np.array([channel.low for channel in own], np.float32)


def rescaling(source: Normalisation, target: Normalisation) -> np.ndarray:
    """What turns voxels of one normalisation into those of another, whose CT windows are no wider.

    Returns float32 (4, channels): a factor, an offset, and then the least and the greatest value to clip to.
    """
    most, columns = np.finfo(np.float32).max, []
    for old, new in zip(source, target, strict=True):
        if old and new:
            shifted = (old.deviation, old.mean - new.mean, new.low - new.mean, new.high - new.mean)
            columns.append(np.divide(shifted, new.deviation))
        else:
            columns.append(np.array([1, 0, -most, most]))
    return np.stack(columns, axis=1).astype(np.float32)
