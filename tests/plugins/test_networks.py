import json
from random import getrandbits, getstate, seed

import numpy as np
import pytest

from segtrial import extend, library
from segtrial.errors import InputError
from segtrial.inference.segmenter import Segmenter
from segtrial.models.saved import SavedModel
from segtrial.networks.runtime import keras, tf
from segtrial.plugins import loading
from tests.networks.test_layers import assert_same_with_gradients, random
from tests.support import assert_same_arrays, learner_for, losses_of, set_up, state_of, tiny, write_plugin

STATEFUL = """
@extend.network("mine")
def build(channels, classes):
    return keras.Sequential([
        keras.Input((None, None, None, channels)),
        layers.BatchNormalization(name="norm"),
        extend.Conv3D(4, 1, name="frozen", trainable=False),
        layers.BatchNormalization(name="frozen_norm", trainable=False),
        layers.Dropout(0.5),
        extend.Conv3D(classes, 1, name="head", kernel_regularizer="l2"),
    ])
"""
START = """
@extend.network("mine", multiple=2)
def build(channels, classes):
    x = keras.Input((None,) * 3 + (channels,))
"""
OWN_LAYER = """
class Twice(keras.Model):
    def __init__(self, classes):
        super().__init__()
        self.first, self.last, self.unused = layers.Dense(4), layers.Dense(classes), self.add_weight((2,))
    def call(self, x):
        return 2 * self.last(self.first(x))
"""


def settings_for(folder, body, **changes):
    return tiny(plugins=write_plugin(folder, body), network={"name": "mine"}, batch=2, **changes)


def train(data, workspace, settings, folder, listener=None):
    return library.train_model(library.prepare(data, settings, workspace=workspace.root), folder, listener)


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 3, "padding": "same"},
        {"kernel_size": 1},
        {"kernel_size": (3, 2, 1)},
        {"kernel_size": 2, "strides": 2},
        {"kernel_size": 3, "strides": (2, 1, 3), "padding": "same"},
        {"kernel_size": 4, "padding": "same"},
        {"kernel_size": 3, "strides": 2, "padding": "same", "activation": "tanh"},
    ],
)
def test_the_fast_layer_equals_the_stock_one(options):
    x, fast, stock = random(2, 6, 7, 8, 3), extend.Conv3D(4, **options), keras.layers.Conv3D(4, **options)
    fast.build(x.shape)
    stock.build(x.shape)

    def through(layer):
        return lambda x, *weights: layer.stateless_call(weights, [], x)[0]

    assert_same_with_gradients(through(fast), through(stock), [x, random(*stock.kernel.shape), random(4)])
    with tf.GradientTape() as tape:
        y = fast(x)
    graph = tf.function(lambda: tf.gradients(fast(x), fast.kernel.value)).get_concrete_function().graph
    assert tape.gradient(y, fast.kernel) is not None
    assert not any(op.type.startswith("Conv3DBackprop") for op in graph.get_operations())


def test_the_fast_layer_dilates_like_the_stock_one():
    x, options = random(1, 7, 7, 8, 2), {"padding": "same", "dilation_rate": (2, 1, 3)}
    fast, stock = extend.Conv3D(3, 3, **options), keras.layers.Conv3D(3, 3, **options)
    expected = stock(x)
    fast.build(x.shape)
    fast.set_weights(stock.get_weights())
    np.testing.assert_allclose(fast(x), expected, atol=1e-5)


def test_batch_norm_dropout_and_frozen_layers_in_student_and_teacher(phantoms, workspace, tmp_path):
    *_, card, patches = set_up(phantoms, workspace, settings := settings_for(tmp_path, STATEFUL, method="mean-teacher"))
    learner, means = learner_for(card, settings), []
    before = state_of(learner)
    for step in range(3):
        losses = losses_of(learner, [group := patches.group(step)], 0.9, 0.01)
        means.append(np.concatenate([group.images, group.views[1]]).mean())
    after = state_of(learner)
    assert losses["regularisation"] > 0
    # The statistics are averaged with the decays of the weights: 0, 1/11 and 2/12.
    assert after["teacher/norm/moving_mean"] == pytest.approx(np.average(means, weights=[2, 20, 110]), abs=1e-4)
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    assert not any("frozen" in name for name in changed)
    assert {"student/head/kernel", "teacher/head/kernel", "teacher/norm/gamma"} <= changed
    assert [name for name in changed if "dropout" in name] == ["student/dropout/seed_generator_state"]
    predictor = Segmenter.load(SavedModel(card, learner.weights())).blender.predictor
    np.testing.assert_allclose(predictor(group.images)[:1], predictor(group.images[:1]), atol=1e-6)


def test_a_run_with_dropout_repeats_and_resumes_exactly(phantoms, workspace, tmp_path):
    class Interrupter(library.Listener):
        def on_step(self, progress):
            if progress > 0.6:
                raise KeyboardInterrupt

    settings = settings_for(tmp_path, STATEFUL, steps=6)
    with pytest.raises(KeyboardInterrupt):
        train(phantoms, workspace, settings, tmp_path / "broken", Interrupter())
    resumed, unbroken = (train(phantoms, workspace, settings, tmp_path / name) for name in ("broken", "unbroken"))
    assert_same_arrays(SavedModel.read(resumed.model).weights, SavedModel.read(unbroken.model).weights)
    with pytest.raises(InputError, match="other data, settings or plug-ins"):
        train(phantoms, workspace, settings_for(tmp_path, STATEFUL + "# Edited", steps=6), tmp_path / "broken")


