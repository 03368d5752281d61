import json
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

from segtrial import api, extend, library
from segtrial.errors import InputError
from segtrial.inference.segmenter import Segmenter
from segtrial.models.loading import read_model
from segtrial.models.network import as_predictor, build_network
from segtrial.models.onnx_export import write_onnx
from segtrial.models.saved import SavedModel
from segtrial.networks.weights import assign, named_weights, values_of
from segtrial.settings import Window
from tests.support import for_blobs, load, set_up, write_cases, write_plugin

THICK = [
    {"channels": 4, "stride": [2, 2, 1], "kernel": [3, 3, 1]},
    {"channels": 6, "stride": [2, 1, 1], "kernel": [3, 3, 3]},
    {"channels": 5, "stride": [1, 2, 2], "kernel": [3, 3, 3]},
]
PLAIN = [{"channels": 4, "stride": [1, 1, 1]}, {"channels": 6}]
NETWORKS = """
    @extend.network("portable", multiple=(2, 2, 2))
    def portable(channels, classes):
        x = images = keras.Input((None, None, None, channels))
        x = layers.BatchNormalization()(extend.Conv3D(4, 3, 2, "same", activation="relu")(x))
        x = layers.UpSampling3D()(layers.Dropout(0.5)(x))
        return keras.Model(images, extend.Conv3D(classes, 1)(layers.Concatenate()([x, images])))

    class Odd(layers.Layer):
        def call(self, x):
            return tf.math.bessel_i0e(x)

    @extend.network("odd", multiple=(1, 1, 1))
    def odd(channels, classes):
        return keras.Sequential([keras.Input((None, None, None, channels)), Odd(), extend.Conv3D(classes, 1)])
"""


def random_model(card):
    """Every weight is random, as a fresh network's scales and biases would hide a mix-up."""
    rng, network = np.random.default_rng(0), build_network(card)
    weights = {
        name: rng.uniform(0.5, 1, weight.shape) if "variance" in name else rng.normal(0, 0.4, weight.shape)
        for name, weight in values_of(named_weights(network)).items()
    }
    assign(named_weights(network), weights)
    return SavedModel(card, values_of(named_weights(network))), as_predictor(network)


@pytest.mark.parametrize("network", [{"levels": THICK}, {"levels": PLAIN, "norm": "channel"}])
def test_onnx_runtime_alone_computes_the_network_for_any_batch_and_window(data, workspace, tmp_path, network):
    card = set_up(write_cases(data, values=(1, 2)), workspace, for_blobs(network=network, patch=[8, 8, 8]))[2]
    model, predictor = random_model(card)
    write_onnx(model, path := tmp_path / "model.onnx")
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    windows = np.random.default_rng(1).standard_normal((3, 16, 12, 6, 1), np.float32)
    np.testing.assert_allclose(session.run(None, {"windows": windows})[0], predictor(windows), atol=1e-4)
    assert json.loads(session.get_modelmeta().custom_metadata_map["segtrial"])["stages"][0]["plan"]["patch"] == [8] * 3
    assert read_model(path).card == card


def test_one_file_holds_both_stages_and_predicts_without_the_heavy_libraries(data, workspace, tmp_path):
    write_cases(data, shape=(48, 40, 16), values=(1, 2))
    settings = for_blobs(stages=2, steps=100, epoch_steps=100, keep_largest=[2])
    trained = library.train_model(library.prepare(data, settings, workspace=workspace.root), tmp_path / "run")
    path = api.export(trained.model, tmp_path / "new" / "model.ONNX", workspace=workspace.root)
    assert [*path.parent.iterdir()] == [path]
    windows = np.random.default_rng(0).standard_normal((2, 16, 16, 16, 1), np.float32)
    ours, theirs = read_model(path), SavedModel.read(trained.model)
    for copy, stage in ((ours, theirs), (ours.locator, theirs.locator)):
        np.testing.assert_allclose(
            *(Segmenter.load(each).blender.predictor(windows) for each in (copy, stage)), atol=1e-4
        )
    script = (
        "import sys; from segtrial.cli.main import run; code = run(sys.argv[1:]);"
        "sys.exit(code or sorted({'tensorflow', 'keras', 'prefect', 'mlflow'} & set(sys.modules)) or 0)"
    )
    command = ["predict", path, data / "images", tmp_path / "onnx", "--workspace", workspace.root]
    subprocess.run([sys.executable, "-c", script, *command], check=True)
    for mask in library.predict(trained.model, data / "images", tmp_path / "folder", workspace=workspace.root).outputs:
        assert load(mask).any()
        np.testing.assert_array_equal(load(tmp_path / "onnx" / mask.name), load(mask))

    (link := tmp_path / "link.onnx").symlink_to(tmp_path / "no-ending")
    api.export(trained.model, link, workspace=workspace.root)
    assert read_model(link).card == ours.card

    with pytest.raises(InputError, match=r"model\.ONNX: exists"):
        api.export(trained.model, path, workspace=workspace.root)
    with pytest.raises(InputError, match="give its URI or its folder"):
        api.export(path, tmp_path / "again.onnx", workspace=workspace.root)
    with pytest.raises(InputError, match="half_precision off"):
        Segmenter.load(ours, Window(half_precision=True))
    with pytest.raises(InputError, match="must be multiples"):
        Segmenter.load(ours, Window(roi=(9, 9, 9)))
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(InputError, match="copy or export it again"):
        read_model(path)


def test_a_plug_in_s_network_is_exported_or_refused_by_name(data, workspace, tmp_path):
    extend.load(write_plugin(tmp_path, NETWORKS))
    write_cases(data)
    model, predictor = random_model(set_up(data, workspace, for_blobs(network={"name": "portable"}))[2])
    write_onnx(model, path := tmp_path / "portable.onnx")
    windows = np.random.default_rng(1).standard_normal((3, 12, 10, 8, 1), np.float32)
    np.testing.assert_allclose(
        Segmenter.load(read_model(path)).blender.predictor(windows), predictor(windows), atol=1e-4
    )
    with pytest.raises(InputError, match="takes only windows of 12x10x8"):
        Segmenter.load(read_model(path), Window(roi=(8, 8, 8)))

    model, _ = random_model(set_up(data, workspace, for_blobs(network={"name": "odd"}))[2])
    with pytest.raises(InputError, match=r"network 'odd' cannot be exported to ONNX .*Bessel"):
        write_onnx(model, tmp_path / "odd.onnx")
    assert not (tmp_path / "odd.onnx").exists()


def test_a_model_and_its_export_are_one_model_until_the_file_is_changed(data, workspace, tmp_path):
    model, _ = random_model(set_up(write_cases(data), workspace, for_blobs())[2])
    model.write(tmp_path / "folder")
    write_onnx(model, path := tmp_path / "model.onnx")
    for each in (tmp_path / "folder", path):
        done = api.predict(each, data / "images", tmp_path / "out", workspace=workspace.root)
    assert done.reused == 5
    proto = onnx.load(path)
    proto.graph.initializer[0].raw_data = bytes(len(proto.graph.initializer[0].raw_data))
    onnx.save(proto, path)
    with pytest.raises(InputError, match="another model's prediction"):
        api.predict(path, data / "images", tmp_path / "out", workspace=workspace.root)
