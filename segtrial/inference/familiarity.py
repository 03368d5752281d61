"""How a scan differs from all that a model was trained on."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from segtrial.data.facts import ImageFacts
from segtrial.data.intensity import Intensity
from segtrial.errors import FileError
from segtrial.models.card import ModelCard
from segtrial.text import format_size

_FAR_SPACING, _FAR_CONTRAST = 2.0, 10.0
_NARROW_HU = 300.0
"""CT that spans less was clipped or rescaled, and may well have no negative values."""


def unfamiliar(card: ModelCard, facts: ImageFacts) -> Iterator[str]:
    """Each large difference, as a sentence whose subject is the scan."""
    if not card.spacing_range:
        return
    least, most = np.transpose(card.spacing_range)
    sizes = np.sort(facts.spacing)
    if (sizes < least / _FAR_SPACING).any() or (sizes > most * _FAR_SPACING).any():
        trained = f"{format_size(least)} to {format_size(most)}"
        yield f"has voxels of {format_size(sizes)} mm; the model was trained on {trained}"
    # A channel that is z-scored may have any scale.
    for channel, window, (least, _) in zip(facts.channels, card.normalisation, card.contrast_range, strict=True):
        if not window:
            continue
        far = channel.high <= window.low or channel.low >= window.mean or channel.high > 10_000
        far = far or channel.high - channel.low < least / _FAR_CONTRAST
        # A model that learned from such scans has its window near 1000.
        if far or (channel.shifted and window.low < 500):
            yield f"has {_intensities(channel)}; the model was trained on CT in Hounsfield units"


def wrong_units(card: ModelCard, facts: ImageFacts) -> str | None:
    """A sentence about the scan, if the model needs Hounsfield units and the scan is plainly in others."""
    # A model from another tool has no ranges, and its window may be meant for any units.
    ranges = zip(facts.channels, card.normalisation, card.contrast_range, strict=False)
    for index, (channel, window, (least, _)) in enumerate(ranges):
        if not (window and channel.not_hounsfield) or (card.ct and not card.ct[index]):
            continue
        # Scans that were declared as CT have a window even if they lacked the intercept, or were clipped at 0.
        learned_from_such = window.mean > 600 or (
            not channel.shifted and least < _NARROW_HU and channel.high - channel.low > least / _FAR_CONTRAST
        )
        if not learned_from_such:
            remedy = "Subtract 1024" if channel.shifted else "Export it again, or give a model for this kind of scan"
            return f"has {_intensities(channel)}, which are not the Hounsfield units that the model needs. {remedy}."
    return None


def require_units(card: ModelCard, facts: ImageFacts, file: Path) -> None:
    if fault := wrong_units(card, facts):
        raise FileError(file, fault)


def _intensities(channel: Intensity) -> str:
    return f"intensities from {channel.low:.4g} to {channel.high:.4g}"
