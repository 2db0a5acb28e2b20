"""Adds nodes and constants to a copy of a model, under names that it does not use yet."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Editor:
    def __init__(self, model: onnx.ModelProto, keep_nodes: bool) -> None:
        self.model = onnx.ModelProto()
        self.model.CopyFrom(model)
        graph = self.model.graph
        self._taken = {name for n in graph.node for name in (n.name, *n.input, *n.output)}
        self._taken.update(tensor.name for tensor in graph.initializer)
        if not keep_nodes:
            del graph.node[:]

    def fresh(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def constant(self, name: str, values: np.ndarray) -> str:
        name = self.fresh(name)
        self.model.graph.initializer.append(numpy_helper.from_array(values, name))
        return name

    def node(self, op: str, inputs: list[str], output: str, **attributes: Any) -> str:
        output = self.fresh(output)
        self.model.graph.node.append(helper.make_node(op, inputs, [output], output, **attributes))
        return output

    def node_for(self, tensor: str, op: str, inputs: list[str], **attributes: Any) -> None:
        """A node that takes over making one of the model's tensors."""
        name = self.fresh(f"{tensor}_{op.lower()}")
        self.model.graph.node.append(helper.make_node(op, inputs, [tensor], name, **attributes))

    def copy(self, node: onnx.NodeProto, inputs: list[str]) -> onnx.NodeProto:
        added = self.model.graph.node.add()
        added.CopyFrom(node)
        added.input[:] = inputs
        return added

    def round_trip(self, tensor: str, scale: np.ndarray, zero_point: np.ndarray) -> str:
        parameters = [
            self.constant(f"{tensor}_scale", scale),
            self.constant(f"{tensor}_zero_point", zero_point),
        ]
        integers = self.node("QuantizeLinear", [tensor, *parameters], f"{tensor}_int8")
        return self.node("DequantizeLinear", [integers, *parameters], f"{tensor}_dequantized")

    def finish(self) -> onnx.ModelProto:
        """A new message, since protobuf does not free what is deleted from an old one."""
        graph = self.model.graph
        used = _names_read(graph)
        for index in reversed(range(len(graph.initializer))):
            if graph.initializer[index].name not in used:
                del graph.initializer[index]
        return onnx.ModelProto.FromString(self.model.SerializeToString())


def _names_read(graph: onnx.GraphProto) -> set[str]:
    names = {output.name for output in graph.output}
    for node in graph.node:
        names.update(node.input)
        for attribute in node.attribute:
            names |= _names_read(attribute.g)
    return names
