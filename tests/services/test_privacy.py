"""What other accounts can reach, and what of a patient's id leaves a workspace."""

import json
import os
import shutil
import socket
import stat
import tempfile
from pathlib import Path

import httpx
import numpy as np
import pytest

from segtrial import api, library
from segtrial.data.folds import StoredFolds, stored_folds
from segtrial.data.learned import leakage_doubts, unseen
from segtrial.models.saved import SavedModel
from segtrial.services.environment import Running, service_variables
from segtrial.services.session import flow_session
from segtrial.storage.records import digest
from segtrial.storage.workspace import Workspace
from tests.formats import save_seg, save_series
from tests.processes import as_another_account
from tests.support import blob, for_blobs, messages, survey

IDS = [str(4711000 + 13 * index) for index in range(5)]


def write_patients(folder, ids=IDS, first=0):
    for index, patient in enumerate(ids, start=first):
        image, mask = blob(index)
        series = save_series(
            folder / f"scan {index}", image, np.eye(4), PatientID=patient, PatientName=f"Quux^{patient}"
        )
        save_seg(folder / f"scan {index}" / "drawn.dcm", series, {"gland": np.roll(mask, index, 0) > 0})
    return folder


def plain_subject(patient):
    return f"dicom-{digest(patient)}"


def traces(patients):
    """The ids, and the hashes of them that anyone can compute."""
    return [each for one in patients for each in (f"Quux^{one}", digest(one), digest("subject", plain_subject(one)))]


def files_with(texts, *places):
    files = [path for place in places for path in (place, *place.rglob("*")) if path.is_file() and path.suffix != ".py"]
    assert files
    return [path for path in files if any(text.encode() in path.read_bytes() for text in texts)]


def test_nothing_that_leaves_a_workspace_depends_on_an_id_and_patients_are_still_known(
    prefect_api, data, workspace, tmp_path
):
    at = {"workspace": workspace.root}
    trained = api.train(write_patients(data), for_blobs(), **at)
    exports = [api.export(trained.model_uri, tmp_path / name, **at) for name in ("folder", "model.onnx")]
    later = write_patients(tmp_path / "later", [*IDS, "9000001"], first=5)
    validated = api.validate(exports[1], later, **at)
    assert validated.left_out == 4
    api.check(data, case_list=tmp_path / "cases.csv", **at)
    assert files_with(traces(IDS), workspace.root, *exports, tmp_path / "cases.csv") == []
    cases = survey(data, workspace).cases
    secret = json.loads((workspace.subjects / "secret.json").read_text())["value"]
    pseudonyms = [secret, *(case.case.subject.removeprefix("person-") for case in cases)]
    assert (
        files_with(
            pseudonyms,
            tmp_path / "cases.csv",
            *exports,
            workspace.artifacts,
            workspace.database,
            validated.report.parent,
        )
        == []
    )

    other = write_patients(tmp_path / "other ids", [f"{each}0" for each in IDS])
    again = library.prepare(other, for_blobs(), **at)
    assert again.card.trained_on == library.prepare(data, for_blobs(), **at).card.trained_on

    elsewhere = {"workspace": tmp_path / "other lab"}
    shutil.copytree(data, later, dirs_exist_ok=True)
    validated = api.validate(exports[1], later, **elsewhere)
    assert validated.left_out == 8
    assert "Only the workspace that trained this model knows its patients" in " ".join(validated.warnings)


def test_an_older_model_still_knows_its_patients_and_is_exported_without_them(data, workspace, tmp_path):
    prepared = library.prepare(write_patients(data), for_blobs(), workspace=workspace.root)
    patients = {f"scan {index}": patient for index, patient in enumerate(IDS)}
    taught = prepared.data.split.labelled
    old = [
        mark for case in taught for mark in (case.image.voxels, digest("subject", plain_subject(patients[case.name])))
    ]
    SavedModel(prepared.card.model_copy(update={"trained_on": tuple(old)}), {"w": np.zeros(1)}).write(tmp_path / "old")
    export = api.export(tmp_path / "old", tmp_path / "export", workspace=workspace.root)
    assert files_with(traces(IDS), tmp_path / "old")
    assert files_with(traces(IDS), export) == []
    later, trained_on = (
        survey(write_patients(tmp_path / "later", first=5), workspace).cases,
        SavedModel.read(export).card.trained_on,
    )
    assert len(unseen(later, old, workspace, later)) == len(unseen(later, trained_on, workspace, later)) == 1
    stranger = Workspace.open(tmp_path / "stranger")
    own = survey(data, stranger).cases
    assert len(unseen(own, trained_on, stranger, own)) == 1


