"""Chooses the tensors to quantize: those that the fused engine stores on the way to an int8 layer.

A Q/DQ pair anywhere else would add a rounding and save nothing. What follows the last layers, such
as a detector's decoding, stays float.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import onnx

from .._onnx_file import node_attributes
from .network import Network

# These pass integers through unchanged, so both sides share a scale.
SELECTING = {
    *("MaxPool", "GlobalMaxPool", "Concat", "Split", "Slice", "Identity", "Pad"),
    *("Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze", "DepthToSpace", "SpaceToDepth"),
}
_AVERAGING = {"AveragePool", "GlobalAveragePool", "ReduceMean", "Resize"}
_BINARY = {"Add", "Sub", "Mul"}
# These become steps of the layer before them.
_ELEMENTWISE = {
    *("Relu", "LeakyRelu", "Clip", "Sigmoid", "HardSigmoid", "HardSwish", "Swish", "Tanh"),
    *("BatchNormalization", "Div", "Max", "Min", *_BINARY),
}


@dataclass(frozen=True)
class Group:
    """Tensors that share a scale."""

    tensors: list[str]
    sources: list[str]  # those that the others select from


class _Placer:
    def __init__(self, network: Network, float16: Collection[str]) -> None:
        self.network = network
        self.float16 = float16
        self.nodes = list(network.model.graph.node)
        self.order = {name: i for i, node in enumerate(self.nodes) for name in node.output}
        self.groups: dict[str, frozenset[str]] = {}

    def operands(self, node: onnx.NodeProto) -> list[str]:
        names = node.input if node.op_type in (*_BINARY, "Concat") else node.input[:1]
        return [name for name in names if self.network.is_activation(name)]

    def is_selecting(self, node: onnx.NodeProto) -> bool:
        if node.op_type == "Resize":
            return node_attributes(node).get("mode", b"nearest") == b"nearest"
        if node.op_type == "Concat":
            return len(self.operands(node)) == len(node.input)
        return node.op_type in SELECTING and bool(self.operands(node))

    def is_averaging(self, node: onnx.NodeProto) -> bool:
        return node.op_type in _AVERAGING and bool(self.operands(node))

    def selected_from(self, tensor: str) -> list[str]:
        node = self.network.producers.get(tensor)
        return self.operands(node) if node and self.is_selecting(node) else []

    def store(self, tensor: str) -> None:
        """Along with the tensors that it selects from."""
        if tensor in self.groups:
            return
        self.groups[tensor] = frozenset([tensor])
        for source in self.selected_from(tensor):
            self.store(source)
            merged = self.groups[tensor] | self.groups[source]
            self.groups.update(dict.fromkeys(merged, merged))

    def nodes_before_int8_layers(self) -> Iterator[onnx.NodeProto]:
        """The int8 layers, and the nodes that reach one without passing another layer."""
        wanted: set[str] = set()
        for node in reversed(self.nodes):
            if node.name in self.network.layers:
                leads_there = node.name not in self.float16
            else:
                leads_there = node.op_type != "Shape" and not wanted.isdisjoint(node.output)
            if leads_there:
                wanted.update(node.input)
                yield node

    def root(self, tensor: str) -> str:
        """The start of the elementwise steps that end in a tensor."""
        node = self.network.producers.get(tensor)
        if tensor in self.groups or node is None or node.op_type not in _ELEMENTWISE:
            return tensor
        return max(map(self.root, self.operands(node)), key=self.lateness, default=tensor)

    def lateness(self, root: str) -> tuple[bool, int]:
        return root not in self.groups, self.order.get(root, -1)

    def store_waiting_operand(self, node: onnx.NodeProto) -> None:
        """The node joins the later of its operands' layers, and the other one waits in memory."""
        waiting, joined = sorted(self.operands(node), key=lambda x: self.lateness(self.root(x)))
        source = self.network.producers.get(self.root(waiting))
        # An activation such as SiLU reads one value twice. A gate's one pixel can stay float.
        is_gate = set(self.network.shape(waiting)[2:]) == {1} and node.op_type == "Mul"
        if self.root(waiting) == self.root(joined) or is_gate:
            return
        if source is None or source.name not in self.float16:
            self.store(waiting)

    def run(self) -> list[Group]:
        nodes = list(self.nodes_before_int8_layers())[::-1]
        for node in nodes:
            if self.is_selecting(node):
                for name in filter(self.network.is_activation, node.output):
                    if self.network.consumers[name]:
                        self.store(name)
            elif node.name in self.network.layers or self.is_averaging(node):
                self.store(node.input[0])
        for node in nodes:
            if node.op_type in _BINARY and len(self.operands(node)) == 2:
                self.store_waiting_operand(node)
        return [
            Group(tensors, [name for name in tensors if not self.selected_from(name)])
            for tensors in sorted(map(sorted, set(self.groups.values())))
        ]


def place(network: Network, float16: Collection[str]) -> list[Group]:
    return _Placer(network, float16).run()
