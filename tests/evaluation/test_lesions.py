import csv
import json
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage

from segtrial import api
from segtrial.comparison.summary import ComparisonSummary
from segtrial.data.labels import Region
from segtrial.evaluation.lesions import LESION_METRICS, count_lesions, lesion_numbers, total_counts
from segtrial.evaluation.scores import Scores, score_case, score_fields
from segtrial.reporting.report import report_files
from segtrial.runs.results import Arm, Cost, RunSummary, TrainResult
from segtrial.tuning.candidates import Candidate, recommend
from tests.support import assert_exit, load, save

MM = (1, 1, 1)
EMPTY = np.zeros((24, 24, 12), np.uint8)


def cubes(*placed):
    """A mask with a cube for each (x, y, side)."""
    mask = EMPTY.copy()
    for x, y, side in placed:
        mask[x : x + side, y : y + side, 2 : 2 + side] = 1
    return mask


# Predictions and references: one small lesion missed and one invented, and two healthy scans, of which one is marked.
COHORT = {
    "ill": (cubes((2, 2, 3), (20, 2, 1)), cubes((2, 2, 3), (12, 12, 1))),
    "marked": (cubes((5, 5, 1)), EMPTY),
    "clean": (EMPTY, EMPTY),
}


def counted(predicted, reference):
    """The reference's lesions, those found, the predicted ones, and the false ones."""
    return tuple(total_counts(count_lesions(predicted > 0, reference > 0, MM)).values())


def scores_of(cohort, lesions=(1,), labels=(1,), **more):
    rows = [row for name, masks in cohort.items() for row in score_case(name, *masks, labels, MM, 2)]
    names = {label: f"label {label}" for label in labels}
    return Scores(cases=rows, label_names=names, scored_cases=list(cohort), lesion_labels=lesions, **more)


def run_of(cohort, method="supervised", seed=0, lesions=(1,)):
    facts = {"run_id": "", "run_url": "", "model_uri": "", "fold": 0, "steps": 1, "train_seconds": 1, "unlabelled": 0}
    fields = score_fields(scores_of(cohort, lesions))
    result = TrainResult(**fields, **facts, method=method, seed=seed, labelled=2, validation_cases=list(cohort))
    cost = Cost(epoch_seconds=1, cpu_percent=1, memory_mb=1, hardware="")
    return RunSummary(arm=Arm("", None, method), result=result, cost=cost, curve=())


def comparison_of(*runs):
    texts = {"title": "Lesions", "command": "", "settings": "", "baseline": "supervised", "matched_by": "steps"}
    titles = {run.arm.method: run.arm.method for run in runs}
    return ComparisonSummary(**texts, variants=[""], caveats=[], titles=titles, runs=runs)


def test_a_corner_joins_a_lesion_and_only_a_shared_voxel_finds_it():
    diagonal = EMPTY.copy()
    diagonal[[0, 1, 3], [0, 1, 3], [0, 1, 3]] = 1
    assert counted(EMPTY, diagonal) == (2, 0, 0, 0)
    assert counted(cubes((3, 2, 1)), cubes((2, 2, 1))) == (1, 0, 1, 1)
    two, both = cubes((2, 2, 1), (4, 4, 1)), cubes((2, 2, 3))
    assert (counted(both, two), counted(two, both), counted(EMPTY, EMPTY)) == ((2, 2, 1, 0), (1, 1, 2, 0), (0,) * 4)


@pytest.mark.parametrize("density", [0.001, 0.01, 0.1])
def test_leaving_out_empty_slices_changes_no_count(density):
    predicted, reference = np.random.default_rng(0).random((2, 40, 30, 20)) < density
    predicted |= reference & (np.arange(20) < 10)
    (ours, marked), (theirs, drawn) = (ndimage.label(mask, np.ones((3, 3, 3))) for mask in (predicted, reference))
    found, true = (len(set(pieces[predicted & reference])) for pieces in (theirs, ours))
    assert counted(predicted, reference) == (drawn, found, marked, marked - true)


@pytest.mark.parametrize(
    ("side_mm", "names"), [(0.99999994, ["1 to 10", "1000 to 10000"]), (0.05, ["0.0001 to 0.001", "0.1 to 1"])]
)
def test_each_lesion_counts_under_its_own_size_at_any_scale(side_mm, names):
    small, large = count_lesions(cubes((3, 3, 1)) > 0, cubes((2, 2, 10)) > 0, [side_mm] * 3)
    assert [small.name, large.name] == names
    assert (small.predicted_lesions, small.reference_lesions, large.found_lesions) == (1, 0, 1)


