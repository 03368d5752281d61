"""One record for each prediction, whatever happens to the scans and the masks."""

import base64
import io
import json
import shutil

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image

from segtrial import api
from segtrial.data.labels import colour
from segtrial.errors import FileError
from segtrial.evaluation.slices import CaseVolumes
from segtrial.evaluation.thumbnails import SIDE, draw_views
from segtrial.prediction.folder import MaskFolder
from segtrial.review.decisions import Outdated, Reviewer, Ticket
from tests.release.archives import unpack
from tests.review.support import edited, named, patient, predict, states
from tests.support import assert_exit, load, messages, save


def test_the_command_accepts_rejects_and_lists(model, data, out, workspace, cli):
    for number, name in enumerate("abc"):
        save(data / f"{name}.nii.gz", patient(number))
    (data / "broken.nii.gz").write_text("half a file")
    predict(model, data, out, workspace)
    save(out / "c.nii.gz", edited(load(out / "c.nii.gz")))
    assert_exit(cli("review", out, "--accept", "a", "--reject", "typo"), 2, "There is no case 'typo'")
    assert_exit(cli("review", out, "--accept", "a", "--reject", "a.nii.gz"), 2, "both accepted and rejected")
    assert_exit(cli("review", out, "--accept", "broken"), 2, "has no mask, since it failed")
    assert_exit(cli("review", data, "--list"), 2, "holds no records")
    assert states(out)["a"] == "waiting"
    assert_exit(cli("review", out, "--accept", "a", "--reject", "b", "--note", "=bad <b>", "--by", "second reader"), 0)
    rows = {row["case"]: row for row in cli("review", out, "--list").json["cases"]}
    assert {name: row["state"] for name, row in rows.items()} == {
        "a": "accepted",
        "b": "rejected",
        "c": "corrected",
        "broken": "failed",
    }
    assert (rows["b"]["by"], rows["b"]["note"], rows["b"]["model"]) == ("second reader", "=bad <b>", "threshold")
    page = (out / "review.html").read_text()
    for text in ("0 mask(s) wait", "is not a NIfTI file", "<b>b</b>: rejected", "=bad &lt;b&gt;", f"review {out}"):
        assert text in page
    assert [line.split(",")[0] for line in (out / "summary.csv").read_text().splitlines()] == ["case", "a"]

    save(data / "broken.nii.gz", patient(5))
    assert predict(model, data, out, workspace).reused == 3
    assert states(out) == {"a": "accepted", "b": "rejected", "c": "corrected", "broken": "waiting"}


def test_a_mask_that_is_saved_unchanged_says_how_to_accept_it(model, data, out, workspace):
    predict(model, save(data / "a.nii.gz", patient(0)), out, workspace)
    save(out / "a.nii.gz", load(out / "a.nii.gz").astype(np.int16))
    (row,) = api.review(out).cases
    assert (row.state, row.note) == ("waiting", "It was saved without a change. Accept it if it is right.")
    assert api.review(out, accept="a").cases[0].state == "accepted"


@pytest.mark.parametrize("second", ["ct.nii.gz", "ct.nii"])
def test_two_patients_of_one_file_name_are_both_kept(model, data, out, workspace, second):
    predict(model, save(data / "a" / "ct.nii.gz", patient(0)).parent, out, workspace, probabilities=True)
    done = predict(model, save(data / "b" / second, patient(1)).parent, out, workspace, probabilities=True)
    assert "which is not named after it" in messages(done.warnings)
    for _ in range(2):
        assert states(out) == {"ct": "waiting", "b_ct": "waiting"}
        for number, name in enumerate(["ct.nii.gz", f"b_{second}"]):
            np.testing.assert_array_equal(load(out / name), patient(number) > 75)
        assert predict(model, data, out, workspace).reused == 2
    assert len(list(out.glob("probabilities/*"))) == 2


def test_a_scan_has_one_current_record(model, data, out, workspace):
    save(data / "a" / "ct.nii.gz", patient(0))
    predict(model, data, out, workspace, probabilities=True)
    save(data / "b" / "ct.nii.gz", patient(1))
    predict(model, data, out, workspace)
    assert list(states(out)) in (["b_ct", "ct"], ["ct", "b_ct"])
    assert (out / "probabilities" / "ct.nii.gz").exists()

    save(data / "b" / "ct.nii.gz", patient(2))
    save(data / "a" / "ct.nii.gz", patient(3))
    predict(model, data, out, workspace)
    assert (sorted(states(out)), list(out.glob("probabilities/*"))) == (["a_ct", "b_ct"], [])
    np.testing.assert_array_equal(load(out / "b_ct.nii.gz"), patient(2) > 75)


