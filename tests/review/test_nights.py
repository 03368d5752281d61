"""What a scheduled model's retrainings make of the reviewed masks."""

import itertools
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from segtrial import api
from segtrial.data.facts import cached_mask
from segtrial.data.predicted import drawn_independently
from segtrial.data.pseudonyms import Pseudonyms
from segtrial.data.scans import read_image
from segtrial.errors import FileError
from segtrial.prediction.folder import MaskFolder
from segtrial.review.decisions import Reviewer, Ticket
from tests.review.support import Lab, edited, patient, predict, states
from tests.support import blob, load, save, survey, write_cases


def arrive(lab, *names):
    for number, name in enumerate(names):
        save(lab.incoming / f"{name}.nii.gz", patient(number))
    return lab.night()


def correct(lab, name, value=1):
    save(path := lab.out / f"{name}.nii.gz", mask := edited(load(path), value))
    return mask


def test_each_reviewed_case_is_named_with_what_became_of_it(lab):
    arrive(lab, "good", "edited", "bad", "cut", "stray", "same", "untouched")
    api.review(lab.out, accept="good", reject="bad")
    correct(lab, "edited"), correct(lab, "stray", 9)
    (lab.out / "cut.nii.gz").write_bytes((lab.out / "cut.nii.gz").read_bytes()[:60])
    save(lab.out / "same.nii.gz", load(lab.out / "same.nii.gz"))
    night = lab.night()
    assert night.uses == dict.fromkeys(["good", "edited"], "training") | dict.fromkeys(
        ["bad", "cut", "stray", "same"], "unused"
    )
    assert [case.name for case in night.trained] == ["edited", "good"]
    assert (list(night.survey.label_names()), night.survey.errors) == ([1], ())
    page = (lab.out / "review.html").read_text()
    for name, cause in {
        "bad": "was rejected",
        "cut": "The mask is",
        "stray": "value 9",
        "same": "without a change",
    }.items():
        assert cause in night.reasons[name]
        assert cause in page
    assert {row.case: row.use for row in api.review(lab.out).cases} == night.uses | {"untouched": None}


def test_a_mask_belongs_to_the_scan_that_it_was_made_from(lab):
    arrive(lab, "ct")
    opened = edited(load(lab.out / "ct.nii.gz"))
    save(lab.incoming / "ct.nii.gz", patient(5))
    assert (lab.night().drawn, states(lab.out)) == (["ct_2.nii.gz"], {"ct_2": "waiting"})
    save(lab.out / "ct.nii.gz", opened)
    night = lab.night()
    assert (night.trained, "gone or was replaced" in night.reasons["ct"]) == ([], True)
    save(lab.incoming / "found again.nii.gz", patient(0))
    night = lab.night()
    assert ([case.case.images[0].name for case in night.trained], night.drawn) == (["found again.nii.gz"], [])


def test_segments_are_matched_by_name_whatever_their_numbers(tmp_path, data, two_labels, workspace):
    write_cases(data, 5, values=(3, 7))
    (data / "dataset.json").write_text(json.dumps({"labels": {"background": 0, "duct": 3, "gland": 7}}))
    lab = Lab(tmp_path, data, two_labels.card, workspace)
    (path,) = predict(
        two_labels, save(lab.incoming / "a.nii.gz", patient(0)), lab.out, workspace, format="seg.nrrd"
    ).outputs
    swapped = path.read_bytes().replace(b"0_Name:=duct", b"0_Name:=Gland").replace(b"1_Name:=gland", b"1_Name:=duct")
    path.write_bytes(swapped)
    (case,) = lab.night().trained
    assert case.mask.counts == {3: 30}
    path.write_bytes(swapped.replace(b"Name:=duct", b"Name:=cyst"))
    assert "'cyst', which is no label of the data" in lab.night().reasons["a"]


