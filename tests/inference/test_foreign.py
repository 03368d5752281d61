import numpy as np
import onnx
import pytest
from onnx import helper

from segtrial.errors import FileError, InputError
from segtrial.inference.segmenter import Segmenter
from segtrial.models.loading import read_model
from segtrial.networks.runtime import keras
from segtrial.prediction.predict import predict_files
from segtrial.settings import Window
from tests.support import blob, load, save, write_cases

TOLD = "spacing: [1, 1, 1]\nnormalisation: {low: 0, high: 150, mean: 75, deviation: 5}\noutputs: logits\n"
NEXT = np.array([0, 0, 1], np.float32)
"""A kernel that reads the next voxel, so that a wrong axis or direction shows."""


def keras_model(folder, told="axes: LAS\nroi: [8, 8, 8]", shape=(None, None, None, 1)):
    model = keras.Sequential([keras.Input(shape), keras.layers.Conv3D(2, (3, 1, 1), padding="same", use_bias=False)])
    model.set_weights([np.stack([-NEXT, NEXT], axis=-1).reshape(3, 1, 1, 1, 2)])
    model.save(folder / "net.keras")
    (folder / "net.yaml").write_text(TOLD + told)
    return folder / "net.keras"


def onnx_model(folder):
    """As PyTorch exports: channels first, and here a fixed batch and size, with one output channel."""
    tensors = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 1, 4, 6, 8]) for name in "xy"]
    kernel = onnx.numpy_helper.from_array(NEXT.reshape(1, 1, 1, 1, 3), "kernel")
    node = helper.make_node("Conv", ["x", "kernel"], ["y"], pads=[0, 0, 1, 0, 0, 1])
    graph = helper.make_graph([node], "net", tensors[:1], tensors[1:], [kernel])
    onnx.save(helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)]), folder / "net.onnx")
    (folder / "net.yaml").write_text(TOLD + "axes: SPL\nchannels_first: true")
    return folder / "net.onnx"


@pytest.mark.parametrize("make", [keras_model, onnx_model])
def test_the_axes_reach_the_model_as_it_expects_them(make, tmp_path):
    image, mask = blob()
    model = Segmenter.load(read_model(make(tmp_path)))
    (output,) = predict_files([model], save(tmp_path / "scan.nii", image), tmp_path / "out").outputs
    np.testing.assert_array_equal(load(output), np.roll(mask, 1, axis=0))


def test_validate_and_tune_take_a_model_file(prefect_api, data, workspace, tmp_path, cli):
    write_cases(write_cases(data), 2, images="imagesTs", first=5)
    done = cli("validate", keras_model(tmp_path), data, "--workspace", workspace.root).json
    assert (done["metrics"]["dice"], [row["case"] for row in done["cases"]]) == (0.5, ["case5", "case6"])
    assert "does not say what it learned from" in done["warnings"][0]
    one = ["--overlap", "0.5", "--window-batch", "4", "--roi", "8,8,8", "tune.cases=1"]
    tuned = cli("tune", keras_model(tmp_path), data, *one, "--workspace", workspace.root).json
    assert (tuned["recommended"]["dice"], tuned["warnings"]) == (0.5, done["warnings"][:1])


def test_thick_slices_are_resampled_to_the_stated_spacing(tmp_path):
    beside = keras_model(tmp_path).with_suffix(".yaml")
    beside.write_text(beside.read_text().replace("1, 1, 1", "1, 1, 4"))
    assert read_model(tmp_path / "net.keras").card.plan.resampling.shape((8, 8, 8), (1, 1, 8)) == (8, 8, 16)


def test_no_code_is_loaded_from_a_model_file(tmp_path):
    marker = str(tmp_path / "ran")
    layer = keras.layers.Lambda(lambda x, marker=marker: (open(marker, "w").close(), x)[1])  # noqa: PTH123
    keras.Sequential([keras.Input((8, 8, 8, 1)), layer]).save(tmp_path / "net.keras")
    (tmp_path / "ran").unlink()
    with pytest.raises(FileError, match="runs no code from a model file"):
        read_model(tmp_path / "net.keras")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("told", "message"),
    [
        ("axes: RAS", "give the window as roi"),
        ("axes: RAL\nroi: [8, 8, 8]", "one each of R or L"),
        ("axes: RAS\nroi: [8, 8, 8]\nlabels: {a: 1, b: 2}", "names 2 label"),
        ("axes: RAS\nroi: [8, 8, 8]\nchannels_first: true", "check channels_first"),
    ],
)
def test_a_wrong_description_says_what_to_change(tmp_path, told, message):
    with pytest.raises(InputError, match=message):
        read_model(keras_model(tmp_path, told))


def test_wrong_outputs_sizes_and_missing_files_are_refused(tmp_path):
    with pytest.raises(FileError, match="takes only windows of 8x6x4"):
        Segmenter.load(read_model(path := onnx_model(tmp_path)), Window(roi=(16, 12, 8)))
    (beside := path.with_suffix(".yaml")).write_text(beside.read_text().replace("logits", "probabilities"))
    with pytest.raises(FileError, match="not probabilities"):
        read_model(path)
    beside.unlink()
    with pytest.raises(FileError, match=r"needs net\.yaml beside it"):
        read_model(path)
    path.write_text("text")
    with pytest.raises(FileError, match="cannot be loaded"):
        read_model(path)
