"""The U-Net as an ONNX graph that takes batches and windows of any size. This module needs no TensorFlow."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from segtrial.networks.spec import LEAK, NORM_EPSILON, NetworkSpec, axis_order


def unet_graph(spec: NetworkSpec, weights: Mapping[str, np.ndarray]) -> onnx.GraphProto:
    """From (batch, x, y, z, channels) `windows` to (batch, x, y, z, classes) `probabilities`, as `UNet` computes."""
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
    logits = graph.add("Transpose", graph.up(x, "head", strides[0]), perm=np.argsort(order).tolist())
    graph.nodes.append(helper.make_node("Softmax", [logits], ["probabilities"], axis=-1))
    inputs, outputs = [tensor("windows", channels)], [tensor("probabilities", len(weights["head/bias"]))]
    return helper.make_graph(graph.nodes, "unet", inputs, outputs, graph.constants)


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
