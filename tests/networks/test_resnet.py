"""The network with a pretrained encoder. Only the first test needs the real weights."""

import huggingface_hub
import numpy as np
import onnxruntime
import pytest
from safetensors.numpy import save_file

from segtrial import api, library
from segtrial.errors import InputError
from segtrial.models.network import as_predictor, load_network
from segtrial.models.onnx_export import write_onnx
from segtrial.models.saved import SavedModel
from segtrial.networks import pretrained
from segtrial.networks.resnet import Encoder
from segtrial.networks.weights import assign, named_weights
from segtrial.planning import network as planning
from tests.support import assert_exit, blob, learner_for, losses_of, save, set_up, write_cases

# From timm 1.0.32 on PyTorch 2.13, for the noise below in all three colours. For each feature: its mean over the
# channels in the four corners, where padding shows, and its two largest values one voxel inside the first corner.
TIMM = [
    [0.29112, 0.28303, 0.27415, 0.26525, 1.23277, 1.53289],
    [0.68638, 0.76344, 0.88447, 0.89745, 3.27307, 3.58003],
    [0.28233, 0.32138, 0.35122, 0.28019, 2.19133, 2.27961],
    [0.27451, 0.1875, 0.17884, 0.1322, 0.8104, 0.85337],
]


@pytest.mark.parametrize("channels", [1, 4])
def test_the_encoder_gives_the_features_that_timm_gives(channels):
    try:
        found = pretrained.find_pretrained(None)
    except InputError as error:
        pytest.skip(str(error))
    assert found.licence == "BSD-3-Clause"
    encoder, weights = Encoder(channels), pretrained.encoder_weights(found, channels)
    assign(named_weights(encoder), {name.removeprefix("encoder/"): each for name, each in weights.items()})
    noise = np.random.default_rng(0).standard_normal((1, 48, 32, 1), np.float32)
    for [feature], expected in zip(map(np.asarray, encoder(noise.repeat(channels, -1))), TIMM, strict=True):
        corners = feature.mean(axis=-1)[[0, 0, -1, -1], [0, -1, 0, -1]]
        np.testing.assert_allclose([*corners, *np.sort(feature[1, 1])[-2:]], expected, atol=1e-4)


@pytest.fixture(autouse=True)
def no_network(request, monkeypatch):
    def refuse(*arguments, **options):
        raise ConnectionError

    if "timm" not in request.node.name:
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    yield
    planning._why_no_weights.cache_clear()


def write_weights(path, seed=0):
    rng, weights = np.random.default_rng(seed), {}
    for _, convolution, norm, shape in pretrained._layers():
        weights[f"{convolution}.weight"] = rng.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        for part, (low, high) in {"weight": (0.5, 1), "bias": (0, 0.2), "running_mean": (-0.2, 0.2)}.items():
            weights[f"{norm}.{part}"] = rng.uniform(low, high, shape[0])
        weights[f"{norm}.running_var"] = rng.uniform(0.5, 1, shape[0])
    save_file({name: each.astype(np.float32) for name, each in weights.items()}, path)
    return path


def thick_slices(data):
    """Two channels, with the slices along x."""
    for index in range(3):
        image, mask = blob(index, shape=(6, 16, 16), values=(1, 2))
        for name, voxels in ((f"images/c{index}_0000", image), (f"images/c{index}_0001", 200 - image)):
            save(data / f"{name}.nii", voxels, np.diag([5.0, 1, 1, 1]))
        save(data / "labels" / f"c{index}.nii", mask, np.diag([5.0, 1, 1, 1]))
    return data


def settings(file, **changes):
    network = {"name": "resnet18", "weights": file and str(file)}
    return library.Settings(**{"steps": 2, "fold": "all", "batch": 2, "network": network} | changes)