def test_a_marked_healthy_scan_is_counted_apart_and_changes_no_mean():
    alone, scores = scores_of({"ill": COHORT["ill"]}), scores_of(COHORT)
    assert scores.by_label() == alone.by_label()
    assert (scores.cases[1].dice, scores.cases[1].hd95_mm, scores.ranked_cases()) == (None, None, [("ill", 27 / 28)])
    expected = {"missed": 0, "both_empty": 1, "negative_scans": 2, "marked_negative_scans": 1}
    expected |= {"marked_negative_ml": 0.001} | dict(zip(LESION_METRICS, (1 / 2, 1 / 3, 0.4, 2 / 3), strict=True))
    assert {name: scores.summary()[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("cohort", "expected"),
    [
        ({"a": COHORT["marked"]}, [None, 0, 0, 1]),
        ({"a": (EMPTY, cubes((2, 2, 1)))}, [0, None, 0, 0]),
        ({"a": COHORT["clean"]}, [None, None, None, 0]),
        ({}, [None] * 4),
    ],
)
def test_a_lesion_figure_is_null_only_if_it_is_undefined(cohort, expected):
    metrics = score_fields(scores_of(cohort))["metrics"]
    assert [metrics[name] for name in LESION_METRICS] == expected


def test_organs_are_pooled_only_if_no_label_is_a_lesion():
    organ = 2 * cubes((12, 2, 5))
    cohort = {"ill": [mask + organ for mask in COHORT["ill"]]}
    found = [scores_of(cohort, lesions, (1, 2)).summary()["lesion_sensitivity"] for lesions in ((1,), ())]
    assert found == [1 / 2, 2 / 3]
    regions = [Region(name="", values=(1, 2), number=1), Region(name="", values=(2,), number=2)]
    assert lesion_numbers(regions, organs=[2]) == (1,)


def test_what_is_unknown_or_undrawn_is_neither_false_nor_healthy():
    (row,) = score_case("ill", *COHORT["ill"], [1], MM, 2, known=np.indices(EMPTY.shape)[0] < 18)
    assert (row.reference_lesions, row.found_lesions, row.false_lesions) == (2, 1, 0)
    summary = scores_of(COHORT, undrawn={1: 1}).summary()
    assert (summary["negative_scans"], summary["false_lesions_per_scan"]) == (1, 1)


def test_score_shows_lesions_only_for_labels_that_are_not_organs(tmp_path, cli):
    for name, masks in COHORT.items():
        for folder, mask in zip(("out", "masks"), masks, strict=True):
            save(tmp_path / folder / f"{name}.nii.gz", mask + 2 * cubes((12, 2, 5)))
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": {"background": 0, "spot": 1, "liver": 2}}))
    folders = tmp_path / "out", tmp_path / "masks"
    done = cli("score", *folders, "--csv", tmp_path / "scores.csv")
    assert [label["lesion"] for label in done.json["labels"]] == [True, False]
    assert (done.json["metrics"]["lesion_f1"], done.err.count("liver")) == (pytest.approx(0.4), 1)
    assert "sensitivity" in done.err
    assert "10 to 100" in done.err
    rows = list(csv.DictReader((tmp_path / "scores.csv").read_text().splitlines()))
    assert [(row["dice"], row["false_lesions"]) for row in rows if row["case"] == "marked"] == [("", "1"), ("1.0", "0")]
    assert api.score(*folders).to_frame("lesion_sizes")["lesion_sensitivity"].tolist() == [0, 1]
    assert "sensitivity" not in cli("score", *folders, "organs=[1,2]").err
    assert_exit(cli("score", *folders, "organs=[3]"), 2, "organs names [3]")


def test_a_comparison_pools_its_runs_lesions():
    summary = comparison_of(run_of(COHORT), run_of({"ill": [cubes((2, 2, 3))] * 2}, seed=1))
    (method,) = summary.methods()
    assert (method.cases, method.metrics["lesion_sensitivity"]) == (1, 2 / 3)
    assert method.metrics["false_lesions_per_scan"] == 2 / 4
    files = report_files(summary)
    (row,) = csv.DictReader(files["tables/lesions.csv"].splitlines())
    assert (row["Found"], row["Negative scans marked"]) == ("2 of 3", "1 of 2")
    assert "<h2>Lesions" in files["report.html"]
    assert "<h2>Lesions" not in report_files(comparison_of(run_of(COHORT, lesions=())))["report.html"]


def test_a_run_of_the_first_format_opens_unchanged_and_joins_a_new_comparison_on_equal_terms():
    new = run_of(COHORT)
    stored = json.loads(new.dumps()) | {"format": 1}
    result, metrics = stored["result"], {"dice": 27 / 56, "missed": 1}
    result |= {"metrics": metrics, "labels": [{"label": 1, "name": "label 1", "metrics": {"dice": 27 / 56}}]}
    result["cases"] = [{key: row[key] for key in row if "lesions" not in key} for row in result["cases"]]
    result["cases"][1] |= {"dice": 0, "hd95_mm": 36, "assd_mm": 36, "nsd": 0, "missed": True}
    old = RunSummary.loads(json.dumps(stored), Path("summary.json"))
    assert old.result.metrics == metrics
    assert comparison_of(old).methods()[0].metrics["lesion_f1"] is None
    assert old.in_variant("").result.metrics.items() <= new.result.metrics.items()


def test_tune_recommends_no_window_that_loses_lesions():
    candidates = [
        Candidate(roi=(8, 8, 8), overlap=0, batch=1, dice=0.8, seconds=seconds, lesion_sensitivity=found)
        for seconds, found in [(9, 0.8), (5, 0.8), (1, 0.7)]
    ]
    assert recommend(candidates, 0.002).seconds == 5


def test_the_counts_agree_with_panoptica_on_real_masks(real_data):
    """The values are panoptica 2.1.7's, with its connected components and many-to-one matching at an IoU over 0.

    It gives each predicted lesion one partner at most, so the found ones are those it matches with the masks swapped.
    """
    masks = {n: load(real_data / "ms_mri" / "masks" / f"patient{n:02}.nii.gz") for n in (2, 7, 8, 26, 27)}
    assert counted(np.roll(masks[2], 2, axis=0), masks[2]) == (27, 19, 27, 9)
    assert counted(ndimage.binary_erosion(masks[26]), masks[26]) == (19, 11, 23, 0)
    assert counted(masks[27], masks[26]) == (19, 4, 61, 57)
    assert counted(masks[8], masks[7]) == (37, 6, 50, 43)