def test_scans_that_swap_names_get_masks_of_their_new_names(model, data, out, workspace):
    first, second = (save(data / f"{number}.nii", patient(number)) for number in (1, 2))
    shutil.copystat(first, second)
    predict(model, data, out, workspace)
    first.rename(data / "aside"), second.rename(first), (data / "aside").rename(second)
    assert len(predict(model, data, out, workspace).outputs) == len(states(out)) == 2
    np.testing.assert_array_equal(load(out / "1.nii"), patient(2) > 75)


def test_a_correction_stays_while_other_scans_are_segmented(model, data, out, workspace):
    predict(model, save(data / "a.nii.gz", patient(0)).parent, out, workspace)
    save(out / "a.nii.gz", corrected := edited(load(out / "a.nii.gz")))
    save(data / "b.nii.gz", patient(1))
    done = predict(model, data, out, workspace)
    assert (done.errors, states(out), {row.case for row in done.cases}) == (
        (),
        {"a": "corrected", "b": "waiting"},
        {"b"},
    )
    save(data / "a.nii.gz", patient(2))
    assert predict(model, data, out, workspace).outputs[0].name == "a_2.nii.gz"
    np.testing.assert_array_equal(load(out / "a.nii.gz"), corrected)


@pytest.mark.parametrize("keeps_header", [False, True])
def test_a_late_save_under_a_name_that_changed_hands_waits_for_a_decision(model, data, out, workspace, keeps_header):
    predict(model, save(data / "ct.nii.gz", patient(0)), out, workspace)
    opened, header = edited(load(out / "ct.nii.gz")), nib.load(out / "ct.nii.gz").header
    predict(model, save(data / "ct.nii.gz", patient(1)), out, workspace)
    own = nib.load(out / "ct.nii.gz")
    own = nib.Nifti1Image(edited(load(out / "ct.nii.gz")), own.affine, own.header)
    nib.save(nib.Nifti1Image(opened, np.eye(4), header if keeps_header else None), out / "ct.nii.gz")
    (row,) = api.review(out).cases
    assert (row.state, "may be another scan's" in row.note) == ("waiting", True)
    nib.save(own, out / "ct.nii.gz")
    assert states(out) == {"ct": "corrected"}


def test_another_cases_mask_is_no_correction(model, data, out, workspace):
    for number, name in enumerate("ab"):
        save(data / f"{name}.nii.gz", patient(number))
    predict(model, data, out, workspace)
    shutil.copy(out / "a.nii.gz", out / "b.nii.gz")
    assert states(out) == {"a": "waiting", "b": "waiting"}


@pytest.mark.parametrize("to_one_file", [False, True])
def test_an_edit_of_the_segments_names_alone_is_kept(two_labels, data, out, workspace, to_one_file):
    source, path = save(data / "a.nii.gz", patient(0)), out / "a.seg.nrrd"
    predict(two_labels, source, path if to_one_file else out, workspace, format="seg.nrrd")
    path.write_bytes(renamed := path.read_bytes().replace(b"_Name:=gland", b"_Name:=cyst"))
    if to_one_file:
        with pytest.raises(FileError, match="not an untouched prediction"):
            predict(two_labels, source, path, workspace)
    else:
        predict(named(two_labels.card, ""), source, out, workspace, format="seg.nrrd")
        assert states(out) == {"a": "corrected"}
    assert path.read_bytes() == renamed


@pytest.mark.parametrize("ending", [".nii", ".hdr", ".mhd", ".nhdr", ".mha"])
def test_every_version_of_a_mask_can_be_restored(model, data, out, workspace, ending):
    data.mkdir()
    sitk.WriteImage(sitk.GetImageFromArray(patient(0).T), data / f"a{ending}")
    (path,) = predict(model, data, out, workspace).outputs
    folder, versions = MaskFolder(out), [sitk.GetArrayFromImage(sitk.ReadImage(path))]
    for _ in range(2):
        versions.append(edited(versions[-1]))
        sitk.WriteImage(sitk.GetImageFromArray(versions[-1]), path)
        assert states(out) == {"a": "corrected"}
    for event, state in [(0, "waiting"), (1, "corrected"), (2, "corrected"), (0, "waiting")]:
        restored = Reviewer(folder, "reader").restore(Ticket.of(folder.records()[0]), event)
        assert (restored.state, states(out)["a"]) == (state, state)
        np.testing.assert_array_equal(sitk.GetArrayFromImage(sitk.ReadImage(path)), versions[event])