def test_an_older_model_without_a_split_keeps_its_scans_once_they_are_checked(
    data, workspace, tmp_path, warnings_logged
):
    prepared = library.prepare(write_patients(data), for_blobs(fold="all"), workspace=tmp_path / "first")
    cases = prepared.data.split.labelled
    card = prepared.card.model_copy(update={"trained_on": tuple(case.image.voxels for case in cases)})
    SavedModel(card, {"w": np.zeros(1)}).write(tmp_path / "old")

    def exported(name):
        return SavedModel.read(api.export(tmp_path / "old", tmp_path / name, workspace=workspace.root)).card.trained_on

    stranger = Workspace.open(tmp_path / "stranger")
    assert "may have seen these cases" in leakage_doubts(exported("before"), stranger)[0]
    assert "export it again" in warnings_logged[-1]
    api.check(data, workspace=workspace.root)
    assert unseen(cases, exported("after"), stranger, cases) == []


def test_a_case_list_from_another_workspace_still_tells_the_patients(data, workspace, tmp_path):
    api.check(write_patients(data), case_list=tmp_path / "cases.csv", workspace=tmp_path / "first")
    card = library.prepare(tmp_path / "cases.csv", for_blobs(), workspace=workspace.root).card
    later = survey(write_patients(tmp_path / "later", first=5), workspace).cases
    assert len(unseen(later, card.trained_on, workspace, later)) == 1


def test_only_the_secret_that_made_a_roster_can_vouch_for_it(data, workspace, tmp_path):
    trained_on = library.prepare(write_patients(data), for_blobs(), workspace=workspace.root).card.trained_on
    other = library.prepare(data, for_blobs(), workspace=tmp_path / "other").workspace
    assert (len(leakage_doubts(trained_on, workspace)), len(leakage_doubts(trained_on, other))) == (0, 1)
    (workspace.subjects / "secret.json").unlink()
    assert leakage_doubts(trained_on, workspace)


def test_a_stored_split_keeps_its_folds_and_loses_its_plain_hashes(data, workspace):
    # Only the subjects tell these folds, as when each patient has a new scan.
    folds = {f"subject:{plain_subject(patient)}": (3 * index + 1) % 5 for index, patient in enumerate(IDS)}
    found = survey(write_patients(data), workspace)
    (path := workspace.splits / f"{digest(found.dataset.source)}.json").parent.mkdir()
    path.write_text(json.dumps({"format": 1, "source": str(data), "folds": folds}))
    for _ in range(2):
        assert list(stored_folds(found, workspace).values()) == list(folds.values())
    assert files_with(traces(IDS), workspace.splits) == []
    assert len(StoredFolds.read(path).folds) == 15


def test_folders_that_are_named_after_an_id_are_pointed_out(data, workspace):
    write_patients(data / IDS[0], IDS[:1])
    assert "1 series whose paths hold the patient's id" in messages(survey(data, workspace).warnings)


@pytest.fixture
def shared_folder():
    """One that every account can enter, unlike pytest's own."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


@pytest.mark.parametrize("before", ["absent", "empty", "in use"])
def test_another_account_cannot_read_a_new_workspace(shared_folder, before):
    root, data = shared_folder / "workspace", write_patients(shared_folder / "data")
    if before != "absent":
        root.mkdir(0o755)
    if before == "in use":
        (root / "notes.txt").write_text("for everyone")
        (root / "cache").mkdir(0o755)
        shutil.rmtree(Workspace.open(root).splits)
    api.runs(workspace=library.prepare(data, for_blobs(), workspace=root).workspace.root)
    found = as_another_account("find", shared_folder, "-type", "f", "-readable", "-size", "+0").stdout.splitlines()
    assert any(path.startswith(str(data)) for path in found)
    own = {Path(path).name for path in found if path.startswith(str(root))}
    assert own == ({"notes.txt", "workspace.json"} if before == "in use" else set())


def test_a_folder_that_was_made_for_a_group_stays_open_to_it(tmp_path):
    (root := tmp_path / "lab").mkdir()
    root.chmod(0o2770)
    before = os.umask(0o007)
    try:
        workspace = Workspace.open(root)
    finally:
        os.umask(before)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (root, workspace.database)] == [0o2770, 0o660]


@pytest.mark.parametrize(("port", "found"), [(4200, True), (4300, False)])
def test_a_password_goes_only_to_its_own_server_however_that_is_named(workspace, monkeypatch, port, found):
    own = {"PREFECT_API_URL": "http://127.0.0.1:4200/api", "PREFECT_API_AUTH_STRING": "admin:secret"}
    Running(variables=own, public={}, host=socket.gethostname()).write(workspace.running)
    monkeypatch.setenv("PREFECT_API_URL", f"http://localhost:{port}/api/")
    with workspace.lock("up"):
        assert service_variables(workspace) == (own if found else {})


def test_the_server_of_a_single_command_has_a_password(workspace, monkeypatch):
    from prefect.settings import get_current_settings

    monkeypatch.delenv("PREFECT_API_URL", raising=False)
    with flow_session(workspace):
        url, secret = f"{get_current_settings().api.url}/flows/filter", os.environ["PREFECT_API_AUTH_STRING"]
        assert httpx.post(url).status_code == 401
        assert httpx.post(url, auth=tuple(secret.split(":"))).status_code == 200
