import csv
import io

import numpy as np
import pytest

from segtrial.evaluation.metrics import Metrics, measure
from segtrial.evaluation.scores import Scores, score_case
from segtrial.storage.tables import to_csv
from tests.support import blob, save


def test_two_parallel_plates_have_known_distances():
    first, second = np.zeros((2, 8, 5, 5), bool)
    first[1], second[3] = True, True
    assert measure(first, second, (1.5, 1, 1), tolerance_mm=2) == Metrics(0, 3, 3, 0, 0.0375, 0.0375)
    assert measure(first, second, (1.5, 1, 1), tolerance_mm=3).nsd == 1
    assert measure(first, first | second, (1.5, 1, 1), 2) == Metrics(2 / 3, 3, 1, 2 / 3, 0.0375, 0.075)
    assert measure(first, first, (1.5, 1, 1), 2) == Metrics(1, 0, 0, 1, 0.0375, 0.0375)


def test_a_missed_label_is_a_failure_and_an_absent_one_is_counted():
    reference, empty = np.zeros((2, 3, 4, 6), np.uint8)
    reference[1, 1, 1], reference[2, 2, 2] = 1, 2
    rows = score_case("a", empty, reference, [1, 2], (1, 1, 2), 2)
    rows += score_case("b", reference == 1, reference == 1, [1, 2], (1, 1, 2), 2)
    assert (rows[0].dice, rows[0].nsd, rows[0].hd95_mm, rows[0].assd_mm) == (0, 0, 13, 13)
    summary = Scores(cases=rows, label_names={1: "x", 2: "y"}, scored_cases=("a", "b")).summary()
    assert (summary["dice"], summary["missed"], summary["both_empty"]) == (0.25, 2, 1)


def test_no_cell_is_a_formula():
    names = ["=1+1", "+1", "-x", "@SUM(A1)", "\t=1", 'a,"b"\nc']
    rows = list(csv.DictReader(io.StringIO(to_csv([{"case": name, "gain": -0.5} for name in names]))))
    assert [row["case"] for row in rows] == [*(f"'{name}" for name in names[:-1]), names[-1]]
    assert rows[0]["gain"] == "-0.5"


def test_score_agrees_with_monai_on_real_pancreas_masks(real_data, cli):
    masks = real_data / "pancreas_masks"
    found = {row["case"]: row for row in cli("score", masks / "predictions", masks / "labels").json["cases"]}
    expected = list(csv.DictReader((real_data / "reference" / "pancreas_metrics.csv").read_text().splitlines()))
    assert len(found) == len(expected) == 73
    for row in expected:
        ours = [found[row["case"]][name] for name in ("dice", "hd95_mm", "assd_mm", "nsd")]
        assert ours == pytest.approx([float(value) for value in list(row.values())[1:]], abs=1e-3)


def test_score_names_unmatched_files(tmp_path, cli):
    for name in ("references/a.nii.gz", "references/b.nii", "predictions/a.nii"):
        save(tmp_path / name, blob()[1])
    done = cli("score", tmp_path / "predictions", tmp_path / "references")
    assert (done.code, done.json["metrics"]["dice"]) == (0, 1)
    assert "1 reference(s) have no prediction and are not in the scores: b" in done.err
    save(tmp_path / "predictions/b.nii", blob(shape=(9, 9, 9))[1], np.diag([2, 1, 1, 1]) + 50 * np.eye(4, k=3))
    save(tmp_path / "predictions/c.nii", blob()[1])
    done = cli("score", tmp_path / "predictions", tmp_path / "references")
    assert (done.code, "b.nii: has a drawing of which" in done.err, "c.nii: has no reference" in done.err) == (2, 1, 1)


def test_score_merges_labels_as_the_model_did(tmp_path, cli):
    mask = blob(values=(1, 2))[1]
    folders = save(tmp_path / "predictions/a.nii", mask.clip(max=1)), save(tmp_path / "references/a.nii", mask)
    assert "holds no voxel with the value(s) [2]" in cli("score", *folders).json["warnings"][0]
    merged = cli("score", *folders, "labels={gland: [1, 2]}").json
    assert (merged["metrics"]["dice"], merged["labels"][0]["name"], merged["warnings"]) == (1, "gland", [])
