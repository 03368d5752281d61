"""Which channels of a data set are normalised as CT."""

import logging
from collections.abc import Sequence

import numpy as np

from segtrial.data.channels import says_ct
from segtrial.data.facts import CaseFacts
from segtrial.data.intensity import LEAST_CT_SPREAD
from segtrial.errors import InputError

logger = logging.getLogger(__name__)


def ct_channels(
    cases: Sequence[CaseFacts], normalisation: str | None, modalities: Sequence[str] | None, warn: bool = True
) -> list[bool]:
    """Which channels are CT: by the setting, else by `dataset.json`, else by most scans' intensities."""
    by_look = np.mean([[channel.ct for channel in case.image.channels] for case in cases], axis=0) > 0.5
    spreads = np.median([[channel.high - channel.low for channel in case.image.channels] for case in cases], axis=0)
    rescaled = spreads < LEAST_CT_SPREAD
    if normalisation == "ct" and rescaled.any():
        raise InputError(
            f"normalisation=ct needs Hounsfield units, but the scans span {spreads.min():.3g}. Use zscore."
        )
    if normalisation:
        return [normalisation == "ct"] * len(by_look)
    stated = map(says_ct, modalities or [""] * len(by_look))
    ct = np.array([look if said is None else said for said, look in zip(stated, by_look, strict=True)])
    if warn and (ct & rescaled).any():
        logger.warning("dataset.json says CT, but the scans are not in Hounsfield units, so they are z-scored.")
    return (ct & ~rescaled).tolist()
