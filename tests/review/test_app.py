"""The review app, in a real browser and over HTTP."""

import json
import signal
import subprocess
from contextlib import contextmanager
from dataclasses import replace

import httpx
import nibabel as nib
import numpy as np
from playwright.sync_api import expect
from scipy.spatial.transform import Rotation

from segtrial import api
from segtrial.data.layers import holds
from segtrial.data.scans import read_image
from segtrial.prediction.saved_masks import read_by_name
from segtrial.settings import Retraining
from tests.processes import SEGTRIAL, browser_page, started
from tests.review.support import USUAL, edited, named, patient, predict, scan, states
from tests.support import blob, for_blobs, load, save, write_cases


@contextmanager
def opened(out, **options):
    """A page with the app on its first case. No script may fail, and nothing may come from elsewhere."""
    with api.review_app(out, port=0) as served, browser_page(**options) as page:
        faults = []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda each: each.url.startswith((served.url, "data:", "blob:")) or faults.append(each.url))
        page.goto(served.url)
        yield page
        assert faults == []


def shows(page, case):
    expect(page.locator("#case")).to_have_text(case)
    expect(page.locator("#accept")).to_be_enabled()


def pixel(page, plane, across, up, shape=(12, 10, 8)):
    """Where a voxel of 1 mm is drawn when the whole scan is shown. Both of a plane's axes run backwards."""
    box = page.get_by_label(plane, exact=True).bounding_box()
    scale = min(box["width"], box["height"]) / (1.04 * max(shape))
    width, height = np.delete(shape, ["Sagittal", "Coronal", "Axial"].index(plane))
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    return x - (across + 0.5 - width / 2) * scale, y - (up + 0.5 - height / 2) * scale


def in_ras(path):
    return np.asarray(nib.as_closest_canonical(nib.load(path)).dataobj)


def test_three_cases_are_accepted_corrected_and_rejected_and_the_retraining_names_them(
    data, workspace, tmp_path, stand_in
):
    write_cases(data, 10)
    stand_in.level, incoming, out = 1.5, tmp_path / "incoming", tmp_path / "out"
    affine = np.eye(4)
    affine[:3] = np.c_[Rotation.from_rotvec([0.2, -0.25, 0.3]).as_matrix(), [30, -20, 11]]
    incoming.mkdir()
    for seed, name in enumerate(["good", "faulty", "wrong"]):
        image = blob(20 + seed)[0]
        image[9:11, 7:9, 6] += 100 * (name == "faulty")
        nib.save(nib.Nifti1Image(image, affine).as_reoriented([[2, -1], [0, 1], [1, -1]]), incoming / f"{name}.nii.gz")

    def night():
        rules = Retraining(incoming=incoming, outgoing=out, settle_seconds=0)
        return api.retrain(data, for_blobs(name="lab"), rules, workspace=workspace.root)

    night()
    predicted = {path.name: path.read_bytes() for path in out.glob("*.gz")}
    expected = in_ras(out / "faulty.nii.gz").copy()
    assert (expected[9:11, 7:9, 6].all(), expected.sum()) == (True, 34)
    with opened(out) as page:
        page.locator("#reviewer").fill("second reader")
        page.locator("#cases button", has_text="good").click()
        shows(page, "good")
        page.keyboard.press("a")
        expect(page.locator("#last-text")).to_have_text("good: accepted")

        page.locator("#cases button", has_text="faulty").click()
        shows(page, "faulty")
        expect(page.get_by_role("button", name="Axial 4/8")).to_be_visible()
        page.locator("#brush").fill("1")
        page.keyboard.press("b")
        page.mouse.move(*pixel(page, "Axial", 6, 1))
        page.mouse.down()
        page.mouse.move(*pixel(page, "Axial", 9, 1), steps=2)
        page.mouse.up()
        expected[6:10, 1, 3] = 1
        page.mouse.click(*pixel(page, "Axial", 0, 9))
        page.keyboard.press("z")
        page.keyboard.press("e")
        page.mouse.click(*pixel(page, "Coronal", 3, 2))
        expected[3, 4, 2] = 0
        page.keyboard.press("p")
        expect(page.get_by_role("button", name="Sagittal 10/12")).to_be_visible()
        page.keyboard.press("f")
        page.keyboard.press("x")
        page.mouse.click(*pixel(page, "Sagittal", 8, 6))
        expected[9:11, 7:9, 6] = 0
        page.get_by_role("button", name="Save and accept").click()

        shows(page, "wrong")
        page.keyboard.press("n")
        page.keyboard.type("a <b>wrong</b> organ\n")
        page.keyboard.press("Escape")
        page.keyboard.press("r")
        expect(page.locator("#cover")).to_have_text("No case is waiting.")

        np.testing.assert_array_equal(in_ras(out / "faulty.nii.gz"), expected)
        mask, image = nib.load(out / "faulty.nii.gz"), nib.load(incoming / "faulty.nii.gz")
        assert (mask.shape, mask.affine.tolist()) == (image.shape, image.affine.tolist())
        assert [name for name, content in predicted.items() if (out / name).read_bytes() != content] == [
            "faulty.nii.gz"
        ]
        stand_in.level = 1.4
        result = night()
        assert {each.case: each.use for each in result.reviewed} == {
            "good": "training",
            "faulty": "training",
            "wrong": "unused",
        }
        assert result.challenger.labelled == 10
        page.reload()
        page.locator("#cases button", has_text="wrong").click()
        expect(page.locator("#retraining")).to_contain_text("unused. It was rejected.")
        expect(page.locator("#notes")).to_contain_text("a <b>wrong</b> organ")
    assert {row.by for row in api.review(out).cases} == {"second reader"}


