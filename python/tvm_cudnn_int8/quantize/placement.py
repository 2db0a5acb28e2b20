"""Chooses the tensors to quantize: those that the fused engine stores on the way to an int8 layer.

A Q/DQ pair anywhere else would add a rounding and save nothing. What follows the last layers, such
as a detector's decoding, stays float. So does all that reaches a norm or an attention without
passing a layer: a transformer's residual stream is too uneven for int8, and a mask holds -inf.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import onnx_ir as ir

from .editing import name_of
from .network import Layer, Network

# These pass integers through unchanged, so both sides share a scale.
SELECTING = {
    *("MaxPool", "GlobalMaxPool", "Concat", "Split", "Slice", "Identity", "Pad"),
    *("Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze", "DepthToSpace", "SpaceToDepth"),
}
AVERAGING = {"AveragePool", "GlobalAveragePool", "ReduceMean", "Resize"}
_BINARY = {"Add", "Sub", "Mul"}
# These can be steps of the layer before them.
ELEMENTWISE = {
    *("Relu", "LeakyRelu", "Clip", "Sigmoid", "HardSigmoid", "HardSwish", "Swish", "Tanh"),
    *("Gelu", "Erf", "Mish", "Softplus", "Softsign", "Elu", "Selu", "Celu", "PRelu", "Exp", "Neg"),
    *("BatchNormalization", "Div", "Max", "Min", *_BINARY),
}
# Norms, the ops that exporters spell them with, and the parts of an attention.
_DELICATE = {
    *("LayerNormalization", "InstanceNormalization", "GroupNormalization", "RMSNormalization"),
    *("LpNormalization", "MeanVarianceNormalization", "ReduceL2", "Sqrt"),
    *("Attention", "Softmax", "LogSoftmax", "MatMul", "Einsum"),
}


@dataclass(frozen=True)
class Group:
    """Tensors that share a scale."""

    tensors: list[ir.Value]
    sources: list[ir.Value]  # those that the others select from


def decodes_boxes(layer: Layer) -> bool:
    """Whether it takes the mean of a softmax over distances, as YOLO's heads do."""
    node = layer.input.producer()
    while node is not None and node.op_type in ("Transpose", "Reshape") and node.inputs[0]:
        node = node.inputs[0].producer()
    return node is not None and node.op_type == "Softmax" and len(layer.bias) == 1


def _computed_from_sizes(graph: ir.Graph) -> set[ir.Node]:
    """Such as paddings and anchors. The samples' size says nothing of their range at another."""
    found: set[ir.Node] = set()
    for node in graph:
        varying = [
            x for x in node.inputs if x is not None and ir.convenience.get_const_tensor(x) is None
        ]
        if node.op_type in ("Shape", "Size") or (
            varying and all(x.producer() in found for x in varying)
        ):
            found.add(node)
    return found


