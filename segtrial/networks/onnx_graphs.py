"""The built-in networks as ONNX graphs that take batches and windows of any size. This module needs no TensorFlow."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from segtrial.networks.spec import BATCH_NORM_EPSILON, LEAK, NORM_EPSILON, NetworkSpec, axis_order, slices_first
from segtrial.settings import RESNET, UNET


def built_in_graph(spec: NetworkSpec, weights: Mapping[str, np.ndarray]) -> onnx.GraphProto:
    """From (batch, x, y, z, channels) `windows` to (batch, x, y, z, classes) `probabilities`."""
    return {UNET: _unet, RESNET: _resnet}[spec.name](spec, weights)


def _unet(spec: NetworkSpec, weights: Mapping[str, np.ndarray]) -> onnx.GraphProto:
    axes = axis_order(spec.levels)
    strides = [[level.stride[axis] for axis in axes] for level in spec.levels]
    graph = _Graph(weights, spec.norm)
    channels = weights["first0/kernel"].shape[3] // int(np.prod(strides[0]))
    # ONNX's convolutions take the channels first.
    order = [0, 4, *(axis + 1 for axis in axes)]
    x = graph.add("Transpose", "windows", perm=order)
    # With the identity as its kernel, a strided convolution folds each block of voxels into channels.
    x = graph.down(x, np.eye(weights["first0/kernel"].shape[3]), strides[0])
    skips = []
    for level, stride in enumerate(strides):
        x = graph.block(graph.down(x, weights[f"down{level - 1}/kernel"], stride) if level else x, f"first{level}")
        x = graph.add("Add", x, graph.block(x, f"second{level}"))
        skips.append(x)
    for level in reversed(range(len(strides) - 1)):
        x = graph.add("Add", graph.up(x, f"up{level}", strides[level + 1]), skips[level])
        x = graph.block(x, f"decode{level}")
    return graph.finished(UNET, graph.up(x, "head", strides[0]), order, channels)


def _resnet(spec: NetworkSpec, weights: Mapping[str, np.ndarray]) -> onnx.GraphProto:
    """Its 2D layers become 3D ones that are one slice deep."""
    graph, in_plane = _Graph(weights, "instance"), (1, 2, 2)
    order = [0, 4, *(axis + 1 for axis in slices_first(spec))]
    x = graph.add("Relu", graph.conv_norm(graph.add("Transpose", "windows", perm=order), "encoder/stem", 2))
    features = [x]
    x = graph.add("MaxPool", x, kernel_shape=(1, 3, 3), strides=in_plane, pads=(0, 1, 1) * 2)
    for level in (1, 2, 3):
        for name in (f"encoder/layer{level}a", f"encoder/layer{level}b"):
            halves = f"{name}/shortcut/kernel" in weights
            y = graph.add("Relu", graph.conv_norm(x, f"{name}/first", 2 if halves else 1))
            shortcut = graph.conv_norm(x, f"{name}/shortcut", 2) if halves else x
            x = graph.add("Relu", graph.add("Add", graph.conv_norm(y, f"{name}/second", 1), shortcut))
        features.append(x)
    *skips, x = (graph.up(each, f"lateral{level}", (1, 1, 1)) for level, each in enumerate(features))
    for level in reversed(range(len(skips))):
        x = graph.block(graph.add("Add", graph.up(x, f"up{level}", in_plane), skips[level]), f"decode{level}")
    return graph.finished(RESNET, graph.up(x, "head", in_plane), order, weights["encoder/stem/kernel"].shape[2])


def tensor(name: str, channels: int) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", "x", "y", "z", channels])


class _Graph:
    """Each method adds nodes that work on (batch, channels, depth, height, width), and returns its output's name."""

    def __init__(self, weights: Mapping[str, np.ndarray], norm: str | None) -> None:
        self.weights, self.norm = weights, norm
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        output = f"{operator}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def constant(self, values: np.ndarray | float) -> str:
        name = f"constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(values, np.float32), name))
        return name

    def finished(self, name: str, logits: str, order: Sequence[int], channels: int) -> onnx.GraphProto:
        """The whole graph. `order` is how its input was transposed."""
        logits = self.add("Transpose", logits, perm=np.argsort(order).tolist())
        self.nodes.append(helper.make_node("Softmax", [logits], ["probabilities"], axis=-1))
        inputs, outputs = [tensor("windows", channels)], [tensor("probabilities", len(self.weights["head/bias"]))]
        return helper.make_graph(self.nodes, name, inputs, outputs, self.constants)

    def conv_norm(self, x: str, name: str, stride: int) -> str:
        kernel, scale, offset, mean, variance = (
            self.weights[f"{name}/{part}"] for part in ("kernel", "scale", "offset", "mean", "variance")
        )
        factor, pad = scale / np.sqrt(variance + BATCH_NORM_EPSILON), len(kernel) // 2
        folded = self.constant((kernel * factor)[None].transpose(4, 3, 0, 1, 2))
        bias = self.constant(offset - mean * factor)
        return self.add("Conv", x, folded, bias, strides=(1, stride, stride), pads=(0, pad, pad) * 2)

    def block(self, x: str, name: str) -> str:
        kernel, scale, offset = (self.weights[f"{name}/{part}"] for part in ("kernel", "scale", "offset"))
        pads = [side // 2 for side in kernel.shape[:3]] * 2
        x = self.add("Conv", x, self.constant(kernel.transpose(4, 3, 0, 1, 2)), pads=pads)
        if self.norm == "instance":
            x = self.add("InstanceNormalization", x, self.constant(scale), self.constant(offset), epsilon=NORM_EPSILON)
        else:
            x = self.add("Transpose", x, perm=[0, 2, 3, 4, 1])
            x = self.add("LayerNormalization", x, self.constant(scale), self.constant(offset), epsilon=NORM_EPSILON)
            x = self.add("Transpose", x, perm=[0, 4, 1, 2, 3])
        return self.add("LeakyRelu", x, alpha=LEAK)

    def down(self, x: str, matrix: np.ndarray, stride: Sequence[int]) -> str:
        kernel = matrix.reshape(*stride, -1, matrix.shape[1]).transpose(4, 3, 0, 1, 2)
        return self.add("Conv", x, self.constant(kernel), strides=stride)

    def up(self, x: str, name: str, stride: Sequence[int]) -> str:
        matrix, bias = self.weights[f"{name}/kernel"], self.weights[f"{name}/bias"]
        kernel = matrix.reshape(len(matrix), *stride, -1).transpose(0, 4, 1, 2, 3)
        return self.add("ConvTranspose", x, self.constant(kernel), self.constant(bias), strides=stride)