def test_no_work_is_lost_to_a_click_to_a_colleague_or_to_a_wrong_key(model, data, out, workspace, tmp_path):
    names = ['"><img src=x onerror=alert(1)>', "b"]
    for name, level in zip(names, (90, 140), strict=True):
        save(data / f"{name}.nii.gz", scan(USUAL, level=level))
    (data / "broken.nii.gz").write_text("half a file")
    predict(model, data, out, workspace)
    with opened(out, viewport={"width": 820, "height": 1180}) as page:
        questions = []
        page.on("dialog", lambda dialog: (questions.append(dialog.type), dialog.dismiss()))
        shows(page, names[0])
        assert page.evaluate("document.documentElement.scrollWidth") <= 820
        page.keyboard.press("b")
        page.mouse.click(*pixel(page, "Axial", 9, 5))
        for key in "jr":
            page.keyboard.press(key)
        page.evaluate("location.reload()")
        shows(page, names[0])
        assert questions == ["confirm", "confirm", "beforeunload"]

        api.review(out, reject=names[0], by="a colleague")
        page.keyboard.press("a")
        expect(page.locator("#error")).to_contain_text("was rejected by a colleague after you opened it")
        with page.expect_download() as download:
            page.get_by_role("button", name="Download mask").click()
        download.value.save_as(mine := tmp_path / "mine.nii.gz")
        assert (load(mine)[9, 5, 3], load(out / f"{names[0]}.nii.gz")[9, 5, 3]) == (1, 0)

        page.keyboard.press("z")
        page.keyboard.press("j")
        shows(page, "b")
        page.locator("#file").set_input_files(mine)
        expect(page.locator("#error")).to_contain_text("began as another prediction")
        page.locator("#file").set_input_files(save(tmp_path / "b.nii", drawn := edited(load(out / "b.nii.gz"))))
        expect(page.locator("#state")).to_have_text("corrected")
        np.testing.assert_array_equal(load(out / "b.nii.gz"), drawn)
        page.keyboard.press("u")
        expect(page.locator("#state")).to_have_text("waiting")
        assert load(out / "b.nii.gz").sum() == 30

        page.get_by_role("button", name="Cases").click()
        page.locator("#cases button", has_text="broken").click()
        expect(page.locator("#cover")).to_contain_text("is not a NIfTI file")