class Placement:
    def __init__(self, network: Network, float16: Collection[str]) -> None:
        self._network, self._float16 = network, float16
        self._order = {node: index for index, node in enumerate(network.model.graph)}
        self._shared: dict[ir.Value, frozenset[ir.Value]] = {}
        self._before_layers: set[ir.Node] = set()
        self._before_float16: set[ir.Node] = set()
        self._precise = self._nodes_kept_float()
        self._of_sizes = _computed_from_sizes(network.model.graph)
        self._wanted = self._nodes_before_int8_layers()
        self._before_float16 = self._nodes_before_float16_layers()
        self._store_tensors()
        self.groups = [
            Group(tensors, [value for value in tensors if not self._selected_from(value)])
            for tensors in (
                sorted(one, key=name_of) for one in dict.fromkeys(self._shared.values())
            )
        ]

    def is_stored(self, value: ir.Value) -> bool:
        return value in self._shared

    def reads_unrounded(self, node: ir.Node) -> bool:
        is_float16 = node.name in self._float16 or node in self._before_float16
        return node in self._precise or is_float16 or node not in self._order

    def leads_to_int8(self, node: ir.Node) -> bool:
        return node in self._wanted

    def leads_to_layer(self, node: ir.Node) -> bool:
        return node in self._before_layers

    def moves_integers(self, node: ir.Node) -> bool:
        moves = self._is_selecting(node) or self._is_averaging(node)
        return moves and node in self._wanted and node not in self._before_float16

    def operands(self, node: ir.Node) -> list[ir.Value]:
        values = node.inputs if node.op_type in (*_BINARY, "Concat") else node.inputs[:1]
        return [value for value in values if value in self._network.shapes]

    def _is_layer(self, node: ir.Node) -> bool:
        return node.name in self._network.layers

    def _nodes_kept_float(self) -> set[ir.Node]:
        precise: set[ir.Node] = set()
        for node in reversed(self._order):
            readers = [reader for reader in node.successors() if reader.op_type != "Shape"]
            if self._is_layer(node) or not self._before_layers.isdisjoint(readers):
                self._before_layers.add(node)
            # A softmax or a norm of a CNN's pooled result is no reason to slow its last stage.
            is_last_pool = node.op_type in AVERAGING and node not in self._before_layers
            if self._is_layer(node) or (is_last_pool and self._pools_a_plane(node)):
                continue
            if node.op_type in _DELICATE or not precise.isdisjoint(readers):
                precise.add(node)
        # What only moves such a result around is rounded once, at the layer that reads it. If
        # another layer reads it unmoved, the two share that one's integers.
        for node in self._order:
            if self._is_selecting(node) and all(
                x.producer() in precise and not any(map(self._is_layer, x.consumers()))
                for x in self.operands(node)
            ):
                precise.add(node)
        return precise

    def _pools_a_plane(self, node: ir.Node) -> bool:
        before, after = (self._network.shapes.get(x, []) for x in (node.inputs[0], node.outputs[0]))  # type: ignore[arg-type]
        return len(before) == 4 and before[:2] == after[:2] and set(after[2:]) <= {1}

    def _nodes_before_int8_layers(self) -> dict[ir.Node, None]:
        """The int8 layers, and the nodes that reach one without passing another. In order."""
        wanted: dict[ir.Node, None] = {}
        for node in reversed(self._order):
            leads_there = self._is_layer(node) or any(n in wanted for n in node.successors())
            if leads_there and node.op_type != "Shape" and not self.reads_unrounded(node):
                wanted[node] = None
        return dict.fromkeys(reversed(wanted))

    def _nodes_before_float16_layers(self) -> set[ir.Node]:
        """Those that lead to no other layer, and the averages of what these keep in float."""
        others = self._before_layers - self._wanted.keys() - self._precise
        found = {node for node in others if not self._is_layer(node) and self.operands(node)}
        found = {node for node in found if node.op_type != "Shape"}
        averages = filter(self._is_averaging, self._wanted)
        return found | {
            x for x in averages if not found.isdisjoint(self.operands(x)[0].consumers())
        }

    def _is_selecting(self, node: ir.Node) -> bool:
        if node.op_type == "Resize" and node.attributes.get_string("mode", "nearest") != "nearest":
            return False
        if node.op_type == "Concat":
            return len(self.operands(node)) == len(node.inputs)
        return node.op_type in (*SELECTING, "Resize") and bool(self.operands(node))

    def _is_averaging(self, node: ir.Node) -> bool:
        return node.op_type in AVERAGING and bool(self.operands(node))

    def _selected_from(self, value: ir.Value) -> list[ir.Value]:
        node = value.producer()
        is_selected = node is not None and self._is_selecting(node) and node not in self._precise
        return self.operands(node) if node is not None and is_selected else []

    def _store(self, value: ir.Value) -> None:
        """Along with the tensors that it selects from."""
        if value in self._shared:
            return
        self._shared[value] = frozenset([value])
        for source in self._selected_from(value):
            self._store(source)
            merged = self._shared[value] | self._shared[source]
            self._shared.update(dict.fromkeys(merged, merged))

    def _root(self, value: ir.Value) -> ir.Value:
        """The start of the elementwise steps that end in a tensor."""
        node = value.producer()
        if value in self._shared or node is None or node.op_type not in ELEMENTWISE:
            return value
        if node in self._precise:
            return value
        return max(map(self._root, self.operands(node)), key=self._lateness, default=value)

    def _lateness(self, root: ir.Value) -> tuple[bool, int]:
        node = root.producer()
        return root not in self._shared, -1 if node is None else self._order[node]

    def _store_waiting_operand(self, node: ir.Node) -> None:
        """The node joins the later of its operands' layers, and the other one waits in memory."""
        waiting, joined = sorted(self.operands(node), key=lambda x: self._lateness(self._root(x)))
        source = self._root(waiting).producer()
        # An activation such as SiLU reads one value twice. A gate's one pixel can stay float.
        is_gate = set(self._network.shapes[waiting][2:]) == {1} and node.op_type == "Mul"
        if self._root(waiting) is self._root(joined) or is_gate:
            return
        if waiting.producer() in self._of_sizes:
            return
        if source is None or not self.reads_unrounded(source):
            self._store(waiting)

    def _store_tensors(self) -> None:
        for node in self._wanted:
            if self._is_selecting(node) and node not in self._of_sizes:
                for value in filter(self._network.is_activation, node.outputs):
                    if value.uses():
                        self._store(value)
            elif self._is_layer(node) or self.moves_integers(node):
                self._store(self.operands(node)[0])
        for node in self._wanted:
            if node.op_type in _BINARY and len(self.operands(node)) == 2:
                self._store_waiting_operand(node)
