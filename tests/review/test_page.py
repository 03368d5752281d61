import csv
import shutil

import nibabel as nib
import numpy as np
import pytest

from segtrial import api
from segtrial.data.labels import Label, LabelEncoding, Region
from segtrial.data.splits import split_cases
from segtrial.inference.confidence import Certainty
from segtrial.runs.leakage import scorable_cases
from segtrial.settings import Settings
from segtrial.storage.workspace import Workspace
from tests.processes import browser_page
from tests.review.support import USUAL, predict, scan
from tests.support import blob, load, messages, save, survey, write_cases


def test_volumes_pieces_flags_and_their_order(model, data, tmp_path, workspace):
    scans = {
        "usual": scan(USUAL),
        "faint": scan(USUAL, level=85),
        "pieces": scan(np.s_[2:4, 2:7, 2:4], np.s_[8:10, 2:7, 2:3]),
        "huge": scan(np.s_[1:11, 1:9, 1:7]),
        "edge": scan(np.s_[0:2, 2:7, 2:5]),
        "empty": scan(),
    }
    for name, image in scans.items():
        save(data / f"{name}.nii.gz", image)
    save(data / "coarse.nii.gz", scan(np.s_[2:3, 2:3, 2:4]), np.diag([3, 3, 3, 1]))
    result = predict(model, data, tmp_path / "out", workspace)
    rows = {row.case: row for row in result.cases}
    assert {name: row.flags for name, row in rows.items() if row.flags} == {
        "huge": ("unusual volume",),
        "edge": ("cut by the edge",),
        "empty": ("empty",),
        "coarse": ("unfamiliar scan",),
    }
    assert [(rows[name].volume_ml, rows[name].pieces) for name in ("usual", "pieces", "huge", "empty")] == [
        (0.03, 1),
        (0.03, 2),
        (0.48, 1),
        (0, 0),
    ]
    assert 0 == rows["empty"].confidence < rows["huge"].confidence < rows["faint"].confidence < rows["usual"].confidence
    listed = list(csv.DictReader(result.summary.open()))
    assert [row["case"] for row in listed] == sorted(rows, key=lambda name: (rows[name].confidence, name))
    assert listed[0] == {key: str(value) for key, value in rows["empty"].row().items()}


def test_the_expected_dice_of_a_label_and_of_a_region():
    labels = LabelEncoding((Label(name="a", values=(1,)), Label(name="b", values=(2,))))
    regions = [Region(name="both", values=(1, 2), number=1), Region(name="b", values=(2,), number=2)]
    certainty = Certainty(labels.with_regions(regions))
    for scores in ([[0.1, 0.5, 0.4], [1, 0, 0]], [[0.7, 0.1, 0.2], [0.1, 0.1, 0.8]]):
        certainty.add(np.array([[scores]], np.float32))
    assert certainty.expected_dice(0, 2 / 4) == pytest.approx(2 * 1.8 / (2 + 2.1))
    assert certainty.expected_dice(1, 1 / 4) == pytest.approx(2 * 0.8 / (1 + 1.4))


def test_the_files_cover_earlier_calls_and_nobodys_notes_are_lost(model, data, tmp_path, workspace):
    out = tmp_path / "out"
    first = predict(model, save(data / "a.nii.gz", scan(USUAL)), out, workspace)
    first.summary.write_text(notes := first.summary.read_text() + "checked by me")
    predict(model, save(data / "b.nii.gz", scan()), out, workspace)
    assert [row["case"] for row in csv.DictReader(first.summary.open())] == ["b", "a"]
    again = predict(model, data, out, workspace)
    assert (again.reused, again.cases[0]) == (2, first.cases[0])
    assert [path.read_text() for path in out.glob("*-kept-*")] == [notes]
    predict(model, data / "a.nii.gz", tmp_path / "alone" / "mask.nii.gz", workspace)
    assert [path.name for path in (tmp_path / "alone").iterdir()] == ["mask.nii.gz"]


def test_an_uncorrected_prediction_is_never_a_reference(model, data, tmp_path, workspace):
    write_cases(data, 5)
    for index, name in enumerate(("copied", "saved again", "corrected")):
        save(data / "images" / f"{name}.nii.gz", scan(np.s_[index + 3 : index + 5, 2:7, 2:5]))
    save(data / "images" / "nothing.nii.gz", scan())
    out = tmp_path / "out"
    predict(model, data / "images", out, workspace)
    save(data / "labels" / "nothing.nii.gz", load(out / "nothing.nii.gz"))
    # The model draws the first five perfectly, and their masks are still people's own.
    assert np.array_equal(load(out / "case0.nii.gz"), blob()[1])
    shutil.copy(out / "copied.nii.gz", data / "labels")
    save(data / "labels" / "saved again.nii", load(out / "saved again.nii.gz").astype(np.float32))
    predicted = nib.load(out / "corrected.nii.gz")
    nib.save(
        nib.Nifti1Image(load(out / "case0.nii.gz") * 0 + np.roll(predicted.dataobj, 1, 1), None, predicted.header),
        data / "labels" / "corrected.nii.gz",
    )
    found = survey(data, workspace)
    assert "nobody has corrected" in messages(found.warnings)
    references = {"corrected", *(f"case{index}" for index in range(5))}
    assert {
        case.name
        for case in scorable_cases(found, model.card.model_copy(update={"trained_on": ()}), workspace, True)[0]
    } == references
    split = split_cases(found, Settings(fold="all", tuning_cases=6), workspace)
    assert ({case.name for case in split.tuning}, len(split.labelled)) == (references, 3)
    elsewhere = survey(data, Workspace.open(tmp_path / "another"))
    assert [case.name for case in elsewhere.cases if not case.is_reference] == ["copied"]


@pytest.mark.parametrize("width", [1280, 360])
def test_the_page_needs_nothing_else_and_names_stay_text(model, data, tmp_path, workspace, width):
    names = ["<script>", "=1+1", '"><img src=x onerror=alert(1)>', "long" * 40]
    for index, name in enumerate(names):
        save(data / f"{name}.nii.gz", scan(USUAL, level=90 + 10 * index) if index else scan())
    result = predict(model, data, tmp_path / "<b>out", workspace)
    assert [row["case"] for row in csv.DictReader(result.summary.open())][:2] == ["<script>", "'=1+1"]
    with browser_page(viewport={"width": width, "height": 3000}) as page:
        events = []
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda what: events.append(what))
        page.on(
            "request",
            lambda request: request.url.startswith(("data:", result.review.as_uri())) or events.append(request.url),
        )
        page.goto(result.review.as_uri())
        assert page.locator("h2").all_text_contents() == names
        page.wait_for_function("() => [...document.images].every(image => image.naturalWidth > 0)")
        assert (page.locator("img").count(), page.locator("script, h1 b").count()) == (4, 0)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        page.check("#flagged")
        assert page.locator("article:visible h2").all_text_contents() == ["<script>"]
        assert events == []


def test_score_keeps_the_names_of_the_models_labels(two_labels, workspace, tmp_path, out):
    predict(two_labels, save(tmp_path / "a.nii.gz", scan(USUAL)), out, workspace)
    save(tmp_path / "references" / "a.nii.gz", np.uint8(7) * (scan(USUAL) > 100))
    assert [(label.name, label.metrics["dice"]) for label in api.score(out, tmp_path / "references").labels] == [
        ("gland", 1)
    ]
