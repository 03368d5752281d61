from types import SimpleNamespace

import pytest

from segtrial import api
from segtrial.tracking.store import Store
from segtrial.workspace import Workspace
from tests.support import tiny


@pytest.fixture(scope="session")
def trained(prefect_api, phantoms, tmp_path_factory):
    """One finished training, which tests may read and add to."""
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