@pytest.mark.parametrize(
    ("in_data", "arriving"),
    [
        ("pancreas/patient{}/ct", "patient{}/ct"),
        ("pancreas/{}x/ct", "{}x/2027/ct"),
        ("patient{}", "patient{}_followup"),
        ("patient{}_ct", "visits/patient{}/ct"),
    ],
)
def test_a_reviewed_scan_of_a_held_out_subject_is_neither_learned_nor_scored(
    tmp_path, model, workspace, in_data, arriving
):
    for number in range(5):
        image, mask = blob(number)
        save(tmp_path / "data" / f"{in_data.format(number)}.nii.gz", image)
        save(tmp_path / "data" / f"{in_data.format(number)}_mask.nii.gz", mask)
    lab = Lab(tmp_path, tmp_path / "data", model.card, workspace)
    (held_out,) = lab.night().split.validation
    number = int(next(filter(str.isdecimal, held_out.name)))
    for each, use in [(number, "held out"), ((number + 1) % 5, "training")]:
        path = save(lab.incoming / f"{arriving.format(each)}.nii.gz", patient(each))
        lab.night()
        (name,) = [row.case for row in api.review(lab.out).cases if row.scan == path]
        api.review(lab.out, accept=name)
        night = lab.night()
        assert (night.uses[name], [case.name for case in night.split.validation]) == (use, [held_out.name])
    assert len(night.trained) == 1
    assert any("Nor is it scored" in reason for reason in night.reasons.values())


def test_reviewed_cases_join_listed_subjects_and_keep_the_ignore_value(tmp_path, data, model, workspace):
    rows = ["image,label,subject"]
    for index in range(3):
        for kind, voxels in zip(("scan", "mask"), blob(index), strict=True):
            save(data / kind / f"patient{index}_v1.nii.gz", voxels)
        rows.append(f"scan/patient{index}_v1.nii.gz,mask/patient{index}_v1.nii.gz,s{index}")
    (data / "list.csv").write_text("\n".join(rows))
    lab = Lab(tmp_path, data / "list.csv", model.card, workspace)
    arrive(lab, "patient1_v2", "x")
    correct(lab, "patient1_v2", 9), correct(lab, "x")
    (case,) = lab.night(ignore_value=9).survey.named(["patient1_v2"])
    assert (case.case.subject, case.mask.known_fraction) == (Pseudonyms.of(lab.workspace).of_subject("s1"), 1 - 1 / 960)
    assert "finds no subject" in lab.night(subject_pattern=r"patient\d").reasons["x"]


@pytest.mark.parametrize("pattern", ["^([^_]+)", r"(patient\d+)_"])
def test_a_subject_pattern_sees_the_scans_path_as_it_is_now(tmp_path, data, model, workspace, pattern):
    for number in range(5):
        for folder, voxels in zip(("images", "labels"), blob(number), strict=True):
            save(data / folder / f"patient{number}_ct.nii.gz", voxels)
    lab = Lab(tmp_path, data, model.card, workspace)
    person = lab.night(subject_pattern=pattern).split.validation[0].name.removesuffix("_ct")
    path = save(lab.incoming / "patient9" / "ct.nii.gz", patient(0))
    lab.night()
    api.review(lab.out, accept="ct")
    assert lab.night(subject_pattern=pattern).uses == {"ct": "training"}
    path.parent.rename(lab.incoming / person)
    assert lab.night(subject_pattern=pattern).uses == {"ct": "held out"}


def test_a_new_patients_reviewed_scan_is_known_by_its_subject(lab):
    arrive(lab, "patient16_v1")
    api.review(lab.out, accept="patient16_v1")
    assert [case.case.subject for case in lab.night().trained] == [
        Pseudonyms.of(lab.workspace).of_subject("patient 16")
    ]


def test_a_scan_that_has_a_mask_in_the_data_keeps_that(lab):
    shutil.copy(lab.data / "images" / "case0.nii.gz", lab.incoming / "copy.nii.gz")
    arrive(lab, "case1")
    api.review(lab.out, accept=["copy", "case1"])
    night = lab.night()
    assert "already has the mask of the data's case 'case0'" in night.reasons["copy"]
    assert len(night.survey.labelled) == 6


