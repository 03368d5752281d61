import threading
from types import SimpleNamespace

import numpy as np
import pytest

from segtrial.errors import SegtrialError
from segtrial.inference.segmenter import Segmenter
from segtrial.inference.validation import Validator
from segtrial.models.network import as_predictor
from segtrial.networks.runtime import tf
from segtrial.planning.budget import Budget
from segtrial.settings import Settings
from segtrial.system import time_limit
from segtrial.training import checkpoint, loop
from segtrial.training.checkpoint import read_checkpoint
from segtrial.training.loop import fit, learning_rate
from segtrial.training.patches.foreground_search import ForegroundSearch
from segtrial.training.post_processing import choose_post_processing
from tests.support import Recorder, assert_same_arrays, blob, learner_for, save, set_up, state_of, tiny, write_cases


def test_an_interrupted_run_ends_with_the_weights_of_an_unbroken_one(phantoms, workspace, tmp_path):
    class Interrupter(Recorder):
        def on_step(self, progress):
            if progress > 0.7:
                raise KeyboardInterrupt

    *_, card, patches = set_up(phantoms, workspace, settings := tiny(method="mean-teacher", steps=7))
    unbroken, resumed, recorder = learner_for(card, settings), learner_for(card, settings), Recorder()
    fit(unbroken, patches, tmp_path / "a.npz", Recorder())
    with pytest.raises(KeyboardInterrupt):
        fit(resumed, patches, tmp_path / "b.npz", Interrupter())
    fit(resumed, patches, tmp_path / "b.npz", recorder)
    assert [epoch.step for epoch in recorder.epochs] == [2, 4, 6, 7]
    assert_same_arrays(state_of(resumed), state_of(unbroken))


@pytest.mark.parametrize("method", ["mean-teacher", "copy-paste"])
def test_scouting_and_a_time_limit_in_mid_epoch_keep_a_run_repeatable(data, workspace, tmp_path, method):
    class Clock(Recorder):
        def on_step(self, progress):
            if progress == 35 / 60:
                time_limit.near.set()

    write_cases(data, 4, shape=(60, 40, 12))
    settings = tiny(
        method=method, fold="all", labelled=1, steps=60, epoch_steps=15, spacing=[1, 1, 1], batch=2, learning_rate=0.03
    )
    *_, card, patches = set_up(data, workspace, settings)
    unbroken, resumed = learner_for(card, settings), learner_for(card, settings)
    done = fit(unbroken, patches, tmp_path / "a.npz", Recorder(), search=ForegroundSearch(patches, unbroken.teacher))
    assert sorted(done.sightings) == [0, 1, 2]
    assert "guess/foreground_share" in done.epochs[-1].metrics
    with pytest.raises(time_limit.TimeLimit):
        fit(resumed, patches, tmp_path / "b.npz", Clock(), search=ForegroundSearch(patches, resumed.teacher))
    time_limit.near.clear()
    assert read_checkpoint(tmp_path / "b.npz")[0].step == 35
    fit(resumed, patches, tmp_path / "b.npz", Recorder(), search=ForegroundSearch(patches, resumed.teacher))
    assert_same_arrays(state_of(resumed), state_of(unbroken))


@pytest.mark.parametrize("on_device", [False, True])
def test_nothing_is_read_from_the_device_between_the_ends_of_epochs(
    phantoms, workspace, tmp_path, monkeypatch, on_device
):
    class Counter(Recorder):
        steps = 0

        def on_step(self, progress):
            self.steps += 1
            if self.steps == 5:
                float(tf.constant(1.0))  # To show that a read is noticed.

    *_, card, patches = set_up(
        phantoms, workspace, settings := tiny(method="mean-teacher", steps=12, epoch_steps=6), on_device
    )
    learner, counter, reads, tensor = learner_for(card, settings), Counter(), set(), type(tf.constant(0))

    def noting(original):
        def read(*arguments, **options):
            if threading.current_thread() is threading.main_thread():
                reads.add(counter.steps)
            return original(*arguments, **options)

        return read

    for name in ("numpy", "_numpy", "__array__", "__float__", "__int__", "__bool__", "__index__"):
        monkeypatch.setattr(tensor.__base__, name, noting(getattr(tensor.__base__, name)))
    fit(learner, patches, tmp_path / "a.npz", counter)
    # Before the first step, tracing reads constants.
    assert reads - {0} == {5, 6, 12}


def test_checkpoints_go_by_time_in_another_thread_and_no_epoch_is_logged_before_it_is_safe(
    phantoms, workspace, tmp_path, monkeypatch
):
    written, write = [], checkpoint.write_checkpoint

    def noted(path, record, state):
        write(path, record, state)
        written.append((record.step, threading.current_thread() is threading.main_thread()))

    class Checker(Recorder):
        def on_epoch(self, epoch):
            assert read_checkpoint(tmp_path / "a.npz")[0].step >= epoch.step
            super().on_epoch(epoch)

    monkeypatch.setattr(checkpoint, "write_checkpoint", noted)
    monkeypatch.setattr(checkpoint, "_LEAST_SECONDS", 3600)
    *_, card, patches = set_up(phantoms, workspace, settings := tiny(steps=10))
    fit(learner_for(card, settings), patches, tmp_path / "a.npz", checker := Checker())
    assert written == [(2, False), (10, False)]
    assert [epoch.step for epoch in checker.epochs] == [2, 4, 6, 8, 10]


