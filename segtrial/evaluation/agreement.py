"""How well predicted volumes agree with the reference's."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

LEAST_PAIRS = 3


@dataclass(frozen=True)
class Agreement:
    """Bland and Altman's figures, of predicted less reference volumes, and the intraclass correlation."""

    bias_ml: float
    limits_ml: tuple[float, float]
    """The 95% limits of agreement: the bias, less and plus 1.96 standard deviations."""
    icc: float | None
    """Shrout and Fleiss's ICC(2,1), for absolute agreement. None if all volumes are equal."""


def agreement(predicted_ml: Sequence[float], reference_ml: Sequence[float]) -> Agreement:
    """Compare the two volumes of at least `LEAST_PAIRS` cases."""
    gaps, cases = np.subtract(predicted_ml, reference_ml), len(predicted_ml)
    bias, sd = float(gaps.mean()), float(gaps.std(ddof=1))
    # The mean squares of a two-way analysis of variance with two raters.
    between_cases = np.add(predicted_ml, reference_ml).var(ddof=1) / 2
    between_raters, residual = cases * bias**2 / 2, sd**2 / 2
    total = between_cases + residual + 2 * (between_raters - residual) / cases
    icc = float((between_cases - residual) / total) if total > 1e-12 else None
    return Agreement(bias, (bias - 1.96 * sd, bias + 1.96 * sd), icc)
