import json

import numpy as np
import pytest

from segtrial import api
from segtrial.data.facts import cached_mask, volume_ml
from segtrial.data.labels import UNKNOWN_CLASS
from segtrial.data.layouts import find_cases
from segtrial.data.partial import completed, drawn_slices
from segtrial.data.resampling import Resampling
from segtrial.data.survey import survey_data
from segtrial.errors import InputError
from segtrial.settings import Reading
from tests.support import blob, messages, save, write_cases


def read(data, workspace, labels=None, **reading):
    return survey_data(find_cases(data, Reading(**reading), labels=labels), workspace)


def ball(shape=(24, 24, 24), radius=9):
    offsets = np.indices(shape) - (np.array(shape)[:, None, None, None] - 1) / 2
    return (np.linalg.norm(offsets, axis=0) < radius).astype(np.uint8)


def slices(shape, **chosen):
    known = np.zeros(shape, bool)
    for name, indices in chosen.items():
        np.moveaxis(known, "xyz".index(name), 0)[indices] = True
    return known


@pytest.mark.parametrize(("value", "dtype"), [(255, np.uint8), (-1, np.int16), (-100, np.float32), (2, np.uint8)])
def test_the_ignore_value_is_neither_a_label_nor_background(data, workspace, value, dtype):
    image, mask = blob()
    known = slices(mask.shape, z=[0, 3, 6])
    save(data / "images" / "a.nii.gz", image)
    save(data / "labels" / "a.nii.gz", np.where(known, mask.astype(dtype), np.array(value, dtype)))
    survey = read(data, workspace, ignore_value=value)
    stored = cached_mask(survey.cases[0], workspace)
    assert (survey.errors, survey.warnings, survey.label_names()) == ((), (), {1: "label 1"})
    assert np.array_equal(stored.known, known)
    assert np.array_equal(stored.values, mask * known)
    assert "1 mask(s) are partial; 37.5% of their voxels are known." in survey.notes()
    forgotten = read(data, workspace)
    assert "ignore_value" in messages(forgotten.errors + forgotten.warnings)


@pytest.mark.parametrize("labels", [{"organ": 1}, {"whole": [1, 2], "core": 2}])
def test_nnunets_ignore_label(data, workspace, labels):
    image, mask = blob()
    mask[..., 5:] = 3
    save(data / "imagesTr" / "a_0000.nii.gz", image)
    save(data / "labelsTr" / "a.nii.gz", mask)
    index = {"channel_names": {"0": "MR"}, "labels": {"background": 0, **labels, "ignore": 3}}
    (data / "dataset.json").write_text(json.dumps(index))
    survey = read(data, workspace)
    assert survey.errors == ()
    assert 3 not in survey.label_names()
    assert survey.cases[0].mask.known_fraction == 5 / 8
    assert "ignore" not in [region.name for region in survey.dataset.regions]


@pytest.mark.parametrize(
    "chosen",
    [
        {"z": [5, 10, 15]},
        {"x": [6, 12]},
        {"y": [11]},
        {"z": [10, 11, 12]},
        {"x": [12], "y": [11], "z": [8, 14]},
        {"y": [11, 12]},
        {"y": [6, 11, 12, 17]},
        {"x": [12], "y": [11], "z": [11, 12]},
        {"z": list(range(6, 19))},
    ],
    ids=str,
)
def test_the_drawn_slices_are_found_in_any_direction(chosen):
    known = slices((24, 24, 24), **chosen)
    assert np.array_equal(drawn_slices(ball() * known, (1, 1, 1), stored_axis=2), known)


def test_a_block_of_slices_follows_the_thick_axis():
    known = slices((24, 24, 24), y=[10, 11, 12])
    assert np.array_equal(drawn_slices(ball() * known, (1, 5, 1), stored_axis=2), known)


def test_empty_slices_are_unknown_on_request_and_an_empty_mask_is_then_no_mask(data, workspace):
    for name, mask in {"a": ball() * slices((24,) * 3, z=[4, 8, 12, 16, 20]), "b": 0 * ball()}.items():
        save(data / "images" / f"{name}.nii.gz", blob(ord(name), shape=(24,) * 3)[0])
        save(data / "labels" / f"{name}.nii.gz", mask)
    assert "set empty_slices=unknown" in messages(read(data, workspace).errors)
    survey = read(data, workspace, empty_slices="unknown")
    assert [case.name for case in survey.labelled] == ["a"]
    assert [each.message for each in survey.warnings] == ["has no known voxel, so its scan counts as unlabelled."]
    assert volume_ml(survey.labelled[0], [1]) == pytest.approx(ball().sum() / 1000, rel=0.15)


@pytest.mark.parametrize(
    ("cell", "drawn"),
    [
        *((cell, None) for cell in ("", "all", "ALL")),
        *((cell, (1,)) for cell in ("1", "1.0", "label 1", "Left_Kidney")),
        *((cell, (1, 2)) for cell in ("1;2", '"1, 2"', "2 1", "left kidney; 2", "1+2;")),
    ],
)
def test_a_case_list_names_the_drawn_labels(data, workspace, cell, drawn):
    write_cases(data, 1, values=(1, 2))
    (data / "list.csv").write_text(f"image,label,Labels drawn\nimages/case0.nii.gz,labels/case0.nii.gz,{cell}\n")
    labels = {"left kidney": [1], "spleen": [2]}
    survey = read(data / "list.csv", workspace, labels)
    assert (survey.cases[0].mask.drawn, tuple(survey.cases[0].mask.counts)) == (drawn, drawn or (1, 2))
    assert ("holds [2]" in messages(survey.warnings)) == (drawn == (1,))
    api.check(data / "list.csv", labels=labels, case_list=data / "again.csv", workspace=workspace.root)
    assert read(data / "again.csv", workspace, labels).cases[0].mask.drawn == drawn


