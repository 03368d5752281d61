"""Where TensorFlow really computed a network's gradients, and whether XLA compiled them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from segtrial.networks.runtime import tf


@dataclass(frozen=True)
class Placement:
    device: str
    """Such as `GPU:0`."""
    compiled: bool


@contextmanager
def gradient_placements() -> Iterator[set[Placement]]:
    """The set is filled when the block ends, from the graphs that were first run inside it."""
    # The public call for this, `tf.summary.trace_on`, gives its graphs only to a TensorBoard file.
    from tensorflow.python.eager import context

    placements: set[Placement] = set()
    context.enable_graph_collection()
    try:
        yield placements
    finally:
        collected = context.export_run_metadata()
        context.disable_graph_collection()
    for graph in (each.post_optimization_graph for each in collected.function_graphs):
        functions = {function.signature.name: function for function in graph.library.function}
        for node in graph.node:
            for compiled in _gradients_compiled(node, functions, inside_xla=False):
                device = tf.DeviceSpec.from_string(node.device)
                placements.add(Placement(f"{device.device_type}:{device.device_index}", compiled))


def _gradients_compiled(node: Any, functions: Mapping[str, Any], inside_xla: bool) -> Iterator[bool]:
    """For each convolution's filter gradient in this node or in the functions that it calls: whether XLA runs it."""
    if "BackpropFilter" in node.op:
        yield inside_xla
    inside_xla = inside_xla or ("_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b)
    for name in {value.func.name for value in node.attr.values()} & functions.keys():
        for inner in functions[name].node_def:
            yield from _gradients_compiled(inner, functions, inside_xla)