def test_two_models_cannot_share_a_folder(lab):
    arrive(lab, "a")
    lab.name = "other"
    with pytest.raises(FileError, match="holds the masks of 'lab'"):
        lab.night()


def test_renamed_folders_and_lost_records_lose_and_double_nothing(lab, tmp_path):
    arrive(lab, "a", "b", "c", "d")
    api.review(lab.out, accept="a")
    correct(lab, "b")
    lab.incoming = lab.incoming.rename(tmp_path / "renamed")
    night = lab.night()
    assert (night.uses, night.drawn) == ({"a": "training", "b": "training"}, [])
    correct(lab, "c")
    lab.out = Path(shutil.copytree(lab.out, tmp_path / "copy", ignore=shutil.ignore_patterns(".review", "*.html")))
    night = lab.night()
    assert (night.uses, night.drawn) == (dict.fromkeys("abc", "training"), [])
    assert states(lab.out) == {"a": "accepted", "b": "corrected", "c": "corrected", "d": "waiting"}
    for lost in (lab.out / ".review" / "versions", lab.out / ".review"):
        shutil.rmtree(lost)
        assert lab.night().uses == night.uses
    for record in lab.out.glob(".review/????????????????????.json"):
        record.write_text("")
        record.with_name(f"._{record.name}").write_text("from a Mac")
    assert lab.night().uses == night.uses


def test_a_new_champion_draws_the_waiting_masks_again_and_no_others(lab):
    arrive(lab, "accepted", "corrected", "rejected", "waiting", "gone")
    (lab.incoming / "gone.nii.gz").unlink()
    save(lab.out / "waiting.nii.gz", load(lab.out / "waiting.nii.gz"))
    api.review(lab.out, accept="accepted", reject="rejected")
    correct(lab, "corrected")
    lab.champion = "second"
    assert (lab.night().drawn, lab.night().drawn) == (["waiting.nii.gz"], [])
    models = {row.case: row.model for row in api.review(lab.out).cases}
    assert models == dict.fromkeys(["accepted", "corrected", "rejected"], "first") | {"waiting": "second"}


def test_the_gate_leaves_out_masks_that_began_as_predictions(model, data, out, workspace):
    for number, name in enumerate(["older", "edited", "independent"]):
        save(data / "images" / f"{name}.nii.gz", patient(number))
    os.utime(save(data / "labels" / "older.nii.gz", edited((patient(0) > 75).astype(np.uint8))), (0, 0))
    predict(model, data / "images", out, workspace)
    mask = load(out / "edited.nii.gz")
    mask[2, 1, 2] = 0
    save(data / "labels" / "edited.nii.gz", mask)
    mask = load(out / "independent.nii.gz")
    mask[3, 1] = 0
    save(data / "labels" / "independent.nii.gz", mask)
    assert [case.name for case in drawn_independently(survey(data, workspace).cases, workspace)] == [
        "independent",
        "older",
    ]


class Killed(BaseException):
    """Stands for the death of the process, just before one of its renamings."""