@pytest.mark.parametrize("cell", ["liver", "1.2"])
def test_a_drawn_label_that_does_not_exist_is_named(data, workspace, cell):
    write_cases(data, 1)
    (data / "list.csv").write_text(f"image,label,drawn\nimages/case0.nii.gz,labels/case0.nii.gz,{cell}\n")
    assert f"'{cell}' is drawn in case0, which is no label" in messages(read(data / "list.csv", workspace).errors)


@pytest.mark.parametrize("size", [0.5, 1, 1.7, 3, 4])
def test_drawn_slices_survive_resampling_and_claim_no_others(size):
    known, grid = slices((48, 48, 48), z=[9, 24, 38]), Resampling(spacing=(size,) * 3)
    whole = ball((48,) * 3, 20)
    resampled = grid.classes(whole * known, (1, 1, 1), known)
    seen = resampled != UNKNOWN_CLASS
    centres = (np.flatnonzero(seen.all(axis=(0, 1))) + 0.5) * 48 / seen.shape[2]
    distances = np.abs(centres[:, None] - [9.5, 24.5, 38.5])
    assert distances.min(axis=0).max() <= max(size, 1) / 2 + 0.1
    assert distances.min(axis=1).max() <= max(size, 1)
    assert seen.sum() == len(centres) * seen.shape[0] * seen.shape[1]
    assert np.mean(resampled[seen] == grid.classes(whole, (1, 1, 1))[seen]) > 0.9


def test_a_completed_mask_reaches_halfway_to_a_known_empty_slice():
    known = slices((4, 4, 30), z=[0, 10, 20])
    mask = slices((4, 4, 30), z=[10]).astype(np.uint8)
    assert np.flatnonzero(completed(mask, known, (1, 1, 1))[0, 0]).tolist() == list(range(6, 16))


def test_scores_against_a_partial_reference(tmp_path, cli):
    whole = np.zeros((10, 10, 10), np.uint8)
    whole[2:6, 2:6, 2:8] = 1
    known, shifted = slices(whole.shape, z=[3, 6]), np.roll(whole, 1, axis=0)
    save(tmp_path / "references" / "partial.nii.gz", np.where(known, whole, 9).astype(np.uint8))
    save(tmp_path / "references" / "=whole.nii.gz", whole)
    save(tmp_path / "masks" / "=whole.nii.gz", whole * (np.arange(10) < 7))
    rows = []
    for elsewhere in (0, 1):
        save(tmp_path / "masks" / "partial.nii.gz", np.where(known, shifted, elsewhere).astype(np.uint8))
        done = cli("score", tmp_path / "masks", tmp_path / "references", "ignore_value=9", "--csv", tmp_path / "s.csv")
        rows.append(done.json["cases"])
    assert rows[0] == rows[1]
    full, partial = rows[0]
    assert (partial["dice"], partial["partial"], full["partial"]) == (0.75, True, False)
    assert [partial[name] for name in ("hd95_mm", "assd_mm", "nsd", "volume_error_ml")] == [None] * 4
    metrics = done.json["metrics"]
    assert (metrics["hd95_mm"], metrics["partial"]) == (full["hd95_mm"], 1)
    assert (full["volume_error_ml"], metrics["volume_error_ml"]) == pytest.approx((-0.016, 0.016))
    assert "The scores are partial" in done.json["warnings"][-1]
    assert [line.split(",")[0] for line in (tmp_path / "s.csv").read_text().splitlines()] == [
        "case",
        "'=whole",
        "partial",
    ]
    (tmp_path / "s.csv").write_text("my notes")
    with pytest.raises(InputError, match="not a table of scores"):
        api.score(tmp_path / "masks", tmp_path / "references", csv=tmp_path / "s.csv")


def test_crossing_slices_give_about_the_whole_volume():
    known = slices((24, 24, 24), x=[12], y=[12], z=[12])
    assert np.count_nonzero(completed(ball() * known, known, (1, 1, 1))) == pytest.approx(int(ball().sum()), rel=0.2)


def test_a_structure_named_ignore_stays_whatever_segments_are_chosen(data, workspace):
    image, mask = blob()
    save(data / "a" / "ct.nii.gz", image)
    for name, own in {
        "liver": mask,
        "spleen": np.roll(mask, 5, 0),
        "ignore": slices(mask.shape, z=[7]).astype(np.uint8),
    }.items():
        save(data / "a" / "segmentations" / f"{name}.nii.gz", own)
    survey = read(data, workspace, segments=["liver"])
    assert (survey.label_names(), survey.cases[0].mask.known_fraction) == ({1: "liver"}, 7 / 8)
    save(data / "a" / "segmentations" / "spleen.nii.gz", 255 * np.roll(mask, 5, 0))
    assert "holds the ignore value" in messages(read(data, workspace, ignore_value=255).errors)


def test_score_leaves_out_the_labels_that_a_case_list_says_are_not_drawn(data, tmp_path):
    write_cases(data, 2)
    rows = [f"images/case{index}.nii.gz,labels/case{index}.nii.gz,{drawn}" for index, drawn in enumerate(("1", ""))]
    (data / "list.csv").write_text("\n".join(["image,label,drawn", *rows]))
    for index in range(2):
        save(tmp_path / "masks" / f"case{index}.nii.gz", blob(values=(1, 2))[1])
    result = api.score(tmp_path / "masks", data / "list.csv")
    assert [(row.case, row.label, row.dice) for row in result.cases] == [
        ("case0", 1, 1),
        ("case1", 1, 1),
        ("case1", 2, None),
    ]
    assert (result.metrics["partial"], result.metrics["both_empty"]) == (1, 0)
