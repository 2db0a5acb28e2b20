"""Adds nodes and constants to an onnx-ir graph, under names that it does not use yet."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass


def name_of(item: ir.Value | ir.Node | None) -> str:
    """Empty for an input that is left out."""
    return "" if item is None else item.name or ""


def array_of(value: ir.Value | None) -> np.ndarray | None:
    """None unless the value is a constant."""
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def attributes_of(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def redirect(readers: Iterable[ir.Node], old: ir.Value, new: ir.Value) -> None:
    for node in readers:
        for index, value in enumerate(node.inputs):
            if value is old:
                node.replace_input_with(index, new)


class Editor:
    """A new node follows the one that makes its first input. `finish` puts all in order."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.values = ir.convenience.create_value_mapping(model.graph)
        self._taken = {*self.values, *map(name_of, model.graph)}
        self._tape = ir.tape.Tape(model.graph)

    def fresh(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def constant(self, name: str, values: np.ndarray) -> ir.Value:
        """It holds the array itself, and so follows changes to it."""
        return self._tape.initializer(ir.Tensor(np.asarray(values), name=self.fresh(name)))

    def node(
        self, op: str, inputs: Sequence[ir.Value | None], name: str, **attributes: Any
    ) -> ir.Value:
        name = self.fresh(name)
        result = self._tape.op(op, inputs, attributes, name=name, output=ir.Value(name=name))
        # The engine runs a fused layer where its last node stands, so that must stay close.
        source = None if inputs[0] is None else inputs[0].producer()
        if source is not None and source.graph is self.model.graph:
            source.append(self.model.graph[-1])
        return result

    def copy(self, node: ir.Node, inputs: Sequence[ir.Value | None]) -> ir.Node:
        outputs = [ir.Value(name=self.fresh(f"{value.name}_copy")) for value in node.outputs]
        name, attributes = self.fresh(f"{node.name}_copy"), node.attributes.values()
        graph = self.model.graph
        return ir.Node(
            node.domain, node.op_type, inputs, attributes, outputs=outputs, name=name, graph=graph
        )

    def follow(
        self, value: ir.Value, op: str, operands: Sequence[ir.Value | None] = (), **attributes: Any
    ) -> ir.Value:
        """Adds a node after a computed value, whose name, type and readers it takes over."""
        name, readers = name_of(value), value.consumers()
        result = self.node(op, [value, *operands], f"{name}_{op.lower()}", **attributes)
        redirect(readers, value, result)
        outputs = self.model.graph.outputs
        for index in (index for index, output in enumerate(outputs) if output is value):
            outputs[index] = result
        value.name, result.name = self.fresh(f"{name}_before_{op.lower()}"), name
        result.type, result.shape, value.type, value.shape = value.type, value.shape, None, None
        self.values.update({name: result, name_of(value): value})
        return result

    def round_trip(self, value: ir.Value, scale: np.ndarray, zero_point: np.ndarray) -> ir.Value:
        parameters = [
            self.constant(f"{value.name}_scale", scale),
            self.constant(f"{value.name}_zero_point", zero_point),
        ]
        integers = self.node("QuantizeLinear", [value, *parameters], f"{value.name}_int8")
        return self.node("DequantizeLinear", [integers, *parameters], f"{value.name}_dequantized")

    def finish(self) -> ir.Model:
        self.model.graph.sort()
        RemoveUnusedNodesPass()(self.model)
        return self.model
