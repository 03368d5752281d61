import numpy as np
import pytest

from segtrial import api
from segtrial.data.arrivals import settled
from segtrial.data.layouts import find_cases
from segtrial.data.phantoms import write_phantoms
from segtrial.evaluation.lesions import Detection
from segtrial.models.saved import SavedModel
from segtrial.retraining.gate import Detections, decide
from segtrial.runs.folder import RunFolder
from segtrial.settings import Retraining
from segtrial.tracking.champion import sole_access
from segtrial.tracking.store import Store
from tests.support import TINY_PAIRS, assert_exit, tiny, write_cases


@pytest.mark.parametrize(
    ("challenger", "champion", "promote", "reason"),
    [
        ({1: 0.5}, None, True, "reaches the minimum"),
        ({1: 0.9, 2: 0.09}, None, False, "below the minimum"),
        ({1: 0.805}, {1: 0.8}, True, "no label falls"),
        ({1: 0.8049}, {1: 0.8}, False, "margin"),
        ({1: 0.9, 2: 0.78}, {1: 0.8, 2: 0.8}, True, "no label falls"),
        ({1: 0.9, 2: 0.77}, {1: 0.8, 2: 0.8}, False, "label 2 falls by 0.03"),
        ({1: 0.9}, {1: 0.5, 2: 0.1}, False, "label 2 falls"),
        ({1: 0.4}, {1: 0.1}, False, "below the minimum"),
        ({}, {}, False, "No held-out case"),
    ],
)
def test_the_gate(challenger, champion, promote, reason):
    verdict = decide(challenger, champion, Retraining())
    assert verdict.promote == promote
    assert reason in verdict.reason


def counts(found=10, marked=2, lesions=12, healthy=10):
    return Detection(
        reference_lesions=lesions, found_lesions=found, negative_scans=healthy, marked_negative_scans=marked
    )


@pytest.mark.parametrize(
    ("dice", "challenger", "champion", "promote", "reason"),
    [
        (0.9, counts(), counts(), True, "neither finds fewer lesions nor marks more"),
        (0.9, counts(marked=3), counts(), False, "marks 3 of the 10 scans without label 1 and the champion 2"),
        (0.9, counts(found=9), counts(), False, "finds 9 of the 12 lesions of label 1 and the champion 10"),
        (0.9, counts(85, lesions=100), counts(90, lesions=100), True, "lesion_tolerance of 0.05"),
        (0.9, counts(84, lesions=100), counts(90, lesions=100), False, "allows 5 fewer"),
        (0.9, counts(marked=3, healthy=20), counts(healthy=20), True, "no label falls"),
        (0.79, counts(marked=1), counts(), True, "marks fewer scans wrongly"),
        (0.79, counts(marked=1, healthy=20), counts(healthy=20), False, "margin"),
        (0.79, counts(found=9, marked=0), counts(), False, "finds 9"),
        (0.7, counts(marked=0), counts(), False, "label 1 falls"),
    ],
)
def test_the_gate_weighs_lesions_and_healthy_scans(dice, challenger, champion, promote, reason):
    verdict = decide({1: dice}, {1: 0.8}, Retraining(), Detections({1: challenger}, {1: champion}, [1]))
    assert reason in verdict.reason
    assert verdict.promote == promote


def test_the_gate_counts_neither_an_organs_pieces_nor_a_new_labels_marks():
    detections = Detections({1: counts(found=5), 2: counts(marked=5)}, {1: counts()}, [2])
    assert decide({1: 0.9, 2: 0.6}, {1: 0.8}, Retraining(), detections).promote