def test_the_command_serves_on_loopback_and_nothing_without_its_token(model, data, out, workspace, clean_environment):
    predict(model, save(data / "a.nii.gz", patient(0)), out, workspace)
    command = [SEGTRIAL, "review", out, "--port", 0, "--json"]
    with started(command, env=clean_environment, stdout=subprocess.PIPE, text=True) as process:
        url = json.loads("".join(iter(process.stdout.readline, "}\n")) + "}")["url"]
        root, token, _ = url.rsplit("/", 2)
        assert root.startswith("http://127.0.0.1:")
        (row,) = httpx.get(f"{url}api/cases").json()["cases"]
        ticket = httpx.get(f"{url}api/cases/{row['key']}").json()["ticket"]
        paths = ["", "static/app.js", "api/cases", f"api/{ticket}/classes", "info/", f"datastore/image?image={ticket}"]
        for path in paths:
            for start, headers in [
                (root, {}),
                (f"{root}/{token[:-1]}", {}),
                (root, {"Authorization": "Bearer é".encode()}),
            ]:
                assert httpx.get(f"{start}/{path}", headers=headers).status_code == 401, path
            assert httpx.get(f"{root}/{path}", headers={"Authorization": f"Bearer {token}"}).is_success, path
        decision = {"verdict": "accept", "by": "x"}
        assert httpx.post(f"{root}/api/{ticket}/decision", json=decision).status_code == 401
        assert httpx.post(f"{url}api/{ticket}/decision", json=decision | {"runs": [[959, 2, 1]]}).status_code == 400
        assert httpx.post(f"{url}api/{ticket}/decision", json=decision | {"note": "x" * 2001}).status_code == 400
        with browser_page() as page:
            page.goto(root)
            page.get_by_label("Token").fill(token)
            page.get_by_role("button", name="Open").click()
            shows(page, "a")
            page.goto(root)
            shows(page, "a")
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
    assert states(out) == {"a": "waiting"}


def test_a_mask_is_never_shown_on_another_scan(model, data, out, workspace):
    predict(model, save(data / "a.nii.gz", patient(0)), out, workspace)
    save(data / "a.nii.gz", patient(1))
    with api.review_app(out, port=0) as served:
        (row,) = httpx.get(f"{served.url}api/cases").json()["cases"]
        ticket = httpx.get(f"{served.url}api/cases/{row['key']}").json()["ticket"]
        assert "no longer the scan that was segmented" in httpx.get(f"{served.url}api/{ticket}/volume").text
        predict(model, data, out, workspace)
        assert (
            httpx.post(f"{served.url}api/{ticket}/decision", json={"verdict": "accept", "by": "x"}).status_code == 404
        )


def test_structures_that_overlap_are_corrected_one_at_a_time(two_labels, workspace, tmp_path, out):
    labels = replace(two_labels.card.labels, overlaps=((3, 7),))
    both = named(two_labels.card.model_copy(update={"labels": labels}), "both")
    both.blender.predictor = lambda windows: np.eye(4, dtype=np.float32)[3 * (windows[..., 0] > 0.5)]
    [path] = predict(both, source := save(tmp_path / "a.nii.gz", scan(USUAL)), out, workspace).outputs
    with opened(out) as page:
        shows(page, "a")
        page.locator("#brush").fill("1")
        page.locator("#brush").blur()
        expect(page.get_by_role("button", name="Axial 3/8")).to_be_visible()
        for keys, across, up in (("2e", 2, 3), ("2b", 8, 8), ("1b", 8, 8), ("2b", 9, 8)):
            for key in keys:
                page.keyboard.press(key)
            page.mouse.click(*pixel(page, "Axial", across, up))
        page.keyboard.press("a")
        expect(page.locator("#last-text")).to_have_text("a: corrected")
    duct, gland = scan(USUAL) > 100, scan(USUAL) > 100
    gland[2, 3, 2], gland[8:10, 8, 2], duct[8, 8, 2] = False, True, True
    mask, _ = read_by_name(path, read_image([source]).canvas, labels.names, ())
    for value, expected in ((3, duct), (7, gland)):
        np.testing.assert_array_equal(holds(mask, [value]), expected)