def test_a_decision_on_what_has_changed_since_is_refused(model, data, out, workspace):
    predict(model, save(data / "a.nii.gz", patient(0)), out, workspace)
    folder = MaskFolder(out)
    seen = Ticket.of(folder.records()[0])
    Reviewer(MaskFolder(out), "first reader").reject(seen)
    with pytest.raises(Outdated, match="rejected by first reader"):
        Reviewer(folder, "second reader").accept(seen)
    seen = Ticket.of(folder.records()[0])
    save(out / "a.nii.gz", edited(load(out / "a.nii.gz")))
    with pytest.raises(Outdated, match="was saved by"):
        Reviewer(folder, "second reader").restore(seen, 0)
    assert states(out) == {"a": "corrected"}


def test_masks_that_were_copied_without_their_records_are_neither_lost_nor_doubled(model, data, out, workspace):
    for number, name in enumerate("ab"):
        save(data / f"{name}.nii.gz", patient(number))
    predict(model, data, out, workspace)
    save(out / "a.nii.gz", corrected := edited(load(out / "a.nii.gz")))
    shutil.rmtree(out / ".review")
    assert [path.name for path in predict(model, data, out, workspace).outputs] == ["a.nii.gz", "b.nii.gz"]
    assert {row.case: row.state for row in api.review(out, accept="a").cases} == {"a": "corrected", "b": "waiting"}
    np.testing.assert_array_equal(load(out / "a.nii.gz"), corrected)


def test_namesakes_that_lost_their_records_get_their_own_masks_back(model, data, out, workspace):
    for number, name in enumerate("ab"):
        predict(model, save(data / name / "ct.nii.gz", patient(number)), out, workspace)
    save(out / "b_ct.nii.gz", corrected := edited(load(out / "b_ct.nii.gz")))
    shutil.rmtree(out / ".review")
    assert [predict(model, data / name, out, workspace).outputs[0].name for name in "ba"] == [
        "b_ct.nii.gz",
        "ct.nii.gz",
    ]
    np.testing.assert_array_equal(load(out / "b_ct.nii.gz"), corrected)
    np.testing.assert_array_equal(load(out / "ct.nii.gz"), patient(0) > 75)
    moved = data.rename(data.with_name("moved"))
    assert {row.scan for row in api.review(out, scans=moved).cases} == set(moved.glob("*/ct.nii.gz"))


def test_a_folder_of_the_last_release_opens_with_its_correction(tmp_path):
    unpack("1014cda", tmp_path)
    out = tmp_path / "outgoing"
    before = {path: path.read_bytes() for path in out.glob("*.nii.gz")}
    old = [json.loads(path.read_text()) for path in out.glob(".review/*.json")]
    assert states(out) == {"phantom_8": "corrected", "phantom_9": "waiting"}
    assert {row.case: row.state for row in api.review(out, accept="phantom_9").cases}["phantom_9"] == "accepted"
    assert {path: path.read_bytes() for path in before} == before
    for record in old:
        now = MaskFolder(out).of_mask(record["mask"])
        assert [row.model_dump(mode="json", exclude={"removed_ml"}) for row in now.assessment.labels] == record[
            "labels"
        ]
        first, second = (
            pixels(base64.b64decode(each))[:90, :SIDE] for each in (record["picture"], now.assessment.picture)
        )
        assert np.abs(first[:, ::-1] - second).mean() < 0.3 * np.abs(first - second).mean()


def pixels(content):
    return np.asarray(Image.open(io.BytesIO(content)).convert("RGB"), float)


def test_pictures_have_the_patients_right_on_the_left_and_show_every_label():
    classes = np.zeros((60, 60, 60), np.uint8)
    # The first label is at the patient's right and front. The third shares no slice with the others.
    classes[40:55, 40:55, 40:55], classes[5:20, 5:20, 40:55], classes[26:33, 26:33, 5:9] = 1, 2, 3
    picture = pixels(draw_views(CaseVolumes(np.zeros(classes.shape), classes, classes, (1, 1, 1))))

    def centre(label, panel):
        return np.argwhere(np.abs(panel - 255 * np.array(colour(label - 1))).max(axis=-1) < 60).mean(axis=0) / SIDE

    assert (centre(1, picture[:SIDE, :SIDE]) < 0.35).all()
    assert (centre(2, picture[:SIDE, :SIDE]) > 0.65).all()
    np.testing.assert_allclose(centre(3, picture[SIDE:, :SIDE]), 0.5, atol=0.05)
    assert picture[SIDE // 2 - 8 : SIDE // 2 + 8, :20, 0].max() > 200
