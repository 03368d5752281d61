import subprocess
import sys

import pytest

from segtrial import api, library
from tests.support import EXAMPLES, tiny, write_cases


def test_the_example_script_trains_scores_and_predicts_without_prefect_or_mlflow(data, tmp_path, clean_environment):
    script = EXAMPLES / "train_and_predict.py"
    command = [sys.executable, "-X", "importtime", script, write_cases(data), data / "images", tmp_path / "out", "80"]
    done = subprocess.run(command, cwd=tmp_path, env=clean_environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "tensorflow" in imported
    assert imported & {"prefect", "mlflow"} == set()
    assert float(done.stdout.split()[1]) > 0.8
    assert len(list((tmp_path / "out" / "masks").glob("*.nii.gz"))) == 5
    assert len(script.read_text().splitlines()) < 20


def test_the_library_gives_the_flows_result(trained, phantoms, tmp_path):
    prepared = library.prepare(phantoms, trained.settings, workspace=trained.workspace.root)
    assert library.score(library.train_model(prepared, tmp_path)).cases == trained.result.cases


def test_a_method_that_needs_unlabelled_scans_is_refused_without_them(data, workspace):
    with pytest.raises(library.InputError, match=r"needs unlabelled scans.*--labelled N"):
        library.prepare(write_cases(data), tiny(method="mean-teacher"), workspace=workspace.root)


def test_a_folder_with_another_model_is_left_alone(phantoms, workspace, tmp_path):
    (tmp_path / "model").mkdir()
    with pytest.raises(library.InputError, match="already holds 'model'"):
        library.train_model(library.prepare(phantoms, tiny(), workspace=workspace.root), tmp_path)


def test_a_profile_is_written_on_request(phantoms, workspace, tmp_path):
    library.train_model(library.prepare(phantoms, tiny(profile=True), workspace=workspace.root), tmp_path / "run")
    assert any((tmp_path / "run" / "profile").rglob("*.pb"))


def test_a_folder_is_trained_by_one_caller_and_keeps_the_cache_meanwhile(phantoms, workspace, tmp_path):
    prepared = library.prepare(phantoms, tiny(steps=1), workspace=workspace.root)

    class Intruder(library.Listener):
        def on_step(self, progress):
            assert api.clean(workspace=workspace.root) == 0
            library.train_model(prepared, tmp_path)

    assert api.clean(workspace=workspace.root) > 0
    with pytest.raises(library.InputError, match="in use by another training"):
        library.train_model(prepared, tmp_path, Intruder())
