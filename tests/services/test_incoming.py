import os

import numpy as np
import pytest

from segtrial import api
from segtrial.errors import InputError
from segtrial.services.schedules import load_service
from segtrial.settings import Retraining
from tests.processes import artifacts_of
from tests.support import blob, for_blobs, load, messages, save, write_cases


def test_nights_of_incoming_scans_and_corrections(data, workspace, tmp_path, stand_in, webhook, prefect_api):
    write_cases(data, 10)
    stand_in.level, incoming, out = 1.5, tmp_path / "incoming", workspace.root / "predictions" / "lab"
    incoming.mkdir()
    rules = Retraining(incoming=incoming, settle_seconds=0, notify="custom-webhook/lab")

    def night(**changes):
        return api.retrain(data, for_blobs(name="lab", **changes), rules, workspace=workspace.root)

    assert (night().decision, out.exists()) == ("promoted", False)

    save(incoming / "usual.nii.gz", blob(20)[0])
    save(incoming / "odd.nii.gz", np.roll(blob(21)[0], -2, axis=0))
    (incoming / "broken.nii.gz").write_text("half a file")
    second = night()
    assert (second.decision, [path.name for path in second.incoming.outputs]) == (
        "unchanged",
        ["odd.nii.gz", "usual.nii.gz"],
    )
    assert "odd: cut by the edge" in webhook[-1]
    assert "broken.nii.gz" in webhook[-1]
    assert "usual" not in webhook[-1]
    assert "The next retraining of <b>lab</b>" in second.incoming.review.read_text()
    shown = artifacts_of(prefect_api)
    assert "odd" in shown["least-trusted"]
    assert shown["least-trusted-1"].startswith("data:image/")

    (incoming / "broken.nii.gz").unlink()
    third = night()
    assert (third.decision, third.incoming, stand_in.trainings) == ("unchanged", None, 1)

    save(out / "odd.nii.gz", corrected := np.roll(blob()[1], -1, axis=0))
    save(out / "Segmentation.nii.gz", corrected)
    os.utime(incoming / "odd.nii.gz")
    os.utime(save(incoming / "usual.nii.gz", blob(23)[0]), (0, 0))
    stand_in.level = 1.4
    fourth = night()
    assert fourth.challenger.labelled + len(fourth.challenger.validation_cases) == 11
    assert "save it over the one that it corrects" in messages(fourth.skipped)
    assert [path.name for path in fourth.incoming.outputs] == ["usual_2.nii.gz"]
    assert [(each.case, each.use) for each in fourth.reviewed] == [("odd", "training")]
    assert "odd: training" in artifacts_of(prefect_api)["summary"]
    assert np.array_equal(load(out / "odd.nii.gz"), corrected)

    assert "odd," not in fourth.incoming.summary.read_text()

    # Another patient is exported under a name whose mask is corrected.
    save(incoming / "odd.nii.gz", blob(24)[0])
    fifth = night()
    assert "has gone or was replaced" in messages(fifth.skipped)
    assert "odd_2.nii.gz" in [path.name for path in fifth.incoming.outputs]

    save(incoming / "late.nii.gz", blob(22)[0])
    with pytest.raises(InputError, match="--labelled 50"):
        night(labelled=50)
    assert (out / "late.nii.gz").exists()


def test_a_schedules_folders_start_at_its_file(tmp_path):
    (tmp_path / "up.yaml").write_text("models: [{name: a, data: d, incoming: new, outgoing: 2026, every_seconds: 9}]")
    rules = load_service(tmp_path / "up.yaml").models[0].settings.retrain
    assert (rules.incoming, rules.outgoing) == (str(tmp_path / "new"), str(tmp_path / "2026"))


def test_two_models_of_a_schedule_cannot_share_their_masks(tmp_path):
    model = "data: d, incoming: new, outgoing: masks, every_seconds: 9"
    (tmp_path / "up.yaml").write_text(f"models: [{{name: a, {model}}}, {{name: b, {model}}}]")
    with pytest.raises(InputError, match="two models the outgoing folder"):
        load_service(tmp_path / "up.yaml")
