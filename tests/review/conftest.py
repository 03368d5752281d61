import pytest

from segtrial.data.intensity import CtWindow
from segtrial.data.labels import Label, LabelEncoding
from segtrial.storage.workspace import Workspace
from tests.review.support import Lab, named
from tests.support import for_blobs, set_up, write_cases


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """It marks what is brighter than 75. Its training masks had 30 voxels, or 0.03 ml."""
    root = tmp_path_factory.mktemp("card")
    card = set_up(write_cases(root / "data", 2), Workspace.open(root / "workspace"), for_blobs(fold="all"))[2]
    return named(card.with_stage(normalisation=(CtWindow(low=0, high=150, mean=50, deviation=50),)), "threshold")


@pytest.fixture(scope="session")
def two_labels(model):
    """The same with the labels duct (3) and gland (7), of which it draws only the gland."""
    labels = LabelEncoding((Label(name="duct", values=(3,)), Label(name="gland", values=(7,))))
    return named(model.card.model_copy(update={"labels": labels, "usual": {}}), "two")


@pytest.fixture
def lab(tmp_path, data, model, workspace):
    return Lab(tmp_path, write_cases(data, 5), model.card, workspace)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
