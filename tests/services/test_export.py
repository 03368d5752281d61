import base64
import os
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import pytest

from segtrial import api
from segtrial.services.process import answers, free_port
from tests.processes import eventually, program, started
from tests.support import load


@pytest.fixture(scope="module")
def exported(trained, phantoms, tmp_path_factory):
    """An exported folder, a scan, and the mask that `predict` gives for it."""
    folder, scan, at = (
        tmp_path_factory.mktemp("export"),
        phantoms / "images" / "phantom_003.nii.gz",
        trained.workspace.root,
    )
    mask = load(api.predict(trained.result.model_uri, scan, folder / "masks", workspace=at).outputs[0])
    assert mask.any()
    return api.export(trained.result.model_uri, folder / "model", workspace=at), scan, mask


def test_an_export_predicts_the_same_and_replaces_nothing(exported, cli, tmp_path):
    folder, scan, expected = exported
    done = cli("predict", folder, scan, tmp_path / "out", "--workspace", tmp_path / "unused")
    np.testing.assert_array_equal(load(done.json["outputs"][0]), expected)
    assert not (tmp_path / "unused").exists()
    assert "segtrial" not in (folder / "requirements.txt").read_text()
    assert cli("export", folder, tmp_path / "out").code == 2


@pytest.mark.long
def test_an_export_works_with_only_its_listed_requirements(exported, tmp_path, clean_environment):
    folder, scan, expected = exported
    uv, python = program("uv", Path(__file__).parents[2] / ".tools" / "bin"), tmp_path / "env" / "bin" / "python"
    script = f"""
import mlflow
model = mlflow.pyfunc.load_model("{folder}")
open("mask.nii.gz", "wb").write(model.predict(open("{scan}", "rb").read()))
"""
    for command in (
        [uv, "venv", "--python", sys.executable, "env"],
        [uv, "pip", "install", "--quiet", "--python", python, "-r", folder / "requirements.txt"],
        [python, "-c", script],
    ):
        subprocess.run(command, cwd=tmp_path, env=clean_environment | {"DO_NOT_TRACK": "true"}, check=True)
    np.testing.assert_array_equal(load(tmp_path / "mask.nii.gz"), expected)


def test_a_served_model_takes_file_content_and_never_a_path(exported, tmp_path):
    (folder, scan, expected), port = exported, free_port()
    command = [sys.executable, "-m", "mlflow", "models", "serve", "-m", folder, "-p", port, "--env-manager", "local"]
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    with started(command, cwd=tmp_path, env=environment):
        eventually(lambda: answers(f"http://127.0.0.1:{port}/ping"))

        def post(body):
            return httpx.post(f"http://127.0.0.1:{port}/invocations", json=body, timeout=120)

        content = base64.b64encode(scan.read_bytes()).decode()
        for body in ({"inputs": {"nifti": content}}, {"dataframe_records": [{"nifti": content}]}):
            (tmp_path / "mask.nii.gz").write_bytes(base64.b64decode(post(body).json()["predictions"][0]["nifti"]))
            np.testing.assert_array_equal(load(tmp_path / "mask.nii.gz"), expected)
        for path in (str(scan), base64.b64encode(str(scan).encode()).decode()):
            assert post({"inputs": {"nifti": path}}).status_code == post({"inputs": path}).status_code == 400