def test_a_models_life(data, workspace, cli, webhook):
    write_phantoms(data, 10)
    at = ["--workspace", workspace.root]
    rules = [
        "retrain.minimum_dice=0.05",
        "retrain.tolerance=1",
        "retrain.settle_seconds=0",
        "retrain.notify=custom-webhook/lab",
    ]

    def retrain(steps, *pairs):
        done = cli("retrain", data, "--name", "it's", "--steps", steps, "learning_rate=0.02", *pairs, *rules, *at)
        assert done.code == 0, done.err
        return done.json

    def champion():
        return int(Store.open(workspace).client.get_model_version_by_alias("it's", "champion").version)

    def model(result):
        return SavedModel.read(RunFolder.find(workspace, result["challenger"]["run_id"]).model)

    first = retrain(40, *TINY_PAIRS, "epoch_steps=100")
    assert (first["decision"], first["champion_uri"], champion()) == ("promoted", "models:/it's@champion", 1)
    assert retrain(40, *TINY_PAIRS, "epoch_steps=100")["decision"] == "unchanged"

    write_phantoms(data, 14)
    (data / "images" / "broken.nii.gz").write_text("half a scan")
    weak = retrain(2)
    assert (weak["decision"], champion(), model(weak).card.plan) == ("rejected", 1, model(first).card.plan)
    assert "broken.nii.gz" in weak["skipped"][0]["file"]
    assert set(first["evidence"]["cases"]) <= set(weak["evidence"]["cases"])
    tags = Store.open(workspace).client.get_model_version("it's", "2").tags
    assert (tags["segtrial.decision"], tags["segtrial.reason"]) == ("rejected", weak["reason"])

    strong = retrain(300, "retrain.start=champion", "labelled=5")
    assert (strong["decision"], champion()) == ("promoted", 3)
    assert set(model(first).card.trained_on) <= set(model(strong).card.trained_on)

    assert (cli("rollback", "it's", *at).json["champion_version"], champion()) == ("1", 1)
    assert retrain(300, "retrain.start=champion", "labelled=5")["decision"] == "unchanged"
    again = retrain(300, "retrain.start=champion", "labelled=5", "retrain.margin=0")
    assert again["decision"] == "rejected"
    assert "rolled back" in again["reason"]
    assert champion() == 1
    assert cli("rollback", "it's", *at).code == cli("rollback", "nobody", *at).code == 2

    # The champion trained on fold 1's old cases, so they cannot judge it.
    other = retrain(1, "retrain.start=champion", "--fold", "1", "learning_rate=1e-9")
    assert other["evidence"]["left_out"] == 2
    np.testing.assert_allclose(model(other).weights["first0/kernel"], model(first).weights["first0/kernel"], atol=1e-6)

    for change, message in (("labels={both: [1, 2]}", "defined otherwise"), ("window.flip_average=true", "window")):
        refused = cli("retrain", data, "--name", "it's", change, "augment.flips=[x]", *at)
        assert_exit(refused, 2, message)

    with sole_access(workspace, "it's"):
        overlapping = cli("retrain", data, "--name", "it's", *rules, *at)
    assert_exit(overlapping, 2, "is being retrained")
    decisions = [message.split(".")[0].removeprefix("it's: ") for message in webhook]
    assert decisions == ["promoted", "rejected", "promoted", "unchanged", "rejected", "rejected", "failed"]
    assert "Skipped" in webhook[1]


def test_an_unknown_block_is_refused_before_training(prefect_api, phantoms, workspace):
    with pytest.raises(api.InputError, match="not a Prefect block"):
        api.retrain(phantoms, tiny(), Retraining(notify="slack-webhook/nobody"), workspace=workspace.root)


def test_a_file_that_is_still_being_copied_is_left_for_next_time(data, monkeypatch):
    growing = write_cases(data, 3) / "labels" / "case1.nii.gz"
    monkeypatch.setattr("time.sleep", lambda seconds: growing.write_bytes(growing.read_bytes() + b"more"))
    dataset, arriving = settled(find_cases(data), 60)
    assert [case.name for case in dataset.cases] == ["case0", "case2"]
    assert "case1.nii.gz: is still being written" in str(arriving[0])