@pytest.mark.parametrize("seed", range(8))
def test_no_sequence_of_events_loses_a_persons_mask_or_gives_it_to_another_scan(lab, model, seed, monkeypatch):
    rng, people, serial = np.random.default_rng(seed), itertools.count(), itertools.count()
    made, opened = {}, []
    """The patient of each mask that a person saved, by its bytes; and the masks that are open in viewers."""

    def pick(options):
        return options[rng.integers(len(options))] if len(options) else None

    def whose(voxels):
        return next(number for number in range(32) if np.array_equal(np.squeeze(voxels), patient(number)))

    def drawn_for(number):
        """A mask whose first voxels count up, so that no two are alike."""
        mask = (patient(number) > 75).astype(np.uint8)
        mask[:8, 0, 0] = np.unpackbits(np.uint8([next(serial) + 1]))
        return mask

    def patient_in(mask):
        return next(number for number in range(32) if np.array_equal(mask[:, 1:] > 0, patient(number)[:, 1:] > 75))

    def arrival():
        if (number := next(people)) < 32:
            save(lab.incoming / pick(["", "x", "y"]) / f"{pick(['ct', 'scan'])}.nii", patient(number))

    def swap():
        if (one := pick(scans := sorted(lab.incoming.rglob("*.nii")))) != (other := pick(scans)):
            aside = one.rename(lab.incoming / "aside")
            other.rename(one), aside.rename(other)

    def rename():
        if one := pick(sorted(lab.incoming.rglob("*.nii"))):
            one.rename(one.with_name(f"moved{rng.integers(1000)}.nii"))

    def rename_folder():
        lab.incoming = lab.incoming.rename(lab.incoming.with_name(lab.incoming.name + "x"))

    def open_in_viewer():
        if path := pick(sorted(lab.out.glob("*.nii"))):
            opened.append((path, patient_in(load(path))))

    def save_from_viewer():
        if opened:
            path, number = opened.pop(rng.integers(len(opened)))
            # What a person saves over their own earlier work, before segtrial has looked, is theirs to lose.
            MaskFolder(lab.out).records()
            save(path, mask := drawn_for(number))
            made[mask.tobytes()] = number

    def decide():
        folder = MaskFolder(lab.out)
        record = pick([each for each in folder.records() if each.mask and not each.is_removed])
        if record and record.is_of(record.scans):
            reviewer, ticket, scan = Reviewer(folder, "reader"), Ticket.of(record), read_image(record.scans)
            if (choice := rng.integers(4)) == 0:
                reviewer.submit(ticket, scan, mask := drawn_for(number := whose(scan.voxels)), {1: "label 1"})
                made[mask.tobytes()] = number
            elif choice == 1:
                reviewer.restore(ticket, int(rng.integers(len(record.history))))
            else:
                (reviewer.accept if choice == 2 else reviewer.reject)(ticket)

    def night():
        lab.champion = pick(["first", "first", "second"])
        for case in lab.night().trained:
            mask = cached_mask(case, lab.workspace).values
            assert patient_in(mask) == whose(load(case.case.images[0]))
            trained.add(mask.tobytes())

    def killed():
        left, replace = itertools.count(rng.integers(6), -1), Path.replace

        def dying(path, target):
            if next(left) <= 0:
                raise Killed
            return replace(path, target)

        with monkeypatch.context() as patch, suppress(Killed):
            patch.setattr(Path, "replace", dying)
            pick([night, decide])()

    trained = set()
    steps = [arrival, arrival, swap, rename, rename_folder, open_in_viewer, open_in_viewer, save_from_viewer]
    steps += [save_from_viewer, decide, decide, night, night, killed, killed]
    for step in [arrival, night, decide, *(pick(steps) for _ in range(90)), night]:
        step()
    folder, kept = MaskFolder(lab.out), set()
    records = [each for each in folder.records() if each.mask]
    for record in records:
        masks = [load(folder.version_file(record, event.version)) for event in record.history]
        kept |= {np.ascontiguousarray(mask).tobytes() for mask in masks}
        assert len({patient_in(mask) for mask in masks}) == 1
        if not record.is_removed:
            np.testing.assert_array_equal(load(lab.out / record.mask), masks[-1])
    assert trained
    assert made.keys() <= kept
    present = [whose(load(each.scans[0])) for each in records if not each.is_removed and each.is_of(each.scans)]
    assert sorted(present) == sorted(whose(load(path)) for path in lab.incoming.rglob("*.nii"))


def test_a_label_that_was_added_later_is_unknown_in_masks_that_were_corrected_before(lab):
    arrive(lab, "old", "redrawn")
    correct(lab, "old")
    correct(lab, "redrawn", 2)
    write_cases(lab.data, 5, values=(1, 2))
    assert {case.name: case.mask.drawn for case in lab.night().trained} == {"old": (1,), "redrawn": None}
