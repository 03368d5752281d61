"""The mean, spread and confidence interval of a score over a cohort."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from segtrial.settings.types import Frozen

RESAMPLES = 2000
LEAST_SUBJECTS = 5
"""Fewer have too few different resamples to give an interval."""
Interval = tuple[float, float]


class Observation(NamedTuple):
    """One label's score in one case."""

    case: str
    label: int
    value: float


class Spread(Frozen):
    """One metric over a cohort. With several labels, `sd` and `median` are those of the cases' means over labels."""

    cases: int
    subjects: int | None
    """None for scores that were stored without their subjects."""
    mean: float
    """The mean over labels of the mean over cases."""
    sd: float | None
    median: float
    interval: Interval | None
    """The 95% interval of the mean, from a bootstrap over subjects."""


def spread(observations: Sequence[Observation], subjects: Mapping[str, str | None]) -> Spread:
    """Describe one or more observations. `subjects` gives each case's subject."""
    cases, labels, values = (np.array(column) for column in zip(*observations, strict=True))
    names, case_index = np.unique(cases, return_inverse=True)
    by_case = np.bincount(case_index, values) / np.bincount(case_index)
    subject_index = np.unique([subjects[name] or "" for name in names], return_inverse=True)[1][case_index]
    label_index = np.unique(labels, return_inverse=True)[1]
    sums, counts = np.zeros((2, subject_index.max() + 1, label_index.max() + 1))
    np.add.at(sums, (subject_index, label_index), values)
    np.add.at(counts, (subject_index, label_index), 1)
    subject_count = len(sums) if all(subjects[name] for name in names) else None
    interval = None
    if (subject_count or 0) >= LEAST_SUBJECTS:
        # Resamples in which all scores are equal have no error, and would put an end at infinity.
        interval = tuple(np.clip(_bootstrap_t(sums, counts), values.min(), values.max()).tolist())
    return Spread(
        cases=len(names),
        subjects=subject_count,
        mean=np.mean(sums.sum(axis=0) / counts.sum(axis=0)),
        sd=float(by_case.std(ddof=1)) if len(names) > 1 else None,
        median=np.median(by_case),
        interval=interval,
    )


def _bootstrap_t(sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The ends of the studentised interval, from the (subjects, labels) sums and numbers of the scores.

    Scores are skewed by a few failures, for which the plain percentiles of the resampled means are too narrow.
    """
    subjects = len(sums)
    (mean,), (error,) = _mean_and_error(np.ones((1, subjects)), sums, counts)
    if np.isclose(error, 0, atol=1e-12):
        return np.array([mean, mean])
    # With a fixed seed, the same scores give the same interval.
    drawn = np.random.default_rng(0).multinomial(subjects, np.full(subjects, 1 / subjects), RESAMPLES)
    means, errors = _mean_and_error(drawn.astype(float), sums, counts)
    ratios = (means - mean) / np.maximum(errors, 1e-9 * error)
    return mean - error * np.quantile(ratios, [0.975, 0.025])


def _mean_and_error(drawn: np.ndarray, sums: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each resample's mean and standard error. `drawn` is (resamples, subjects): how often each subject is in it."""
    subjects, labels = sums.shape
    scored = drawn @ counts
    weights = np.divide(1, scored, out=np.zeros_like(scored), where=scored > 0)
    # A resample that lacks a rare label keeps the cohort's mean for it.
    means = np.where(scored > 0, drawn @ sums * weights, sums.sum(axis=0) / counts.sum(axis=0))
    influences = (weights @ sums.T - (weights * means) @ counts.T) / labels
    return means.mean(axis=1), np.sqrt((drawn * influences**2).sum(axis=1) * subjects / (subjects - 1))