def test_its_model_predicts_exports_and_trains_further_without_the_pretrained_weights(data, workspace, tmp_path):
    file = write_weights(tmp_path / "weights.safetensors")
    prepared = library.prepare(thick_slices(data), settings(file), workspace=workspace.root)
    spec = prepared.card.plan.network
    start = pretrained.encoder_weights(spec.pretrained, 2)
    assert (spec.multiple, spec.pretrained.source, spec.pretrained.licence) == ((1, 16, 16), str(file), None)
    trained = library.train_model(prepared, tmp_path / "run")
    file.unlink()
    model = SavedModel.read(trained.model)
    for name, weight in start.items():
        moved = np.abs(model.weights[name] - weight).max()
        assert moved == 0 if name.endswith(("mean", "variance")) else 0 < moved < 0.01, name

    write_onnx(model, path := tmp_path / "model.onnx")
    windows = np.random.default_rng(0).standard_normal((2, 3, 32, 48, 2), np.float32)
    [exported] = onnxruntime.InferenceSession(path).run(None, {"windows": windows})
    np.testing.assert_allclose(exported, as_predictor(load_network(model))(windows), atol=1e-4)

    further = library.Settings(steps=2, fold="all", start_from=str(trained.model), labels={"first": [1]})
    prepared = library.prepare(data, further, workspace=workspace.root)
    assert prepared.card.plan.network == spec
    inherited = learner_for(prepared.card, further, ancestor=model).weights()
    np.testing.assert_array_equal(inherited["encoder/stem/kernel"], model.weights["encoder/stem/kernel"])


@pytest.mark.long
def test_it_learns_from_unlabelled_scans_in_bfloat16_under_xla(data, workspace, tmp_path):
    file = write_weights(tmp_path / "weights.safetensors")
    own = settings(file, method="mean-teacher", labelled=1, precision="bfloat16", xla=True)
    _, _, card, patches = set_up(thick_slices(data), workspace, own)
    learner = learner_for(card, own)
    totals = [losses_of(learner, [patches.group(0)], 0.0, 0.01)["total"] for _ in range(4)]
    assert totals[-1] < totals[0]


def test_weights_that_cannot_be_had_or_do_not_fit_are_refused(data, workspace, tmp_path):
    with pytest.raises(InputError, match=r"cannot be downloaded.*network\.weights"):
        library.prepare(thick_slices(data), settings(None), workspace=workspace.root)
    with pytest.raises(InputError, match="is for resnet18"):
        library.prepare(data, settings(None, network={"name": "unet", "weights": "file"}), workspace=workspace.root)
    (text := tmp_path / "text").write_text("no weights")
    save_file({"conv1.weight": np.zeros((64, 3, 3, 3), np.float32)}, other := tmp_path / "other")
    for file, said in ((text, "cannot be read"), (tmp_path / "none", "cannot be read"), (other, "lacks ResNet-18's")):
        with pytest.raises(InputError, match=said):
            library.prepare(data, settings(file), workspace=workspace.root)
    found = pretrained.find_pretrained(str(write_weights(other)))
    write_weights(other, seed=1)
    with pytest.raises(InputError, match="has changed"):
        pretrained.encoder_weights(found, 1)


def test_the_planner_chooses_it_for_few_scans_of_thick_slices(data, workspace, tmp_path, monkeypatch):
    file = write_weights(tmp_path / "weights.safetensors")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *arguments, **options: file)

    def planned(folder, **changes):
        own = library.Settings(steps=2, fold="all", **changes)
        return library.prepare(folder, own, workspace=workspace.root).card.plan.network.name

    assert planned(thick_slices(data)) == "resnet18"
    for changes in ({"network": {"name": "unet"}}, {"patch": (4, 8, 8)}, {"dimensions": 2}, {"normalisation": "ct"}):
        assert planned(data, **changes) == "unet", changes
    assert planned(write_cases(tmp_path / "thin", 3)) == "unet"
    written = api.init(data, library.Settings(steps=2, fold="all"), tmp_path / "plan.yaml", workspace=workspace.root)
    assert "name: resnet18" in written.read_text()
    monkeypatch.setattr(planning, "_FEW_LABELLED", 2)
    assert (planned(data), planned(data, labelled=2)) == ("unet", "resnet18")


@pytest.mark.parametrize(("organs", "method"), [([1], "self-training"), ([], "self-training"), (None, "mean-teacher")])
def test_auto_takes_self_training_unless_a_label_may_yet_be_an_organ(data, workspace, tmp_path, organs, method):
    network = {"name": "resnet18", "weights": str(write_weights(tmp_path / "weights.safetensors"))}
    own = library.Settings(method="auto", steps=600, fold="all", labelled=2, organs=organs, network=network)
    assert library.prepare(write_cases(data, 5), own, workspace=workspace.root).recipe.method == method


def test_without_its_weights_the_planner_takes_the_unet_and_says_how_to_get_them(data, workspace, cli, tmp_path):
    done = cli(
        "init",
        thick_slices(data),
        "--fold",
        "all",
        "--steps",
        2,
        "--out",
        tmp_path / "plan.yaml",
        "--workspace",
        workspace.root,
    )
    assert_exit(done, 0, "The network is unet", "network.weights")
    assert "levels:" in (tmp_path / "plan.yaml").read_text()
