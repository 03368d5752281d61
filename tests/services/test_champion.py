"""The champion stays right, whatever people change or delete in MLflow."""

import json
import random
from collections import Counter

import numpy as np
import pytest

from segtrial import api
from segtrial.tracking.champion import find_champion, read_version, sole_access
from segtrial.tracking.models import named_or_default
from segtrial.tracking.store import Store
from tests.support import blob, for_blobs, load, save, write_cases

POOR, FAIR, GOOD = 0.3, 0.8, 2.0


class Lab:
    def __init__(self, data, workspace, stand_in):
        self.data, self.workspace, self.stand_in = write_cases(data, 6), workspace, stand_in
        self.store = Store.open(workspace)
        self.client = self.store.client

    def retrain(self, level=None, data=None, settings=None, **rules):
        self.stand_in.level = level
        rules = api.Retraining(**{"minimum_dice": 0.05, "settle_seconds": 0} | rules)
        return api.retrain(
            data or self.data, for_blobs(name="model", **settings or {}), rules, workspace=self.workspace.root
        )

    def add_scan(self):
        write_cases(self.data, 1, first=len(list(self.data.glob("images/*"))))

    def rollback(self):
        return api.rollback("model", workspace=self.workspace.root)

    def content(self, version):
        return read_version(self.store, "model", version).content()

    def champion(self):
        found = find_champion(self.store, "model")
        return found and self.content(found.version)


@pytest.fixture
def lab(data, workspace, stand_in):
    return Lab(data, workspace, stand_in)


def test_a_higher_dice_does_not_make_up_for_a_lost_lesion(lab):
    for path in lab.data.glob("images/*"):
        image, mask = load(path), load(label := lab.data / "labels" / path.name)
        # A faint lesion of one voxel, which only the lower threshold finds.
        image[0, 0, 0], mask[0, 0, 0] = np.quantile(image[mask == 0], 0.9), 1
        save(path, image), save(label, mask)
    settings = {"organs": [], "keep_largest": []}
    assert lab.retrain(POOR, settings=settings).decision == "promoted"
    result = lab.retrain(GOOD, settings=settings | {"seed": 1})
    evidence = result.evidence
    assert evidence.challenger_dice[1] > evidence.champion_dice[1] + 0.1
    assert 2 * evidence.challenger_detection[1].found_lesions == evidence.champion_detection[1].found_lesions
    assert "lesions of label 1 and the champion" in result.reason
    assert (result.decision, result.champion_version) == ("rejected", "1")
    logged = lab.client.get_run(result.challenger.run_id).data
    assert (logged.metrics["lesion_sensitivity"], logged.metrics["lesion_precision/1 label 1"]) == (0.5, 1)
    assert "Lesions" in logged.tags["mlflow.note.content"]


def test_without_a_name_the_champion_or_else_the_newest_model_in_use_is_taken(lab):
    def default():
        return named_or_default(lab.store, "")

    for seed in (1, 2):
        api.train(lab.data, for_blobs(name="other", seed=seed), workspace=lab.workspace.root)
    lab.client.update_model_version("other", "1", "An edit makes no model new.")
    assert default()[0] == "models:/other/2"
    assert "models:/other/2, the newest" in default()[1]
    assert lab.retrain(POOR, minimum_dice=1).decision == "rejected"
    assert default()[0] == "models:/other/2"
    with sole_access(lab.workspace, "model"):
        lab.client.delete_model_version_tag("model", "1", "segtrial.decision")
        assert default()[0] == "models:/other/2", "its gate is still at work"
    assert lab.retrain(GOOD, settings={"seed": 1}).decision == "promoted"
    api.train(lab.data, for_blobs(name="other", seed=3), workspace=lab.workspace.root)
    assert default()[0] == "models:/model/2"
    assert "the champion of 'model'" in default()[1]