@pytest.mark.parametrize("xla", [False, True])
def test_later_steps_do_not_change_a_snapshot(phantoms, workspace, xla):
    *_, card, patches = set_up(phantoms, workspace, settings := tiny(xla=xla, precision="float32"))
    learner = learner_for(card, settings)
    learner.step([patches.group(0)], 0.5, 0.01)
    snapshot, before = learner.snapshot(), state_of(learner)
    learner.step([patches.group(1)], 0.5, 0.01)
    assert_same_arrays({name: tensor.numpy() for name, tensor in snapshot.items()}, before)
    assert not np.array_equal(state_of(learner)["student/head/kernel"], before["student/head/kernel"])


def test_on_a_gpu_compiling_does_not_use_up_a_budget_of_minutes(phantoms, workspace, tmp_path, monkeypatch):
    *_, card, patches = set_up(phantoms, workspace, tiny())
    learner, now = learner_for(card, tiny(steps=None, minutes=1, epoch_steps=100)), [0.0]
    step = learner.step

    def timed_step(*arguments):
        now[0] += 10 if now[0] else 100
        return step(*arguments)

    monkeypatch.setattr(learner, "step", timed_step)
    monkeypatch.setattr(loop, "has_gpu", lambda: True)
    monkeypatch.setattr(loop, "time", SimpleNamespace(perf_counter=lambda: now[0], time=lambda: now[0]))
    assert fit(learner, patches, tmp_path / "a.npz", Recorder()).step == 1 + 6


def test_a_loss_that_is_not_finite_stops_the_run(phantoms, workspace, tmp_path):
    *_, card, patches = set_up(phantoms, workspace, settings := tiny(learning_rate=1e30, steps=20))
    with pytest.raises(SegtrialError, match=r"loss became (nan|inf) at step \d+.*Lower learning_rate"):
        fit(learner_for(card, settings), patches, tmp_path / "a.npz", Recorder())


def test_the_schedule_fits_either_budget():
    timed, counted = Budget(minutes=2), Budget(steps=100)
    assert timed.progress(7, 60) == counted.progress(50, 1e9) == 0.5
    assert [learning_rate(1, counted, step, step / 100) for step in (0, 50, 100)] == pytest.approx([0.1, 0.5, 0])
    assert learning_rate(1, Budget(minutes=0.5), 14, 0) == learning_rate(1, timed, 49, 0) == 1


@pytest.mark.parametrize(
    ("shape", "spacing", "changes"),
    [
        ((13, 11, 7), (1, 1, 1), {"patch": [16, 16, 16]}),
        ((13, 11, 5), (1.4, 1.4, 10), {}),
        ((13, 11, 5), (1, 1, 1), {"dimensions": 2}),
        ((13, 11, 1), (1, 1, 1), {}),
    ],
    ids=["smaller than the patch", "thick slices", "2D", "single slices"],
)
def test_planned_models_learn_and_are_scored_on_whole_volumes(data, workspace, tmp_path, shape, spacing, changes):
    for index in range(5):
        image, mask = blob(index, shape, values=(1, 1))
        save(data / "images" / f"{index}.nii", np.stack([image, image // 2], axis=-1), np.diag([*spacing, 1]))
        save(data / "labels" / f"{index}.nii", 4 * mask, np.diag([*spacing, 1]))
    settings = Settings(steps=120, batch=2, epoch_steps=200, **changes)
    split, cache, card, patches = set_up(data, workspace, settings)
    fit(learner := learner_for(card, settings), patches, tmp_path / "a.npz", Recorder())
    scores = Validator(Segmenter(card, as_predictor(learner.teacher)), workspace).score(
        cache.prepare(split.validation), 2
    )
    assert scores.by_label()[4]["dice"] > 0.8


@pytest.mark.parametrize(("stray_is_true", "chosen"), [(False, (1,)), (True, ())])
def test_tuning_cases_choose_the_post_processing(data, workspace, stray_is_true, chosen):
    for index in range(3):
        image, mask = blob(index, (40, 10, 8), values=(1, 1))
        image[34:36, 2:5, 2:5], mask[34:36, 2:5, 2:5] = 140, stray_is_true
        save(data / "images" / f"{index}.nii", image)
        save(data / "labels" / f"{index}.nii", mask)
    split, cache, card, _ = set_up(data, workspace, tiny(fold="all", spacing=[1, 1, 1], tuning_cases=1, organs=[1]))

    def bright(windows):
        return (windows - 2) * [-9, 9]

    assert (
        choose_post_processing(card, as_predictor(bright), cache.prepare(split.tuning), workspace).keep_largest
        == chosen
    )


def test_the_ct_window_suits_the_typical_label_and_not_the_largest(data, workspace):
    image, mask = np.full((20, 12, 8), -1000, np.int16), np.zeros((20, 12, 8), np.uint8)
    for value, (place, density) in enumerate({(0, 12): 900, (13, 14): 30, (16, 17): 50}.items(), start=1):
        mask[slice(*place)], image[slice(*place)] = value, density
    save(data / "images" / "a.nii", image)
    save(data / "labels" / "a.nii", mask)
    labels = {"bone": [1], "a": [2], "b": [3]}
    [window] = set_up(data, workspace, tiny(fold="all", spacing=[1, 1, 1], labels=labels))[2].normalisation
    assert dict(window) == {"low": -170, "high": 900, "mean": 50, "deviation": 80}
