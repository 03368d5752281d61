import numpy as np
import pytest

from segtrial import library
from segtrial.data.intensity import CtWindow, describe, normalise
from segtrial.models.ensemble import ensemble_of
from segtrial.models.loading import read_model
from segtrial.models.network import as_predictor, build_network, load_network
from segtrial.models.onnx_export import write_onnx
from segtrial.models.saved import SavedModel
from segtrial.networks.weights import named_weights, values_of
from tests.support import assert_same_arrays, tiny

WINDOWS = [CtWindow(low=-100, high=200, mean=50, deviation=80), CtWindow(low=-300, high=120, mean=-20, deviation=130)]


@pytest.fixture(scope="module", params=[1, 2], ids=["one stage", "two stages"])
def members(request, phantoms, tmp_path_factory):
    """Untrained models with different CT windows."""
    card = library.prepare(phantoms, tiny(stages=request.param), workspace=tmp_path_factory.mktemp("workspace")).card
    models = []
    for seed, window in enumerate(WINDOWS):
        stages = tuple(stage.model_copy(update={"normalisation": (window,)}) for stage in card.stages)
        own = card.model_copy(update={"stages": stages, "trained_on": (f"case {seed}",)})
        first = own.locator and SavedModel(own.locator, random_weights(own.locator, 10 + seed))
        models.append(SavedModel.of_stages(own, random_weights(own, seed), first))
    return models


def random_weights(card, seed):
    rng, weights = np.random.default_rng(seed), values_of(named_weights(build_network(card, seed=seed)))
    return {name: weight + rng.normal(0, 0.1, weight.shape).astype(np.float32) for name, weight in weights.items()}


def windows_for(model):
    raw = np.random.default_rng(0).normal(0, 250, (*model.card.plan.patch, 1))
    return normalise(raw, describe(raw), model.card.normalisation)[None]


def test_an_ensemble_is_the_mean_of_its_members_also_in_one_onnx_file(members, tmp_path):
    ensemble_of(members).write(tmp_path / "model")
    write_onnx(ensemble := SavedModel.read(tmp_path / "model"), tmp_path / "model.onnx")
    exported = read_model(tmp_path / "model.onnx")
    stages = [(ensemble, exported, members)]
    if ensemble.locator:
        stages.append((ensemble.locator, exported.locator, [each.locator for each in members]))
    for joined, copy, parts in stages:
        each = [as_predictor(load_network(part))(windows_for(part)) for part in parts]
        assert np.abs(each[0] - each[1]).max() > 0.1
        for predictor in (as_predictor(load_network(joined)), copy.network.run):
            np.testing.assert_allclose(predictor(windows_for(joined)), np.mean(each, axis=0), atol=1e-4)
    assert exported.card.trained_on == ("case 0", "case 1")


def test_an_ensemble_gives_its_members_back(members):
    for ours, theirs in zip(ensemble_of(members).members(), members, strict=True):
        assert_same_arrays(ours.weights, theirs.weights)
        assert ours.card.stages == theirs.card.stages
