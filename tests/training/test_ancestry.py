import numpy as np
import pytest

from segtrial import api, library
from segtrial.data.labels import Label, LabelEncoding
from segtrial.errors import InputError
from segtrial.models.network import load_network
from segtrial.models.saved import SavedModel
from segtrial.storage.workspace import Workspace
from segtrial.training.ancestry import matching_classes
from segtrial.training.learner import Learner
from tests.support import assert_same_arrays, blob, for_blobs, save, write_cases


@pytest.fixture(scope="module")
def ancestor(tmp_path_factory):
    """It has learned labels 1 and 2 from cases 0 to 4."""
    root = tmp_path_factory.mktemp("ancestor")
    data = write_cases(root / "data", values=(1, 2))
    prepared = library.prepare(data, for_blobs(fold="all"), workspace=Workspace.open(root / "workspace").root)
    return library.train_model(prepared, root / "run").model


def prepare(data, ancestor, workspace, **settings):
    return library.prepare(data, api.Settings(start_from=ancestor, steps=2, **settings), workspace=workspace.root)


def learner_of(prepared):
    return Learner(prepared.card, prepared.recipe, ancestor=prepared.starting_model())


def test_a_run_has_its_ancestors_plan_and_weights_and_scores_none_of_its_cases(ancestor, data, workspace):
    write_cases(data, 20, values=(1, 2))
    old = SavedModel.read(ancestor)
    prepared = prepare(data, ancestor, workspace)
    assert prepared.card.plan == old.card.plan
    assert_same_arrays(learner_of(prepared).weights(), old.weights)
    assert set(old.card.trained_on) < set(prepared.card.trained_on)
    runs = [prepare(data, ancestor, workspace, fold=fold) for fold in range(5)]
    scored = sorted(int(case.name[4:]) for run in runs for case in run.data.split.validation)
    assert scored == list(range(5, 20))
    assert any("held-out case(s) are not scored" in warning for run in runs for warning in run.warnings)
    assert any("Only the workspace that trained this model" in warning for warning in prepared.warnings)


def test_other_labels_get_a_new_head_and_known_ones_keep_theirs(ancestor, data, workspace):
    write_cases(data, first=10, values=(2, 5, 6))
    learner = learner_of(prepare(data, ancestor, workspace, precision="float32"))
    images = np.random.default_rng(0).normal(size=(1, 12, 10, 8, 1)).astype(np.float32)
    old, new = load_network(SavedModel.read(ancestor))(images).numpy(), learner.teacher(images).numpy()
    assert new.shape[-1] == 4
    np.testing.assert_allclose(new[..., :2], old[..., [0, 2]], atol=1e-5)


def test_labels_match_by_name_and_else_by_value():
    def labels(**values):
        return LabelEncoding(tuple(Label(name=name.replace("_", " "), values=(v,)) for name, v in values.items()))

    old = labels(Liver=1, spleen=2, label_3=3)
    assert matching_classes(old, labels(kidney=1, liver=2, aorta=3, label_4=4)) == [0, None, 1, 3, None]


def test_what_cannot_fit_is_refused(ancestor, data, workspace, tmp_path):
    with pytest.raises(InputError, match="learned from every case of fold 0"):
        prepare(write_cases(data, values=(1, 2)), ancestor, workspace)
    for change in ({"stages": 2}, {"dimensions": 2}, {"network": {"levels": [{"channels": 4}]}}):
        with pytest.raises(InputError, match="would not fit"):
            prepare(data, ancestor, workspace, fold="all", **change)
    with pytest.raises(InputError, match="no model folder"):
        prepare(data, tmp_path / "unet.onnx", workspace)
    for index in range(2):
        image, mask = blob(index)
        save(tmp_path / "two" / "images" / f"{index}.nii", np.stack([image, image + 1], axis=-1))
        save(tmp_path / "two" / "labels" / f"{index}.nii", mask)
    with pytest.raises(InputError, match=r"have 2 channel\(s\), but .* takes 1"):
        prepare(tmp_path / "two", ancestor, workspace)


def test_another_kind_of_scan_gets_a_warning(ancestor, data, workspace):
    for index in range(2):
        image, mask = blob(index)
        save(data / "images" / f"{index}.nii", 8 * image - 1000)
        save(data / "labels" / f"{index}.nii", mask)
    [warning] = prepare(data, ancestor, workspace, fold="all").warnings
    assert "another kind of scan: these are CT" in warning


@pytest.mark.long
def test_a_comparison_asks_whether_the_model_helps(ancestor, data, workspace, cli, prefect_api):
    write_cases(data, 10, values=(1, 2))
    at = ["--steps", 2, "--fold", 1, "--workspace", workspace.root]
    done = cli("compare", data, "--from", ancestor, "--methods", "supervised", *at)
    assert done.code == 0, done.err
    fresh, continued = done.json["runs"]
    assert (fresh["variant"], continued["variant"]) == ("from scratch", "from the model")
    assert fresh["validation_cases"] == continued["validation_cases"]
    assert all(int(name[4:]) >= 5 for name in fresh["validation_cases"])
    assert [(each["variant"], each["against"]) for each in done.json["verdicts"]] == [
        ("from the model", "from scratch")
    ]
    # The model counts by its content, so a copy of it leads to the same run.
    SavedModel.read(ancestor).write(data.parent / "copy")
    assert cli("train", data, "--from", data.parent / "copy", *at).json["run_id"] == continued["run_id"]


def test_a_model_that_z_scored_ct_goes_on_doing_so(data, workspace, tmp_path):
    for index in range(2):
        image, mask = blob(index)
        save(data / "images" / f"{index}.nii", 8 * image - 1000)
        save(data / "labels" / f"{index}.nii", mask)
    first = library.prepare(data, for_blobs(fold="all", normalisation="zscore"), workspace=workspace.root)
    SavedModel(first.card, {}).write(tmp_path / "model")
    second = prepare(data, tmp_path / "model", workspace, fold="all")
    assert (second.card.normalisation, second.warnings) == ((None,), ())
