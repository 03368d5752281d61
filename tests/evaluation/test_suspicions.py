import numpy as np
import pytest

from segtrial.evaluation.scores import Scores, score_case
from segtrial.evaluation.suspicions import pseudo_label_warnings, score_warnings
from segtrial.reporting.tables import to_latex
from segtrial.storage.tables import to_csv

ORGAN = np.pad(np.ones((4, 4, 4), np.uint8), 2)
NEAR, NOTHING = np.roll(ORGAN, 1, axis=0), 0 * ORGAN


@pytest.mark.parametrize(
    ("predicted", "reference", "count", "expected"),
    [
        (NEAR, ORGAN, 5, []),
        (NEAR, ORGAN, 4, ["Only 4 case(s)"]),
        (ORGAN, ORGAN, 5, ["Dice of 'gland' is 1.0000"]),
        (NOTHING, ORGAN, 5, ["Every prediction of 'gland' is empty"]),
        (ORGAN, NOTHING, 5, ["No validation case holds 'gland'"]),
        (NOTHING, NOTHING, 5, ["No validation case holds 'gland'"]),
        (NEAR, ORGAN, 0, []),
    ],
)
def test_scores_that_are_too_good_or_too_bad_are_doubted(predicted, reference, count, expected):
    names = [f"case{index}" for index in range(count)]
    rows = [row for name in names for row in score_case(name, predicted, reference, [1], (1, 1, 1), 2)]
    doubts = list(score_warnings(Scores(cases=rows, label_names={1: "gland"}, scored_cases=names)))
    assert [doubt[: len(start)] for doubt, start in zip(doubts, expected, strict=True)] == expected


def test_many_absent_labels_give_one_warning():
    rows = [row for name in "abcde" for row in score_case(name, NEAR, ORGAN, range(1, 58), (1, 1, 1), 2)]
    names = {value: f"rib {value}" for value in range(1, 58)}
    (doubt,) = score_warnings(Scores(cases=rows, label_names=names, scored_cases=list("abcde")))
    assert doubt.startswith("No validation case holds 'rib 2', 'rib 3'")


@pytest.mark.parametrize(("share", "collapsed"), [(0.0, True), (0.001, True), (0.03, False), (0.5, True)])
def test_collapsed_pseudo_labels_are_doubted(share, collapsed):
    assert (
        any(pseudo_label_warnings({"guess/foreground_share": share, "guess/labelled_foreground_share": 0.04}))
        == collapsed
    )


def test_text_stays_text_in_spreadsheets_and_latex():
    assert to_csv([{"a": "=1+1", "b": "-0.015", "c": "-1+cmd"}]) == "a,b,c\n'=1+1,-0.015,'-1+cmd\n"
    assert r"\textbackslash{}input\{x\} \& 5\% \\" in to_latex([{"a": r"\input{x} & 5%"}])