@pytest.mark.parametrize("changes", [{"precision": "bfloat16"}, {"precision": "float16"}, {"xla": True, "groups": 2}])
def test_a_plugins_network_trains_in_16_bits_and_under_xla(phantoms, workspace, tmp_path, changes):
    trained = train(phantoms, workspace, settings_for(tmp_path, STATEFUL, **changes), tmp_path / "run")
    weights = SavedModel.read(trained.model).weights
    assert {weight.dtype for weight in weights.values()} == {np.dtype("float32")}
    assert weights["head/bias"].any()


@pytest.mark.parametrize(
    ("body", "warning"),
    [
        (
            """    inner = keras.Sequential([layers.Dense(4, "gelu"), layers.GroupNormalization(2)])
    y = inner(x) + 0.5 * inner(2 * x)[..., :1]
    y = keras.ops.concatenate([y, layers.UpSampling3D()(layers.AveragePooling3D(2)(y))], -1)
    return keras.Model(x, extend.Conv3D(classes, 3, padding="same")(keras.ops.relu(y)))""",
            "",
        ),
        ("    return keras.Model(x, layers.Conv3D(classes, 1)(x))", "uses Keras's Conv3D, whose gradient is"),
        ("    return keras.Model(x, layers.Dense(classes)(layers.Lambda(lambda x: x * x)(x)))", "need this plug-in"),
        ("    return keras.Model(x, layers.Dense(classes, lambda x: 2 * x)(x))", "need this plug-in"),
        ("    return Twice(classes)\n" + OWN_LAYER, "need this plug-in"),
    ],
    ids=["operations", "stock convolution", "Lambda", "own activation", "subclass"],
)
def test_only_a_model_with_its_own_code_needs_the_plugin(phantoms, workspace, tmp_path, warnings_logged, body, warning):
    settings, images = settings_for(tmp_path, START + body), random(1, 16, 16, 16, 1).numpy()
    saved = SavedModel.read(train(phantoms, workspace, settings, tmp_path / "run").model)
    said = [text for text in warnings_logged if "the network 'mine'" in text]
    assert [(text.startswith(f"{settings.plugins[0]}, line 4"), warning in text) for text in said] == (
        [(True, True)] if warning else []
    )
    expected = Segmenter.load(saved).blender.predictor(images)
    np.testing.assert_allclose(
        Segmenter(saved.card, as_predictor_of(saved, settings)).blender.predictor(images), expected, atol=1e-5
    )
    loading.unload()
    if warning == "need this plug-in":
        with pytest.raises(InputError, match="Give that plug-in with --plugin"):
            Segmenter.load(saved)
        extend.load(*settings.plugins)
    np.testing.assert_array_equal(Segmenter.load(saved).blender.predictor(images), expected)


def test_a_model_is_refused_once_its_networks_code_computes_something_else(phantoms, workspace, tmp_path):
    body = f"{START}    return Twice(classes)\n{OWN_LAYER}"
    saved = SavedModel.read(train(phantoms, workspace, settings_for(tmp_path, body), tmp_path / "run").model)
    extend.load(write_plugin(tmp_path, f"{body}# Only a comment"))
    Segmenter.load(saved)
    extend.load(write_plugin(tmp_path, body.replace("2 * self", "3 * self")))
    with pytest.raises(InputError, match="no longer computes what it did"):
        Segmenter.load(saved)


def test_building_a_network_leaves_the_callers_random_numbers_alone(phantoms, workspace, tmp_path):
    seed(7)
    getrandbits(1)
    # Without the position in the state, which Prefect's threads move when they ping its server.
    before = getstate()[1][:-1]
    library.prepare(phantoms, settings_for(tmp_path, STATEFUL), workspace=workspace.root)
    assert getstate()[1][:-1] == before


def as_predictor_of(saved, settings):
    """From the network as the plug-in builds it."""
    from segtrial.models.network import as_predictor

    return as_predictor(learner_for(saved.card, settings, saved.weights).teacher)


def test_a_window_that_the_network_cannot_take_is_refused(phantoms, workspace, tmp_path):
    fixed = START.replace("None", "16") + "    return keras.Model(x, layers.Dense(classes)(x))"
    model = train(phantoms, workspace, settings_for(tmp_path, fixed), tmp_path / "run").model
    for roi, message in (((8, 8, 8), "cannot take a window of 8x8x8"), ((7, 8, 8), "multiples of 2x2x2")):
        with pytest.raises(InputError, match=message):
            library.predict(model, phantoms / "images", tmp_path / "out", library.WindowChange(roi=roi))


def test_an_altered_model_can_name_no_code(phantoms, workspace, tmp_path, monkeypatch):
    model = train(phantoms, workspace, settings_for(tmp_path, STATEFUL), tmp_path / "run").model
    (tmp_path / "bait.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nclass Dense: ...")
    monkeypatch.syspath_prepend(tmp_path)
    text = (model / "model.json").read_text()
    function = {"module": "bait", "class_name": "function", "config": "Dense", "registered_name": "Dense"}
    for change in (
        {"module": "bait", "class_name": "Dense"},
        {"class_name": "Lambda"},
        {"class_name": "TFSMLayer"},
        {"module": "keras.utils", "class_name": "get_file"},
        {"registered_name": "bait>Dense"},
        {"config": {"filters": 3, "kernel_size": 1, "activation": function}},
    ):
        card = json.loads(text)
        card["stages"][0]["plan"]["network"]["layers"]["config"]["layers"][-1] |= change
        (model / "model.json").write_text(json.dumps(card))
        with pytest.raises(InputError, match="runs no code from a model"):
            Segmenter.load(SavedModel.read(model))
    assert not (tmp_path / "ran").exists()