def test_a_challenger_whose_gate_died_is_not_taken(lab, monkeypatch):
    monkeypatch.setattr("segtrial.tasks.retrain.gather_evidence", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        lab.retrain(GOOD)
    with pytest.raises(api.InputError, match="no champion"):
        named_or_default(lab.store, "")


def test_a_missing_champion_is_explained(lab):
    api.train(lab.data, for_blobs(name="model"), workspace=lab.workspace.root)
    with pytest.raises(api.InputError, match=r"gate of `segtrial retrain`.* can give models:/model/1"):
        api.validate("models:/model@champion", lab.data, workspace=lab.workspace.root)


def test_other_data_cannot_take_over_the_champion(lab, tmp_path):
    assert lab.retrain(FAIR, settings={"labels": {"liver": [1]}}).decision == "promoted"
    with pytest.raises(api.InputError, match="label 1 is 'liver', but here it is 'spleen'"):
        lab.retrain(GOOD, settings={"labels": {"spleen": [1]}})
    with pytest.raises(api.InputError, match="another data set"):
        lab.retrain(GOOD, write_cases(tmp_path / "other site", 6, first=50, shape=(14, 10, 8)))
    assert lab.stand_in.trainings == 1


def test_another_modality_cannot_take_over_the_champion(lab):
    mri = {path: load(path) for path in lab.data.glob("images/*")}
    for path, voxels in mri.items():
        save(path, np.where(np.indices(voxels.shape)[1] < 2, -1000, voxels).astype(np.int16))
    assert lab.retrain(0.1, minimum_dice=0).decision == "promoted"
    for path, voxels in mri.items():
        save(path, voxels)
    with pytest.raises(api.InputError, match="learned from CT"):
        lab.retrain(GOOD)


def test_what_was_rolled_back_is_known_by_its_content(lab):
    lab.retrain(POOR)
    second = lab.retrain(GOOD, settings={"seed": 1})
    assert (second.decision, lab.rollback().champion_version) == ("promoted", "1")
    lab.client.delete_run(second.challenger.run_id)
    lab.client.delete_model_version("model", "2")
    again = lab.retrain(GOOD, settings={"seed": 1})
    assert again.decision == "rejected"
    assert "rolled back" in again.reason
    assert again.champion_version == "1"


def test_a_deleted_champion_is_restored_and_people_are_told(lab, webhook, warnings_logged):
    rules = {"notify": "custom-webhook/lab", "start": "champion"}
    lab.retrain(FAIR, **rules)
    assert "no champion to start from" in warnings_logged[0]
    first = lab.champion()
    for delete in (
        lambda: lab.client.delete_model_version("model", "1"),
        lambda: lab.client.delete_registered_model("model"),
    ):
        delete()
        assert (lab.retrain(FAIR, **rules).decision, lab.champion()) == ("promoted", first)
        assert "earlier champion was removed" in webhook[-1]
    assert (len(webhook), lab.stand_in.trainings) == (3, 1)


def test_a_champion_set_by_hand_is_a_change(lab):
    lab.retrain(POOR)
    lab.retrain(GOOD, settings={"seed": 1})
    lab.client.set_registered_model_alias("model", "champion", "1")
    result = lab.retrain(GOOD, settings={"seed": 1})
    assert (result.decision, result.champion_version) == ("promoted", "2")
    tags = lab.client.get_model_version("model", "2").tags
    assert json.loads(tags["segtrial.challenger_dice"]) == {"1": 1.0}


def test_a_scan_that_moves_to_the_test_set_is_a_change(lab):
    save(lab.data / "images" / "extra.nii.gz", blob(99)[0])
    save(lab.data / "images" / "stays.nii.gz", blob(98)[0])
    rows = [f"images/case{index}.nii.gz,labels/case{index}.nii.gz,{'train' if index else 'val'}" for index in range(6)]
    file, decisions = lab.data / "cases.csv", []
    for level, use in ((POOR, "train"), (POOR, "train"), (GOOD, "test")):
        file.write_text(
            "\n".join(["image,label,split", *rows, "images/stays.nii.gz,,train", f"images/extra.nii.gz,,{use}"])
        )
        decisions.append(lab.retrain(level, file, {"method": "mean-teacher"}).decision)
    assert decisions == ["promoted", "unchanged", "promoted"]


@pytest.mark.long
@pytest.mark.parametrize("seed", [0, 1])
def test_random_lives_of_a_model(lab, seed):
    rng, seen = random.Random(seed), Counter()
    allowed, rolled_back = set(), set()
    # What people were last told: how many scans there were, and which model was the champion.
    told_scans = told_champion = None
    actions = {"retrain": 9, "scan": 5, "rollback": 3, "run": 1, "version": 1, "alias": 1, "by hand": 1}
    for action in rng.choices(list(actions), list(actions.values()), k=45):
        before, scans = lab.champion(), len(list(lab.data.glob("images/*")))
        versions = sorted(lab.client.search_model_versions(), key=lambda each: int(each.version))
        chosen = rng.choice(versions) if versions else None
        if action == "scan":
            lab.add_scan()
        elif action == "retrain":
            result = lab.retrain(minimum_dice=0.2, margin=0.01)
            action = result.decision
            if result.decision == "promoted":
                evidence = result.evidence
                assert (evidence.champion_dice is None) == (before is None)
                assert evidence.challenger_dice[1] >= max(0.2, (evidence.champion_dice or {1: 0})[1] + 0.01)
                allowed.add(lab.content(evidence.version))
            else:
                assert lab.champion() == before
            if result.decision == "unchanged":
                assert (scans, before) == (told_scans, told_champion)
            told_scans, told_champion = scans, lab.champion()
        elif action == "rollback":
            try:
                lab.rollback()
            except api.InputError:
                assert lab.champion() == before
                continue
            rolled_back.add(before)
            told_champion = lab.champion()
        elif chosen is None:
            continue
        elif action == "run":
            lab.client.delete_run(chosen.run_id)
        elif action == "version":
            lab.client.delete_model_version("model", chosen.version)
        elif action == "alias":
            lab.client.delete_registered_model_alias("model", "champion")
        elif lab.content(chosen.version) not in rolled_back:
            lab.client.set_registered_model_alias("model", "champion", chosen.version)
            allowed.add(lab.content(chosen.version))
        assert lab.champion() in {None} | allowed - rolled_back, action
        seen[action] += 1
    assert all(seen[event] for event in ("promoted", "rejected", "unchanged", "rollback")), seen
