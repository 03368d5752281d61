"""How a scan differs from all that a model was trained on."""

from collections.abc import Iterator

import numpy as np

from segtrial.data.facts import ImageFacts
from segtrial.models.card import ModelCard
from segtrial.text import format_size

_FAR_SPACING, _FAR_CONTRAST = 2.0, 10.0


def unfamiliar(card: ModelCard, facts: ImageFacts) -> Iterator[str]:
    """Each large difference, as a sentence whose subject is the scan."""
    if not card.spacing_range:
        return
    least, most = np.transpose(card.spacing_range)
    sizes = np.sort(facts.spacing)
    if (sizes < least / _FAR_SPACING).any() or (sizes > most * _FAR_SPACING).any():
        trained = f"{format_size(least)} to {format_size(most)}"
        yield f"has voxels of {format_size(sizes)} mm; the model was trained on {trained}"
    for channel, window, (least, most) in zip(facts.channels, card.normalisation, card.contrast_range, strict=True):
        if window:
            far = channel.high <= window.low or channel.low >= window.mean or channel.high > 10_000
            far = far or channel.high - channel.low < least / _FAR_CONTRAST
            # A model that learned from such scans has its window near 1000.
            far = far or (channel.shifted and window.low < 500)
        else:
            far = not least / _FAR_CONTRAST <= channel.high - channel.low <= most * _FAR_CONTRAST
        if far:
            expected = "CT in Hounsfield units" if window else f"spreads of {least:.4g} to {most:.4g}"
            yield f"has intensities from {channel.low:.4g} to {channel.high:.4g}; the model was trained on {expected}"
