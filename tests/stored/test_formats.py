import json
from pathlib import Path

import numpy as np
import pytest

from segtrial.errors import FileError, InputError
from segtrial.inference.segmenter import Segmenter
from segtrial.models import format_1
from segtrial.models.saved import SavedModel
from segtrial.networks.unet import UNet
from segtrial.networks.weights import named_weights
from segtrial.settings import Level
from segtrial.settings.types import Frozen
from segtrial.storage.records import Stored, digest, same_values
from segtrial.training.checkpoint import Checkpoint, read_checkpoint
from tests.stored import schemas
from tests.support import assert_same_arrays, learner_for, set_up, state_of, tiny


def test_no_stored_format_changes_without_a_version_and_a_migration():
    assert list(schemas.faults(schemas.stored_classes(), json.loads(schemas.FILE.read_text()))) == []


def test_that_check_sees_a_change_deep_in_a_record():
    def note(part, **constants):
        return type("Note", (Stored,), {"__annotations__": {"parts": tuple[part, ...]}, "__module__": "x", **constants})

    class Before(Frozen):
        size: int

    class After(Before):
        colour: str = ""

    recorded = {"Note": {"1": schemas.schema(note(Before, VERSION=1))}}

    def faults(*arguments, **constants):
        return " ".join(schemas.faults([note(*arguments, **constants)], recorded))

    assert faults(Before, VERSION=1) == ""
    assert "must set VERSION" in faults(Before)
    assert "raise its VERSION and add a migration: ['parts.colour: str']" in faults(After, VERSION=1)
    assert "needs one migration" in faults(After, VERSION=2)
    assert "needs one migration" not in faults(After, VERSION=2, MIGRATIONS={1: same_values})


class Inner(Stored):
    VERSION = 3
    MIGRATIONS = {1: lambda old: {"cm": 100 * old["m"]}, 2: lambda old: {"mm": 10 * old["cm"]}}

    mm: int


class Outer(Stored):
    VERSION = 1

    parts: tuple[Inner, ...]


def test_a_record_inside_another_keeps_its_version_and_is_migrated():
    text = '{"format": 1, "parts": [{"m": 2}, {"format": 2, "cm": 3}, {"format": 3, "mm": 4}]}'
    outer = Outer.loads(text, Path("a.json"))
    assert json.loads(outer.dumps())["parts"] == [{"format": 3, "mm": mm} for mm in (2000, 30, 4)]
    assert digest(outer) == digest({"parts": [{"mm": 2000}, {"mm": 30}, {"mm": 4}]})
    with pytest.raises(FileError, match=r"a\.json: holds Inner format 4.*Upgrade"):
        Outer.loads('{"format": 1, "parts": [{"format": 4}]}', Path("a.json"))
    with pytest.raises(FileError, match="not a whole Outer record"):
        Outer.loads('{"format": 1, "parts": [{"cm": 3}]}', Path("a.json"))


@pytest.mark.parametrize("levels", [1, 2, 5])
def test_format_1_had_the_weights_in_the_order_of_keras(levels):
    network = UNet([Level(channels=4)] * levels, channels=1, classes=2, norm="instance")
    names = {id(weight): name for name, weight in named_weights(network).items()}
    assert format_1.weight_names(len(network.weights)) == [names[id(weight)] for weight in network.weights]


@pytest.mark.parametrize(("precision", "levels"), [("float32", 3), ("float16", 1), ("float16", 2)])
def test_a_checkpoint_of_format_1_gets_its_names(phantoms, workspace, tmp_path, precision, levels):
    settings = tiny(precision=precision, network={"levels": [{"channels": 4}] * levels})
    learner = learner_for(set_up(phantoms, workspace, settings)[2], settings)
    in_order = [*learner.student.weights, *learner.teacher.weights, *learner.optimiser.variables]
    for number, variable in enumerate(in_order):
        variable.assign(np.full(variable.shape, number, variable.dtype))
    record = np.frombuffer(b'{"format": 1}', np.uint8)
    np.savez(tmp_path / "old.npz", *(variable.numpy() for variable in in_order), record=record)
    checkpoint, state = read_checkpoint(tmp_path / "old.npz")
    assert checkpoint == Checkpoint()
    assert_same_arrays(state, state_of(learner))


def test_weights_are_found_by_name_and_a_missing_one_is_named(phantoms, workspace, tmp_path):
    card = set_up(phantoms, workspace, settings := tiny())[2]
    weights, images = learner_for(card, settings).weights(), np.random.default_rng(0).random((1, 16, 16, 16, 1), "f")
    SavedModel(card, dict(reversed(weights.items()))).write(tmp_path)
    straight, backwards = (Segmenter.load(model) for model in (SavedModel(card, weights), SavedModel.read(tmp_path)))
    np.testing.assert_array_equal(straight.blender.predictor(images), backwards.blender.predictor(images))
    del weights["head/bias"]
    with pytest.raises(InputError, match=r"Only the network has: head/bias \(3,\)"):
        Segmenter.load(SavedModel(card, weights))
