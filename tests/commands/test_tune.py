from pathlib import Path

import pytest

from segtrial.tuning.candidates import Candidate, growing_rois, recommend


def test_the_fastest_within_the_tolerance_is_recommended():
    figures = [(0.800, 9.0), (0.799, 5.0), (0.790, 1.0), (None, None)]
    candidates = [Candidate(roi=(8, 8, 8), overlap=0, batch=1, dice=dice, seconds=time) for dice, time in figures]
    assert [recommend(candidates, tolerance).seconds for tolerance in (0, 0.002, 0.1)] == [9, 5, 1]
    assert recommend(candidates[3:], 1) is None


def test_windows_grow_in_strides_up_to_the_scan():
    assert growing_rois((32, 32, 1), (8, 8, 1), (70, 20, 9)) == [(32, 32, 1), (48, 32, 1), (64, 32, 1), (72, 32, 1)]


@pytest.mark.long
def test_tune_survives_a_candidate_that_runs_out_of_memory(trained, phantoms, cli):
    model = trained.result.model_uri
    flags = ["--roi", "24,24,24", "--roi", "1024,1024,1024", "--overlap", "0", "--window-batch", "1"]
    done = cli("tune", model, phantoms, *flags, "tune.memory_gb=1.5", *trained.at)
    assert done.code == 0, done.err
    own, larger, huge, *_ = done.json["candidates"]
    assert (own["dice"], done.json["left_out"]) == (trained.result.metrics["dice"], 8)
    assert larger["peak_memory_mb"] > 100
    assert huge["dice"] is None
    assert "memory" in huge["error"]
    files = [file.path for file in trained.store.client.list_artifacts(done.json["run_id"])]
    assert {"trade-off.png", "candidates.csv"} <= set(files)
    again = cli("validate", model, phantoms, "-c", Path(done.json["settings"]), *trained.at)
    assert again.json["metrics"]["dice"] == done.json["recommended"]["dice"]
