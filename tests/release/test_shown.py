"""The command lines, settings files and examples of a release's user docs run unchanged."""

import runpy
import shlex
import sys
from pathlib import Path

import pytest

from segtrial import api
from segtrial.cli import main
from segtrial.cli.app import app
from segtrial.services.schedules import load_service
from tests.release.archives import RELEASES, recorded, unpack
from tests.support import TINY_PAIRS, load


class Accepted(BaseException):
    """A command got as far as its function in `api`. It is no `Exception`, so that the command lets it through."""


@pytest.fixture(params=RELEASES)
def release(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return unpack(request.param, tmp_path)


@pytest.fixture
def is_accepted(monkeypatch):
    """Whether a command reads its flags and settings without an error. It is stopped before any work."""

    def stop(*given, **named):
        raise Accepted

    def check(arguments):
        app.parse_args(arguments, exit_on_error=False)
        # These take no settings, and would start servers or use the network.
        if arguments[0] in ("up", "download"):
            return True
        name = "_".join(arguments[:2]) if arguments[0] == "registration" else arguments[0]
        monkeypatch.setattr(api, "resume" if "--resume" in arguments else name, stop)
        try:
            main.run(arguments)
        except Accepted:
            return True
        return False

    return check


def test_every_command_line_is_accepted(release, is_accepted):
    lines = sorted(recorded("commands"))
    assert len(lines) > 50
    assert [line for line in lines if not is_accepted(shlex.split(line)[1:])] == []
    assert not is_accepted(["train", "DATA", "stepz=1"])


def test_every_settings_file_loads(release, is_accepted, tmp_path):
    assert (files := sorted(Path("configs").glob("*.yaml")))
    assert [file for file in files if not is_accepted(["compare", "DATA", "-c", str(file)])] == []
    (tmp_path / "services" / "mine.py").write_bytes((tmp_path / "examples" / "plugin.py").read_bytes())
    services = [load_service(file) for file in (tmp_path / "services").glob("*.yaml")]
    assert {model.name for service in services for model in service.models} == {"pancreas"}


def test_the_example_plugin_trains(prefect_api, release, cli):
    own = ["--plugin", "examples/plugin.py", "--method", "entropy", "loss=focal", "network.name=small"]
    done = cli("train", release.data, *own, "--labelled", 3, "--steps", 2, *TINY_PAIRS, "--workspace", "workspace")
    assert done.code == 0, done.err
    assert (done.json["method"], done.json["steps"], done.json["unlabelled"]) == ("entropy", 2, 3)


def test_the_example_script_trains_and_predicts(release, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["train_and_predict.py", "phantoms", "phantoms/images", "out", "2"])
    runpy.run_path("examples/train_and_predict.py", run_name="__main__")
    assert "after 2 steps\nWrote 8 masks; 0 scans failed" in capsys.readouterr().out
    assert load("out/masks/phantom_0.nii.gz").shape == load("phantoms/labels/phantom_0.nii.gz").shape
