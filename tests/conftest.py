import json
import logging
import os
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import absl.logging
import numpy as np
import pytest

from segtrial import api
from segtrial.data.phantoms import write_phantoms
from segtrial.plugins import loading
from segtrial.services.environment import variables, workspace_variables
from segtrial.services.process import LOOPBACK, answers, free_port
from segtrial.services.servers import Address, prefect_server
from segtrial.storage.workspace import Workspace
from segtrial.system.start_up import collect_less_garbage
from tests.support import thresholding, tiny

# Before any test imports Prefect or MLflow: no telemetry, and none of the developer's own servers.
for name in [name for name in os.environ if name.startswith(("PREFECT_", "MLFLOW_", "SEGTRIAL_WORKSPACE"))]:
    del os.environ[name]
CLEAN_ENVIRONMENT = dict(os.environ)
_HOME = tempfile.TemporaryDirectory()
os.environ.update(workspace_variables(Workspace(Path(_HOME.name))))
# Importing MLflow or Prefect closes every log handler, and under `capsys` TensorFlow's would close pytest's stderr.
absl.logging.get_absl_handler().python_handler.stream = sys.__stderr__
# A shell's background job ignores Ctrl-C, and so would the commands that the tests start and interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
collect_less_garbage()


def pytest_collection_modifyitems(items):
    """The slow files first, so that parallel workers end together."""
    items.sort(key=lambda item: item.path.parent.name != "services")


@pytest.fixture(scope="session")
def clean_environment():
    """The environment of a user who has configured nothing."""
    return dict(CLEAN_ENVIRONMENT)


@pytest.fixture(autouse=True)
def no_plugins_left():
    yield
    loading.unload()


@pytest.fixture
def workspace(tmp_path, request):
    if "prefect_api" in request.fixturenames:
        shutil.copytree(request.getfixturevalue("migrated").root, tmp_path / "workspace")
    return Workspace.open(tmp_path / "workspace")


@pytest.fixture(scope="session")
def migrated(tmp_path_factory):
    """An empty workspace for tests of flows to copy, since MLflow takes seconds to create its tables."""
    from segtrial.tracking.store import Store

    return Store.open(Workspace.open(tmp_path_factory.mktemp("migrated"))).workspace


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


@pytest.fixture(scope="session")
def phantoms(tmp_path_factory):
    return write_phantoms(tmp_path_factory.mktemp("data") / "phantoms", labelled=10, unlabelled=2)


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("SEGTRIAL_TEST_DATA"):
        pytest.skip("SEGTRIAL_TEST_DATA does not name the folder of public scans")
    return Path(os.environ["SEGTRIAL_TEST_DATA"])


@pytest.fixture(scope="session")
def prefect_api():
    """One real Prefect server for the whole suite."""
    address = Address(LOOPBACK, free_port())
    url = f"{address.url}/api"
    with prefect_server(Workspace.open(_HOME.name), address, secret=None) as server:
        server.wait_until(lambda: answers(f"{url}/health"))
        with variables({"PREFECT_API_URL": url}):
            yield url


@pytest.fixture
def cli(capsys):
    """Run a command in this process, with `--json`."""
    from segtrial.cli.main import run

    def call(*arguments):
        capsys.readouterr()
        code = run([*map(str, arguments), "--json"])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, json=json.loads(out), err=err)

    return call


@pytest.fixture
def warnings_logged():
    """What segtrial logs as warnings, whether or not a command has taken over its logger."""
    texts = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: texts.append(record.getMessage())
    logging.getLogger("segtrial").addHandler(handler)
    yield texts
    logging.getLogger("segtrial").removeHandler(handler)


@pytest.fixture
def stand_in(prefect_api, monkeypatch):
    """All of a run is real but its network, which is a threshold. The lower that is, the worse the model.

    The threshold follows from the run's data and settings, unless the test sets `level`.
    """
    from segtrial.models.saved import SavedModel
    from segtrial.training.records import MODEL_FOLDER, Epoch, TrainedRun

    state = SimpleNamespace(level=None, trainings=0)

    def train_model(prepared, folder, listener):
        recipe = prepared.recipe
        level = state.level or np.random.default_rng(int(recipe.inputs, 16)).uniform(0.2, 1.1)
        SavedModel(prepared.card, {"level": np.array([level])}).write(folder / MODEL_FOLDER)
        state.trainings += 1
        epoch = Epoch(step=2, ended=time.time(), metrics={"epoch/seconds": 1.0, "epoch/input_wait_seconds": 0.0})
        return TrainedRun(prepared, folder / MODEL_FOLDER, prepared.card.keep_largest, 2, 1.0, (epoch,))

    monkeypatch.setattr("segtrial.tasks.train.train_model", train_model)
    monkeypatch.setattr(
        "segtrial.models.network.load_predictor",
        lambda model, window: thresholding(model.card, level=model.weights["level"][0]).blender.predictor,
    )
    monkeypatch.setattr("segtrial.tasks.compare.in_process_with_retry", lambda name, run, *arguments: run(*arguments))
    # Drawing would take most of such a run's time.
    monkeypatch.setattr("segtrial.evaluation.pictures._png", lambda *arguments: b"")
    return state


@pytest.fixture(scope="session")
def trained(prefect_api, phantoms, tmp_path_factory):
    """One finished training, which tests may read and add to."""
    from segtrial.tracking.store import Store

    workspace = Workspace.open(tmp_path_factory.mktemp("trained") / "work space %41")
    settings = tiny(steps=60, epoch_steps=20, learning_rate=0.02, augment={"flips": ["x"]})
    result = api.train(phantoms, settings, workspace=workspace.root)
    return SimpleNamespace(
        result=result,
        settings=settings,
        workspace=workspace,
        store=Store.open(workspace),
        at=["--workspace", workspace.root],
    )
