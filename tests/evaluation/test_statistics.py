import numpy as np
import pytest
from scipy import stats

from segtrial.comparison.statistics import differences, holm, seeds_needed


def repeats(values):
    return {(0, seed): value for seed, value in enumerate(values)}


def test_the_interval_and_the_words_have_known_values():
    baseline = repeats([0.70, 0.80, 0.75])
    found = differences(baseline, {"a": repeats([0.714, 0.815, 0.766])})["a"]
    assert found.interval == pytest.approx(0.015 + np.array([-1, 1]) * 4.302653 * 0.001 / np.sqrt(3))
    assert found.words() == "+0.015 Dice (0.013 to 0.017), better"
    assert differences(repeats([0.714, 0.815, 0.766]), {"a": baseline})["a"].verdict == "worse"
    assert (
        differences(baseline, {"a": repeats([0.72, 0.79, 0.76])})["a"]
        .words()
        .endswith("not distinguishable with 3 seeds; a difference like this needs about 44")
    )
    assert differences(baseline, {"a": baseline})["a"].verdict == "not distinguishable"
    assert holm([0.01, 0.04, 0.03]) == pytest.approx([0.03, 0.06, 0.06])


def test_only_shared_repeats_are_paired_and_one_seed_gives_no_verdict():
    baseline = {(0, 0): 0.5, (1, 0): 0.6, (0, 1): 0.9}
    found = differences(baseline, {"a": {(0, 0): 0.6, (1, 0): 0.7}, "b": {(2, 2): 1.0}})
    assert (list(found), found["a"].pairs, found["a"].verdict) == (["a"], 2, "no verdict")
    assert found["a"].words() == "+0.100 Dice"


def simulate(seeds, gain, trials):
    """Verdicts on three methods. The labelled subset sways all alike, and each run's own noise has deviation 1."""
    rng = np.random.default_rng(seeds)
    for _ in range(trials):
        baseline, *others = 5 * rng.normal(size=seeds) + rng.normal(size=(4, seeds))
        others[0] += gain
        yield [each.verdict for each in differences(repeats(baseline), dict(enumerate(map(repeats, others)))).values()]


@pytest.mark.parametrize("seeds", [2, 3, 5])
def test_identical_methods_are_called_different_in_at_most_five_percent_of_trials(seeds):
    wrong = np.mean([verdicts != ["not distinguishable"] * 3 for verdicts in simulate(seeds, 0, 2000)])
    assert 0.02 < wrong <= 0.05 + 2 * np.sqrt(0.05 * 0.95 / 2000)


def test_a_difference_of_three_deviations_is_mostly_found_with_five_seeds():
    assert np.mean([verdicts[0] == "better" for verdicts in simulate(5, 3, 500)]) > 0.65


@pytest.mark.parametrize(("mean", "folds", "tests"), [(0.02, 1, 1), (0.01, 1, 3), (-0.01, 2, 1)])
def test_the_seeds_that_are_asked_for_give_a_verdict_about_four_times_in_five(mean, folds, tests):
    seeds = seeds_needed(mean, 0.02, 3, folds, tests)
    gaps = np.random.default_rng(0).normal(mean, 0.02, (4000, seeds * folds))
    assert 0.78 < np.mean(stats.ttest_1samp(gaps, 0, axis=1).pvalue < 0.05 / tests) < 0.87


def test_only_an_open_verdict_asks_for_seeds():
    scores = {"open": [0.74, 0.8, 0.77], "clear": [0.8, 0.901, 0.85], "nil": [0.72, 0.78, 0.75]}
    found = differences(repeats([0.7, 0.8, 0.75]), {name: repeats(each) for name, each in scores.items()})
    assert {name: each.seeds_needed for name, each in found.items()} == {"open": 14, "clear": None, "nil": None}
    assert found["open"].words().endswith("with 3 seeds; a difference like this needs about 14")
    assert found["nil"].words().endswith("needs over 100")
