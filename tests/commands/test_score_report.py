import csv
import shlex

import numpy as np
import pytest

from segtrial import api
from segtrial.system import progress
from segtrial.tasks.train import LoggingListener
from segtrial.tracking.outbox import RunLog
from segtrial.training.records import Epoch
from tests.reports import assert_readable
from tests.support import assert_exit, blob, save


@pytest.fixture
def masks(tmp_path):
    """Six subjects with two visits each. Subject n's mask lacks n of the reference's 30 voxels."""
    for subject in range(6):
        for visit in "12":
            reference = blob()[1]
            predicted = reference.copy()
            predicted[tuple(np.argwhere(reference)[:subject].T)] = 0
            save(tmp_path / "ours" / f"sub-{subject}_ses-{visit}.nii.gz", predicted)
            save(tmp_path / "theirs" / f"sub-{subject}_ses-{visit}.nii.gz", reference)
    return tmp_path / "ours", tmp_path / "theirs"


def test_score_writes_a_report_over_subjects_that_its_own_command_repeats(masks, tmp_path, cli, monkeypatch):
    folder = tmp_path / "report"
    assert_exit(done := cli("score", *masks, "labels={'<b>a_b': [1]}", "--report", folder), 0, "95% interval")
    dice = np.repeat([2 * (30 - lost) / (60 - lost) for lost in range(6)], 2)
    [row], [volumes] = (
        list(csv.DictReader((folder / "tables" / name).open())) for name in ("by-label-dice.csv", "volumes.csv")
    )
    expected = [f"{value:.3f}" for value in (dice.mean(), dice.std(ddof=1), np.median(dice))]
    assert [row[key] for key in ("Mean", "SD", "Median", "Cases", "Subjects")] == [*expected, "12", "6"]
    assert float(volumes["Bias ml"].lstrip("'")) == pytest.approx(-0.0025)
    assert "<b>a_b" not in (folder / "report.html").read_text()
    assert r"\textless{}b\textgreater{}a\_b" in (folder / "tables" / "by-label-dice.tex").read_text()
    monkeypatch.chdir(folder)
    assert cli(*shlex.split(assert_readable(folder / "report.html"))[1:]).json == done.json
    low, high = done.json["intervals"]["dice"]
    narrow = api.score(*masks, reading=api.Reading(subject_pattern="(.*)")).intervals["dice"]
    assert low < narrow[0] < dice.mean() < narrow[1] < high


def test_a_report_replaces_only_a_report(masks, tmp_path, cli):
    for _ in range(2):
        assert_exit(cli("score", *masks, "--report", tmp_path / "report"), 0)
    assert_exit(cli("score", *masks, "--report", tmp_path), 2, "holds no report")


def test_redirected_progress_shows_the_loss_and_dice(workspace, monkeypatch):
    monkeypatch.setattr(progress, "_LINE_SECONDS", -1)
    lines, latest = [], {}
    monkeypatch.setattr(progress.logger, "info", lambda text, *values: lines.append(text % values))
    with progress.show_progress("Training", latest) as update:
        listener = LoggingListener(RunLog(workspace, "run"), update, latest)
        listener.on_step(0.001)
        listener.on_epoch(Epoch(step=1, ended=0, metrics={"loss/total": 0.4321, "validation/dice": 0.8}))
        listener.on_step(0.002)
    assert lines[-1].endswith("left, loss 0.432, held-out Dice 0.800")
