import numpy as np
import pytest

from segtrial.evaluation.agreement import agreement
from segtrial.evaluation.intervals import Observation, spread

TRIALS = 400


def cohort(rng, subjects, most_scans, labels):
    """Dice that is skewed as real scores are. A subject's scans are much alike, and every label's true mean is 0.8."""
    found, owners = [], {}
    for subject in range(subjects):
        own = rng.beta(8, 2, labels)
        for scan in range(rng.integers(1, most_scans + 1)):
            owners[case := f"{subject}-{scan}"] = str(subject)
            # Any label but the first is absent from some scans.
            present = [label for label in range(labels) if not label or rng.random() < 0.6]
            found += [Observation(case, label, rng.beta(200 * own[label], 200 * (1 - own[label]))) for label in present]
    return found, owners


def coverage(subjects, most_scans, labels, subjects_known=True):
    rng, covered = np.random.default_rng(subjects + most_scans + labels), 0
    for _ in range(TRIALS):
        found, owners = cohort(rng, subjects, most_scans, labels)
        low, high = spread(found, owners if subjects_known else {case: case for case in owners}).interval
        covered += low <= 0.8 <= high
    return covered / TRIALS


@pytest.mark.parametrize(("subjects", "most_scans", "labels"), [(8, 1, 1), (25, 1, 1), (12, 6, 1), (25, 6, 3)])
def test_intervals_cover_the_truth_95_times_in_100(subjects, most_scans, labels):
    # Three standard errors of a count of 400 trials.
    assert coverage(subjects, most_scans, labels) == pytest.approx(0.95, abs=0.033)


def test_taking_scans_for_subjects_would_not():
    assert coverage(12, 6, 1, subjects_known=False) < 0.8


def test_known_figures():
    values = {("a", 1): 0.2, ("b", 1): 0.4, ("c", 1): 0.9, ("a", 2): 1.0}
    found = spread([Observation(*key, value) for key, value in values.items()], {"a": "x", "b": "x", "c": "y"})
    # The labels' means are 0.5 and 1, and the cases' are 0.6, 0.4 and 0.9.
    assert (found.cases, found.subjects, found.interval) == (3, 2, None)
    assert (found.mean, found.median, found.sd) == pytest.approx((0.75, 0.6, np.std([0.6, 0.4, 0.9], ddof=1)))


@pytest.mark.parametrize("values", [[0.7] * 6, [1, 1, 1, 1, 1, 400], [0, 0, 0, 0, 0.9]])
def test_ties_give_a_finite_interval_round_the_mean(values):
    found = spread(
        [Observation(str(n), 1, value) for n, value in enumerate(values)], {str(n): str(n) for n in range(6)}
    )
    low, high = found.interval
    assert min(values) <= low <= found.mean + 1e-12
    assert found.mean - 1e-12 <= high <= max(values)


def test_scores_that_were_stored_without_subjects_get_no_interval():
    found = spread([Observation(str(n), 1, n / 10) for n in range(9)], dict.fromkeys(map(str, range(9))))
    assert (found.subjects, found.interval, found.mean) == (None, None, pytest.approx(0.4))


def test_agreement_of_volumes_follows_the_analysis_of_variance():
    table = np.array([[9, 2], [6, 1], [8, 4], [7, 1], [10, 5], [6, 2]], float)
    cases, grand = len(table), table.mean()
    rows, columns = 2 * table.mean(axis=1).var(ddof=1), cases * table.mean(axis=0).var(ddof=1)
    error = ((table - table.mean(axis=1, keepdims=True) - table.mean(axis=0) + grand) ** 2).sum() / (cases - 1)
    found = agreement(*table.T)
    assert found.icc == pytest.approx((rows - error) / (rows + error + 2 * (columns - error) / cases))
    assert (found.bias_ml, *found.limits_ml) == pytest.approx((5.1667, 2.8754, 7.4580), abs=1e-3)
    assert (agreement([1, 2, 3], [1, 2, 3]).icc, agreement([2, 2, 2], [2, 2, 2]).icc) == (1, None)
