"""Write a model as one ONNX file, with every stage and with its card in the metadata."""

import hashlib
import logging
import tempfile
from importlib import metadata
from pathlib import Path

import numpy as np
import onnx
from onnx import compose, helper, numpy_helper

from segtrial.data.channels import numbered
from segtrial.data.intensity import rescaling
from segtrial.errors import FileError, InputError
from segtrial.models.card import ModelCard
from segtrial.models.network import as_predictor, load_network
from segtrial.models.onnx_model import CARD_KEY, LOCATE, SOURCE_KEY, UNSEALED, OnnxModel
from segtrial.models.runtimes import open_runtime
from segtrial.models.saved import SavedModel
from segtrial.networks.onnx_graphs import built_in_graph, tensor
from segtrial.networks.runtime import tf
from segtrial.storage.records import atomic_write

# ONNX Runtime has read these versions since 1.13.
_OPSET, _IR_VERSION = 17, 8
_TOLERANCE = 0.005
"""How far a probability may be from TensorFlow's. It allows for a GPU's rounding."""
_ABOUT = (
    "A segmentation network. It takes float32 windows of (batch, x, y, z, channels) normalised voxels, and gives each "
    f"class's probability, background first. The metadata '{CARD_KEY}' holds the preprocessing and labels as JSON."
)


def write_onnx(model: SavedModel, path: Path) -> None:
    """The file is written only once it has been seen to compute what the model does."""
    if path.exists():
        raise FileError(path, "exists. Remove it, or give another name.")
    card = model.card.with_stage(window=model.card.window.model_copy(update={"half_precision": False}))
    graph = _stage_graph(model)
    if model.locator:
        graph = _either(_stage_graph(model.locator), graph, card)
    proto = helper.make_model(
        graph,
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="segtrial",
        producer_version=metadata.version("segtrial"),
        doc_string=_ABOUT + (f" The channels are {numbered(card.channel_names)}." if card.channel_names else ""),
    )
    helper.set_model_props(proto, {CARD_KEY: card.dumps(), SOURCE_KEY: f"{model.content()} {UNSEALED}"})
    _require_same_scores(model, proto)
    content = proto.SerializeToString()
    with atomic_write(path) as file:
        file.write(content.replace(UNSEALED.encode(), hashlib.sha256(content).hexdigest().encode()))


def _stage_graph(model: SavedModel) -> onnx.GraphProto:
    spec = model.card.plan.network
    if model.card.stages[-1].members:
        return _averaged(model)
    return built_in_graph(spec, model.last_weights) if spec.abilities.any_window else _converted(model)


def _averaged(model: SavedModel) -> onnx.GraphProto:
    """The mean of an ensemble's networks, each of which gets the windows in its own normalisation."""
    card, nodes, constants, outputs = model.card, [], [], []
    for index, member in enumerate(model.members()):
        graph, previous = compose.add_prefix_graph(_stage_graph(member), f"member{index}/"), "windows"
        amounts = rescaling(card.normalisation, member.card.normalisation)
        for operation, amount in zip(("Mul", "Add", "Max", "Min"), amounts, strict=True):
            name = f"rescale{index}/{operation}"
            constants.append(numpy_helper.from_array(amount, f"{name}/by"))
            nodes.append(helper.make_node(operation, [previous, f"{name}/by"], [previous := name]))
        nodes += [helper.make_node("Identity", [previous], [graph.input[0].name]), *graph.node]
        constants += graph.initializer
        outputs.append(graph.output[0].name)
    nodes.append(helper.make_node("Mean", outputs, ["probabilities"]))
    ends = [tensor("windows", card.channels)], [tensor("probabilities", card.labels.classes)]
    return helper.make_graph(nodes, "ensemble", *ends, constants)


def _converted(model: SavedModel) -> onnx.GraphProto:
    """A plug-in's network, for windows of the model's own size."""
    import tf2onnx

    card, network = model.card, load_network(model)
    signature = [tf.TensorSpec((None, *_roi(card), card.channels), name="windows")]
    traced = tf.function(
        lambda windows: {"probabilities": tf.nn.softmax(tf.cast(network(windows, training=False), tf.float32))},
        input_signature=signature,
        autograph=False,
    )
    # The converter logs tracebacks for what it cannot convert, and the refusal says the same in one sentence.
    logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)
    try:
        return tf2onnx.convert.from_function(traced, signature, opset=_OPSET)[0].graph
    except Exception as error:  # The user's layers and the converter may fail in any way.
        raise _refusal(card, str(error)) from error


def _either(locator: onnx.GraphProto, last: onnx.GraphProto, card: ModelCard) -> onnx.GraphProto:
    """One graph that runs the last stage, or the locator if it is asked to."""
    branches = {"then_branch": _branch(locator, "locator/"), "else_branch": _branch(last, "last/")}
    return helper.make_graph(
        [helper.make_node("If", [LOCATE], ["probabilities"], **branches)],
        "stages",
        [tensor("windows", card.channels), helper.make_tensor_value_info(LOCATE, onnx.TensorProto.BOOL, [])],
        [tensor("probabilities", card.labels.classes)],
        # An input that also has an initial value may be left out.
        [numpy_helper.from_array(np.array(False), LOCATE)],
    )


def _branch(graph: onnx.GraphProto, prefix: str) -> onnx.GraphProto:
    """A branch has no inputs of its own. It reads the outer graph's, and may reuse none of its names."""
    own = compose.add_prefix_graph(graph, prefix)
    nodes = [helper.make_node("Identity", ["windows"], [own.input[0].name]), *own.node]
    output = helper.make_tensor_value_info(own.output[0].name, onnx.TensorProto.FLOAT, [None] * 5)
    return helper.make_graph(nodes, prefix, [], [output], own.initializer)


def _require_same_scores(model: SavedModel, proto: onnx.ModelProto) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        onnx.save(proto, path := Path(scratch) / "model.onnx")
        try:
            onnx.checker.check_model(path, full_check=True)
            exported = OnnxModel.read(path, open_runtime(path))
            difference = max(
                _difference(stage, copy)
                for stage, copy in ((model, exported), (model.locator, exported.locator))
                if stage and copy
            )
        except InputError as error:
            raise _refusal(model.card, str(error.__cause__ or error)) from error
        except Exception as error:  # ONNX and its runtime have exceptions of their own.
            raise _refusal(model.card, str(error)) from error
    if not difference <= _TOLERANCE:
        raise _refusal(model.card, f"its probabilities would differ by {difference:.2g}")


def _difference(stage: SavedModel, copy: OnnxModel) -> float:
    """The largest one between their probabilities, for a window of noise."""
    windows = np.random.default_rng(0).standard_normal((1, *_roi(stage.card), stage.card.channels), np.float32)
    return float(np.abs(as_predictor(load_network(stage))(windows) - copy.network.run(windows)).max())


def _roi(card: ModelCard) -> tuple[int, ...]:
    return card.window.roi or card.plan.patch


def _refusal(card: ModelCard, cause: str) -> InputError:
    return InputError(
        f"The network '{card.plan.network.name}' cannot be exported to ONNX ({' '.join(cause.split())[:200]}). "
        "Export it as a folder, by giving a name without .onnx."
    )
